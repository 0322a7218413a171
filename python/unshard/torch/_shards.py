"""Which boxes of a tensor this rank holds. Nothing here communicates."""

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._errors import Error

Runs = list[range]


class Shard(NamedTuple):
    start: tuple[int, ...]
    values: torch.Tensor
    """A view of the local tensor."""


def is_dtensor(tensor: Any) -> bool:
    # Importing it takes a second, and there can be none unless somebody has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def check_plain(name: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor whose memory is not just its values."""
    values = tensor._local_tensor if is_dtensor(tensor) else tensor
    has_own_dispatch = type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if has_own_dispatch or values.is_quantized or values.is_nested or torch.nn.parameter.is_lazy(values):
        hint = "make it a plain dense tensor; a lazy module needs one forward pass first"
        raise Error(
            f"`{name}` is a {type(values).__name__} of {values.dtype}, which is not supported", "unsupported", hint
        )


def shards(name: str, tensor: torch.Tensor) -> list[Shard]:
    values = local(tensor)
    if not is_dtensor(tensor):
        return [Shard((0,) * values.ndim, values)] if values.numel() else []
    if not values.numel():
        return []
    try:
        local_shape, boxes = _boxes(tensor.shape, tensor.placements, *_place_in(tensor.device_mesh))
        if local_shape != values.shape:
            raise ValueError(f"the local shape {tuple(values.shape)}, which {tensor.placements} does not give")
    except ValueError as found:
        raise Error(
            f"`{name}` has {found}", "unsupported", "redistribute it to Shard or Replicate placements"
        ) from None
    return [Shard(start, values if len(boxes) == 1 else values[place]) for start, place in boxes]


def _place_in(mesh: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(mesh.get_coordinate() or ()), tuple(mesh.shape)


@functools.lru_cache(maxsize=4096)
def _boxes(
    shape: Sequence[int], placements: Sequence[Any], coordinate: Sequence[int], mesh_shape: Sequence[int]
) -> tuple[tuple[int, ...], list[tuple[tuple[int, ...], tuple[slice, ...]]]]:
    """The local shape, and for each box its start in the whole tensor and its place in the local one."""
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for placement, at, size in zip(placements, coordinate, mesh_shape):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            cuts[placement.dim].append((at, size, getattr(placement, "split_factor", 1)))
        elif not placement.is_replicate():
            raise ValueError(f"the placement {placement}, which is not supported")
    held = [_cut(size, along) for size, along in zip(shape, cuts)]
    along = [list(zip(runs, itertools.accumulate(map(len, runs), initial=0))) for runs in held]
    boxes = [
        (tuple(run.start for run, _ in box), tuple(slice(at, at + len(run)) for run, at in box))
        for box in itertools.product(*along)
    ]
    return tuple(sum(map(len, runs)) for runs in held), boxes


def replica(mesh: Any, placements: Sequence[Any]) -> tuple[int, int]:
    """Which of a DTensor's copies this rank's shard belongs to, and how many there are."""
    dims = [(mesh, dim) for dim, placement in enumerate(placements) if placement.is_replicate()]
    # A slice of a mesh is repeated along the other dimensions. Where those are unknown, each slice writes its copy.
    root = mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else mesh
    names = set(mesh.mesh_dim_names or ())
    if names and names < set(root.mesh_dim_names or ()):
        dims += [(root, dim) for dim, name in enumerate(root.mesh_dim_names) if name not in names]
    index, count = 0, 1
    for owner, dim in dims if mesh.get_coordinate() is not None else ():
        index, count = index * owner.size(dim) + owner.get_coordinate()[dim], count * owner.size(dim)
    return index, count


def _cut(size: int, cuts: list[tuple[int, int, int]]) -> Runs:
    """The indexes that remain of a dimension after each (coordinate, mesh size, split factor) in turn."""
    runs = [range(size)]
    for index, (at, parts, factor) in enumerate(cuts):
        later = cuts[index + 1 :]
        if factor > 1 and factor == math.prod(parts for _, parts, _ in later) and len(runs) == 1:
            # FSDP over tensor parallelism: the later cuts were really made first, which matters when they are uneven.
            inner = [range(runs[0].start + run.start, runs[0].start + run.stop) for run in _cut(len(runs[0]), later)]
            return _chunk(inner, parts, at)
        runs = [run for group in range(factor) for run in _chunk(_chunk(runs, factor, group), parts, at)]
    return runs


def _chunk(runs: Runs, parts: int, index: int) -> Runs:
    """As `torch.chunk`, of the runs laid end to end."""
    share = -(-sum(map(len, runs)) // parts)
    starts = itertools.accumulate(map(len, runs), initial=0)
    kept = (run[max(index * share - at, 0) : max((index + 1) * share - at, 0)] for run, at in zip(runs, starts))
    return [run for run in kept if run]
