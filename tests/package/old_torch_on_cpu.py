"""Lets FSDP2 and pipelines train on the CPU with torch 2.6, where they otherwise train only on an accelerator.

`python old_torch_on_cpu.py PROGRAM ARGUMENT...` runs a program in that way.
"""

import runpy
import sys
import types

import torch

split_into = torch.split_with_sizes_copy


def split_unnoticed(whole, sizes, dim, out):
    """Autograd would take the parameters that are gathered for the backward pass for changed ones."""
    split_into(whole, sizes, dim=dim, out=[tensor.data for tensor in out])


def divisors(shards, replicas, dtype):
    """Before and after a sum, as gloo cannot take the mean."""
    return 1, shards.size() * (replicas.size() if replicas else 1)


def start_transfers(operations, desc=None):
    """gloo has one handle for each transfer, where NCCL has one for the batch."""
    if not operations:
        return None
    handles = torch.distributed.batch_isend_irecv(operations)
    return types.SimpleNamespace(wait=lambda: [handle.wait() for handle in handles])


if torch.__version__ < "2.7":
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives
    from torch.distributed.pipelining import schedules

    # transformers 4 resumes on several CPU ranks with this `map_location`.
    torch.serialization.register_package(11, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
    schedules._batch_p2p = start_transfers
    torch.cpu.Stream.record_event = lambda *_: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda *_: None
    torch.split_with_sizes_copy = split_unnoticed
    _fsdp_collectives._get_gradient_divide_factors = divisors

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
