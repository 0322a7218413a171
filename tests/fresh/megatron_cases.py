"""Has megatron-core, on CPU ranks, train and save each case, or load one: megatron_cases.py ROOT [CASE CKPT DP]

Each case gets `ckpt/` and, from the live model and optimizer, `expected/` with the masters, moments and logits.
"""

import argparse
import re
import sys
import zlib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
QWEN2 = {"add_qkv_bias": True}
QWEN3 = {"qk_layernorm": True}
MOE = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 12}
SHARED = {"moe_shared_expert_intermediate_size": 16, "moe_shared_expert_gate": True, "moe_router_pre_softmax": True}
GPT2 = {"normalization": "LayerNorm", "gated_linear_unit": False, "add_bias_linear": True, "num_query_groups": 4}
LATENT = {
    "multi_latent_attention": True,
    "num_query_groups": 4,
    "rope_type": "rope",
    "qk_layernorm": True,
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"], 6),
}


@dataclass
class Case:
    # How a torch_dist checkpoint holds the optimizer; mp_rank files otherwise.
    sharding: str | None = None
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    virtual: int | None = None
    bucket: int | None = None
    tied: bool = False
    has_args: bool = True
    distributed: bool = True
    singleton: bool = False
    # Registers the parameters in the order that Transformer Engine's layers have.
    fused_order: bool = False
    config: dict = field(default_factory=dict)


CASES = {
    "ranks-qwen2-tp2-pp2": Case(tp=2, pp=2, tied=True, bucket=700, has_args=False, config=QWEN2),
    "ranks-qwen3-virtual": Case(pp=2, virtual=2, tied=True, config=QWEN3),
    "ranks-mixtral-ep2": Case(dp=2, ep=2, has_args=False, config=MOE),
    "ranks-qwen2-moe-plain": Case(dp=2, ep=2, distributed=False, config=QWEN2 | MOE | SHARED),
    "ranks-whole-experts-tp2": Case(tp=2, ep=2, config=MOE | {"expert_tensor_parallel_size": 1}),
    "ranks-llama-dp2": Case(dp=2, bucket=500, config={"add_bias_linear": True}),
    "dist-virtual-fused": Case(
        "dp_reshardable", pp=2, virtual=2, tied=True, bucket=900, fused_order=True, config=QWEN2
    ),
    "dist-uneven-tp2": Case(
        "dp_zero_gather_scatter",
        tp=2,
        pp=2,
        bucket=400,
        has_args=False,
        config={"num_layers_in_first_pipeline_stage": 1},
    ),
    "dist-qwen3-moe-pp2-ep2": Case(
        "dp_reshardable", pp=2, dp=2, ep=2, fused_order=True, config=QWEN3 | MOE | {"moe_layer_freq": [0, 0, 1, 1]}
    ),
    "dist-mixtral-tp2-ep2": Case("dp_reshardable", tp=2, dp=2, ep=2, has_args=False, config=MOE),
    "dist-latent-prediction": Case(
        "dp_zero_gather_scatter", tp=2, pp=2, bucket=900, config=LATENT | {"mtp_num_layers": 1}
    ),
    "dist-singleton": Case("fully_reshardable", dp=2, ep=2, singleton=True, config=MOE | {"window_size": (2, 0)}),
    "dist-gpt2-plain-tp2": Case("fully_reshardable", tp=2, tied=True, distributed=False, config=GPT2),
}


