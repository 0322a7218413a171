"""Has the real framework write the benchmark model, under torchrun: make_checkpoint.py KIND OUT"""

import os
import sys

import model
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

TOKENS = model.batch(int(os.environ["RANK"]))


def zero(stage: int, out: str) -> None:
    import deepspeed

    # Plain gloo: the shared-memory backend takes minutes to compile, and spins while it waits.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    net = model.build(torch.bfloat16)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 20_000_000, "allgather_bucket_size": 20_000_000},
    }
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, dist_init_required=True, config=config)
    engine.backward(engine(TOKENS, labels=TOKENS).loss)
    engine.step()
    engine.save_checkpoint(out)


def start_mesh() -> DeviceMesh:
    dist.init_process_group("gloo")
    return init_device_mesh("cpu", (dist.get_world_size(),))


def fsdp(out: str) -> None:
    mesh, net = start_mesh(), model.build()
    for module in [*net.model.layers, net]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4)
    net(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(net, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=out)


def columns(out: str) -> None:
    """Every tensor split along its last dimension: the worst that tensor parallelism does."""
    mesh, weights = start_mesh(), model.build().state_dict()
    split = {name: distribute_tensor(t, mesh, [Shard(t.dim() - 1)], src_data_rank=None) for name, t in weights.items()}
    dcp.save({"model": split}, checkpoint_id=out)


if __name__ == "__main__":
    kind, out = sys.argv[1:]
    if kind.startswith("zero"):
        zero(int(kind[-1]), out)
    else:
        {"dcp": fsdp, "dcp-columns": columns}[kind](out)
    dist.barrier()
    dist.destroy_process_group()
