"""Writes a ZeRO-3 checkpoint with the names and rank count of a 405 B Llama run, and tiny tensors: many_ranks.py OUT"""

import sys
from collections import OrderedDict
from pathlib import Path

import torch

MATRICES = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
NORMS = ["input_layernorm", "post_attention_layernorm"]


def write(root: Path, world: int = 1024, layers: int = 126) -> dict[str, dict[str, torch.Tensor]]:
    """Returns the masters and each moment, by name."""
    matrices = [f"model.layers.{layer}.{name}.weight" for layer in range(layers) for name in MATRICES]
    norms = [f"model.layers.{layer}.{name}.weight" for layer in range(layers) for name in NORMS]
    groups = [
        OrderedDict(
            (name, torch.Size([3, 700])) for name in ["model.embed_tokens.weight", *matrices, "lm_head.weight"]
        ),
        OrderedDict((name, torch.Size([1000])) for name in [*norms, "model.norm.weight"]),
    ]
    torch.manual_seed(0)
    whole = {
        slot: {name: torch.rand(shape) for group in groups for name, shape in group.items()}
        for slot in ("master", "exp_avg", "exp_avg_sq")
    }

    def shares(tensor: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % world)).view(world, -1)

    flats = {slot: [torch.cat([shares(whole[slot][name]) for name in group], 1) for group in groups] for slot in whole}
    tag = root / "global_step1000"
    tag.mkdir(parents=True)
    (root / "latest").write_text(tag.name)
    model = {
        "module": OrderedDict((name, torch.empty(0, dtype=torch.bfloat16)) for name in whole["master"]),
        "buffer_names": [],
        "param_shapes": groups,
        "frozen_param_shapes": OrderedDict(),
        "frozen_param_fragments": OrderedDict(),
        "shared_params": {},
        "global_steps": 1000,
        "dp_world_size": world,
        "mp_world_size": 1,
    }
    # Saved through a stream, the file does not record its name, so one can stand for every rank's.
    with (tag / "zero_pp_rank_0_mp_rank_00_model_states.pt").open("wb") as first:
        torch.save(model, first)
    for rank in range(world):
        if rank:
            (tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt").hardlink_to(first.name)
        own = {slot: [flat[rank].clone() for flat in flats[slot]] for slot in flats}
        moments = [{"exp_avg": first, "exp_avg_sq": second} for first, second in zip(own["exp_avg"], own["exp_avg_sq"])]
        inner = {
            "state": {index: {"step": torch.tensor(1000.0), **pair} for index, pair in enumerate(moments)},
            "param_groups": [{"lr": 1e-4, "params": [index]} for index in range(len(groups))],
        }
        shard = {
            "zero_stage": 3,
            "partition_count": world,
            "fp32_flat_groups": own["master"],
            "optimizer_state_dict": inner,
        }
        torch.save({"optimizer_state_dict": shard}, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return whole


if __name__ == "__main__":
    write(Path(sys.argv[1]))