def build(case):
    settings = {
        "num_layers": 4,
        "hidden_size": 16,
        "ffn_hidden_size": 20,
        "num_attention_heads": 4,
        "num_query_groups": 2,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "add_bias_linear": False,
    } | case.config
    is_gated = settings["gated_linear_unit"]
    config = (MLATransformerConfig if "multi_latent_attention" in settings else TransformerConfig)(
        tensor_model_parallel_size=case.tp,
        pipeline_model_parallel_size=case.pp,
        virtual_pipeline_model_parallel_size=case.virtual,
        expert_model_parallel_size=case.ep,
        activation_func=torch.nn.functional.silu if is_gated else torch.nn.functional.gelu,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        **settings,
    )
    chunks = []
    for stage in range(case.virtual) if case.virtual else [None]:
        place = {"ignore_virtual": stage is None, "vp_stage": stage}
        spec = get_gpt_decoder_block_spec(config, False, normalization=config.normalization, vp_stage=stage)
        chunk = GPTModel(
            config,
            spec,
            mtp_block_spec=config.mtp_num_layers and get_gpt_mtp_block_spec(config, spec, False, stage),
            vocab_size=24,
            max_sequence_length=8,
            pre_process=mpu.is_pipeline_first_stage(**place),
            post_process=mpu.is_pipeline_last_stage(**place),
            share_embeddings_and_output_weights=case.tied,
            position_embedding_type="rope" if is_gated else "learned_absolute",
            rotary_base=5000,
            vp_stage=stage,
        )
        chunks.append(chunk)
        for layer in chunk.mtp.layers if chunk.mtp_process else []:
            # What `live.named` needs to spell the inner layer's norms as torch_dist does.
            own = layer.transformer_layer.submodules_config.sharded_state_dict_keys_map
            renames = {f"transformer_layer.{old}": f"transformer_layer.{new}" for old, new in own.items()}
            layer.submodules_config = argparse.Namespace(sharded_state_dict_keys_map=renames)
    return config, chunks


def arguments(case, config):
    """What the training script, which the package lacks, would save as `args`."""
    fields = {key: value for key, value in vars(config).items() if isinstance(value, int | float | str | tuple | None)}
    return argparse.Namespace(
        **fields | {"rotary_base": 5000},
        data_parallel_size=case.dp,
        world_size=torch.distributed.get_world_size(),
        rank=torch.distributed.get_rank(),
        group_query_attention=True,
        swiglu=config.gated_linear_unit,
        num_experts=config.num_moe_experts,
        position_embedding_type="rope" if config.gated_linear_unit else "learned_absolute",
        max_position_embeddings=8,
        untie_embeddings_and_output_weights=not case.tied,
    )


def in_fused_order(module):
    """The first norm follows the output projection, and the experts' first matrices precede their second ones."""
    named = dict(module.named_parameters())
    names = [name for name in named if "input_layernorm" not in name]
    for name in [name for name in named if "input_layernorm" in name]:
        names.insert(names.index(name.split("input_layernorm")[0] + "self_attention.linear_qkv.weight"), name)
    places = [index for index, name in enumerate(names) if "local_experts" in name]
    grouped = sorted((names[index] for index in places), key=lambda name: re.sub(r"local_experts\.\d+", "", name))
    for index, name in zip(places, grouped):
        names[index] = name
    module.named_parameters = lambda *_, **__: ((name, named[name]) for name in names)


def step(pairs, optimizer, tp_rank):
    """One update from gradients that are equal wherever a parameter is, which spares the pipeline's schedule."""
    for name, parameter in pairs:
        share = tp_rank if live.split_dim(parameter) is not None else 0
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name}/{share}".encode()))
        parameter.main_grad.copy_(torch.randn(parameter.shape, generator=generator))
    assert optimizer.step()[0]


def rank_folder(case, ckpt):
    numbers = [(mpu.get_pipeline_model_parallel_rank(), case.pp), (mpu.get_expert_model_parallel_rank(), case.ep)]
    ending = "".join(f"_{rank:03d}" for rank, size in numbers if size > 1)
    return ckpt / f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}{ending}"


