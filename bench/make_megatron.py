"""Writes synthetic mp_rank files of four tensor-parallel ranks, with fp32 masters: make_megatron.py llama|gpt2 OUT"""

import argparse
import sys
from pathlib import Path

import torch

RANKS, LAYERS, HIDDEN, INNER, HEADS, HEAD, VOCABULARY = 4, 16, 1280, 3584, 20, 64, 32256


def shapes(is_llama: bool, groups: int) -> dict[str, tuple[int, ...]]:
    """One rank's, in the order of registration."""
    layer = {
        "input_layernorm": (HIDDEN,),
        "self_attention.linear_proj": (HIDDEN, HEADS * HEAD // RANKS),
        "self_attention.linear_qkv": ((HEADS + 2 * groups) * HEAD // RANKS, HIDDEN),
        "pre_mlp_layernorm": (HIDDEN,),
        "mlp.linear_fc1": ((1 + is_llama) * INNER // RANKS, HIDDEN),
        "mlp.linear_fc2": (HIDDEN, INNER // RANKS),
    }
    found: dict[str, tuple[int, ...]] = {"embedding.word_embeddings.weight": (VOCABULARY // RANKS, HIDDEN)}
    found |= {} if is_llama else {"embedding.position_embeddings.weight": (1024, HIDDEN)}
    modules = {f"decoder.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    for name, shape in (modules | {"decoder.final_layernorm": (HIDDEN,)}).items():
        found |= {f"{name}.weight": shape} | ({} if is_llama else {f"{name}.bias": shape[:1]})
    return found | {"output_layer.weight": (VOCABULARY // RANKS, HIDDEN)}


def write(root: Path, is_llama: bool) -> None:
    groups = 4 if is_llama else HEADS
    args = argparse.Namespace(
        tensor_model_parallel_size=RANKS,
        num_layers=LAYERS,
        hidden_size=HIDDEN,
        ffn_hidden_size=INNER,
        num_attention_heads=HEADS,
        group_query_attention=True,
        num_query_groups=groups,
        kv_channels=HEAD,
        max_position_embeddings=1024,
        position_embedding_type="rope" if is_llama else "learned_absolute",
        normalization="RMSNorm" if is_llama else "LayerNorm",
        swiglu=is_llama,
        untie_embeddings_and_output_weights=True,
    )
    for rank in range(RANKS):
        masters = {}
        for index, (name, shape) in enumerate(shapes(is_llama, groups).items()):
            is_copied = "position" in name or shape == (HIDDEN,)
            masters[name] = torch.rand(shape, generator=torch.manual_seed(index * RANKS + (0 if is_copied else rank)))
        folder = root / "iter_0001000" / f"mp_rank_{rank:02d}"
        folder.mkdir(parents=True)
        model = {name: master.bfloat16() for name, master in masters.items()}
        optimizer = {"optimizer": {"param_groups": [{"step": 1000}]}}
        saved = {"args": args, "checkpoint_version": 3.0, "iteration": 1000, "model": model, "optimizer": optimizer}
        torch.save(saved, folder / "model_optim_rng.pt")
        # Every size is a multiple of 64, so the buffer has no gaps. The moments are never read, and are left out.
        flat = torch.cat([master.flatten() for master in reversed(masters.values())])
        state = {"buckets_coalesced": True, 0: {(torch.bfloat16, torch.float32): {"param": flat}}}
        torch.save(state, folder / "distrib_optim.pt")
    (root / "latest_checkpointed_iteration.txt").write_text("1000")


if __name__ == "__main__":
    write(Path(sys.argv[2]), sys.argv[1] == "llama")