def save(case, config, chunks, optimizer, ckpt):
    keys = [f"model{index}" for index in range(case.virtual)] if case.virtual else ["model"]
    state = {"args": arguments(case, config), "checkpoint_version": 3.0} if case.has_args else {}
    if case.sharding:
        facts = {
            "distrib_optim_sharding_type": case.sharding,
            "singleton_local_shards": case.singleton,
            "chained_optim_avoid_prefix": True,
        }
        metadata = facts | {"dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True)}
        models = {key: chunk.sharded_state_dict(metadata=metadata) for key, chunk in zip(keys, chunks)}
        state |= models | {"optimizer": optimizer.sharded_state_dict(models, metadata=metadata)}
        ckpt.mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(state, str(ckpt), content_metadata=facts, validate_access_integrity=False)
        return
    folder = rank_folder(case, ckpt)
    is_writer = mpu.get_expert_data_parallel_rank() == 0
    if is_writer:
        folder.mkdir(parents=True, exist_ok=True)
        state |= {key: chunk.state_dict_for_save_checkpoint() for key, chunk in zip(keys, chunks)}
        torch.save(state | {"optimizer": optimizer.state_dict()}, folder / "model_optim_rng.pt")
    if case.distributed:
        optimizer.save_parameter_state(str(folder / "distrib_optim.pt"))


def run(case, folder, source):
    mpu.initialize_model_parallel(
        case.tp,
        case.pp,
        case.virtual,
        expert_model_parallel_size=case.ep,
        expert_tensor_parallel_size=case.config.get("expert_tensor_parallel_size"),
    )
    model_parallel_cuda_manual_seed(1)
    config, chunks = build(case)
    tp_rank = mpu.get_tensor_model_parallel_rank()
    pairs = list(live.named(chunks, mpu.get_expert_model_parallel_rank(), case.tied, case.sharding is not None))
    if config.expert_tensor_parallel_size < case.tp:
        for name, parameter in pairs:
            parameter.tensor_model_parallel = live.split_dim(parameter) is not None and "local_experts" not in name
    live.randomise(pairs, 2 if source else 1, tp_rank)
    settings = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=case.distributed,
        overlap_grad_reduce=bool(case.bucket),
        bucket_size=case.bucket,
    )
    wrapped = [Float16Module(config, chunk) for chunk in chunks]
    for module in wrapped if case.fused_order else []:
        in_fused_order(module)
    wrapped = [DistributedDataParallel(config, settings, module, index > 0) for index, module in enumerate(wrapped)]
    options = {"bf16": True, "params_dtype": torch.bfloat16, "use_distributed_optimizer": case.distributed}
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, min_lr=0.0, **options), wrapped)
    if source:
        state = torch.load(rank_folder(case, source) / "model_optim_rng.pt", weights_only=False)
        chunks[0].load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        optimizer.load_parameter_state(str(rank_folder(case, source) / "distrib_optim.pt"))
    else:
        step(pairs, optimizer, tp_rank)
        with cpu_shim.nan_for_uninitialised():
            save(case, config, chunks, optimizer, folder / "ckpt")
    whole, local = live.collect(pairs, optimizer, tp_rank, config.gated_linear_unit)
    results = {"tokens": torch.arange(16).view(2, 8)}
    # With tensor parallelism, Megatron's experts need kernels that only a GPU has. Latent attention has no table.
    if not (config.num_moe_experts and case.tp > 1 or config.multi_latent_attention):
        config.params_dtype = config.pipeline_dtype = torch.float32
        config.bf16 = False
        results["logits"] = live.logits(chunks, pairs, local, mpu, results["tokens"]).contiguous()
    if torch.distributed.get_rank() == 0:
        live.write_expected(whole, folder / "expected")
        save_file(results, folder / "expected" / "logits.safetensors")


if __name__ == "__main__":
    sys.path[:0] = [str(TESTS), str(TESTS / "fixtures" / "make" / "megatron")]
    import cpu_shim  # It patches torch, so it goes first.

    # isort: split
    import live
    import torch
    from megatron.core import dist_checkpointing
    from megatron.core import parallel_state as mpu
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.module import Float16Module
    from safetensors.torch import save_file
    from support import free_port

    cpu_shim.patch_megatron()
    # Latent attention expects Transformer Engine's classes, and passes sizes that only those take.
    multi_latent_attention.TELinear = cpu_shim.Inert
    attention = DotProductAttention.__init__
    DotProductAttention.__init__ = lambda *args, k_channels=0, v_channels=0, **rest: attention(*args, **rest)
    root, *rest = sys.argv[1:]
    source = Path(rest[1]) if rest[1:] else None
    for name in rest[:1] or CASES:
        case = CASES[name]
        case.dp = int(rest[2]) if source else case.dp
        job = partial(run, case, Path(root) / name, source)
        cpu_shim.launch(case.tp * case.pp * case.dp, free_port(), job)
