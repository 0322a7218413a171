"""A storage reader through which `torch.distributed.checkpoint.load` reads any checkpoint that unshard reads."""

import io
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.futures import Future

from ._checkpoint import Checkpoint, Path, open
from ._tensor import Tensor
from .torch._optimizer import EXECUTION_OPTIONS, slots_with_steps
from .torch._transfer import Transfer

__all__ = ["StorageReader"]

KeyPath = tuple[str | int, ...]
# Stands for a key that torch's optimizers have and the source lacks. The caller's value stays.
_KEEP = object()
_TORCH_OPTIONS = (*EXECUTION_OPTIONS, "amsgrad", "maximize", "decoupled_weight_decay")


class _Described(dict[str, Any]):
    """Also answers to `unlisted` keys, which a planner that loads everything then does not load twice."""

    unlisted: dict[str, Any]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.unlisted

    def __missing__(self, key: str) -> Any:
        return self.unlisted[key]


class StorageReader(dcp.StorageReader):
    """Presents `src` as `{model_key: ..., optimizer_key: ..., **other state}`, named as by `get_state_dict`.

    A key can be a dotted path, or "" for the top. The keys that `src` was saved under are answered too, and so are
    the weights' bare names. Other keywords go to `unshard.open`.
    """

    def __init__(self, src: Path, model_key: str = "model", optimizer_key: str = "optimizer", **options: Any) -> None:
        self._src = src
        self._model_path, self._optimizer_path = _path(model_key), _path(optimizer_key)
        self._options = options

    def reset(self, checkpoint_id: Path | None = None) -> None:
        self._src = checkpoint_id or self._src

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return os.path.exists(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        self._checkpoint = open(self._src, **self._options)
        leaves = _by_key(self._leaves(self._checkpoint, self._model_path, self._optimizer_path))
        # For a state dict that is laid out as the saved one was, or is the model's own.
        model_key, optimizer_keys = self._checkpoint._model_key or "", self._checkpoint._optimizer_keys
        optimizer_path = _path(optimizer_keys[0]) if len(optimizer_keys) == 1 else self._optimizer_path
        others = _by_key(_flatten((), self._checkpoint.weights))
        others |= _by_key(self._leaves(self._checkpoint, _path(model_key), optimizer_path))
        self._values = {key: value for key, (_, value) in (others | leaves).items()}
        described = _Described({key: _describe(value) for key, (_, value) in leaves.items()})
        described.unlisted = {key: _describe(value) for key, (_, value) in others.items() if key not in leaves}
        return dcp.Metadata(described, planner_data={key: path for key, (path, _) in leaves.items()})

    def _leaves(self, checkpoint: Checkpoint, model: KeyPath, optimizer: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
        yield from _flatten((), checkpoint.state)
        yield from _flatten(model, checkpoint.weights)
        if checkpoint._contents["optimizer"]:
            groups = [dict.fromkeys(_TORCH_OPTIONS, _KEEP) | group for group in checkpoint.param_groups]
            state = slots_with_steps(checkpoint.optimizer, checkpoint.param_groups)
            yield from _flatten(optimizer, {"state": state, "param_groups": groups})

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """There is nothing to do: each rank has opened the checkpoint to read the metadata."""

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future:
        transfer = Transfer(self._checkpoint)
        # Another planner may hand out one scratch tensor again and again, and expect each to be committed in turn.
        is_batched = type(planner) is dcp.DefaultLoadPlanner
        for item in plan.items:
            value = self._values[item.storage_index.fqn]
            if isinstance(value, Tensor):
                box = tuple(slice(start, start + size) for start, size in zip(item.storage_offsets, item.lengths))
                target = planner.resolve_tensor(item).detach()
                transfer.add(value[box], target)
                if not is_batched:
                    transfer.flush()
                    planner.commit_tensor(item, target)
            elif value is not _KEEP:
                # The planner takes other values only as a pickle. This one is made here, of inert values.
                stream = io.BytesIO()
                torch.save(_read_inside(value), stream)
                stream.seek(0)
                planner.load_bytes(item, stream)
        transfer.run()
        done = Future()
        done.set_result(None)
        return done


def _path(key: str) -> KeyPath:
    return tuple(filter(None, key.split(".")))


def _by_key(leaves: Iterator[tuple[KeyPath, Any]]) -> dict[str, tuple[KeyPath, Any]]:
    return {".".join(map(str, path)): (path, value) for path, value in leaves}


def _is_branch(value: Any) -> bool:
    """As DCP decides it."""
    is_list = isinstance(value, list)
    return isinstance(value, Mapping) or (is_list and any(isinstance(v, Tensor) or _is_branch(v) for v in value))


def _flatten(path: KeyPath, value: Any) -> Iterator[tuple[KeyPath, Any]]:
    if not _is_branch(value):
        yield path, value
        return
    for key, child in enumerate(value) if isinstance(value, list) else value.items():
        yield from _flatten((*path, key if isinstance(value, list) else str(key)), child)


def _describe(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return dcp_metadata.BytesStorageMetadata()
    size = torch.Size(value.shape)
    whole = dcp_metadata.ChunkStorageMetadata(torch.Size([0] * value.ndim), size)
    properties = dcp_metadata.TensorProperties(getattr(torch, value.dtype, torch.uint8))
    return dcp_metadata.TensorStorageMetadata(properties, size, [whole])


def _read_inside(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.torch()
    if type(value) is dict:
        return {key: _read_inside(child) for key, child in value.items()}
    return type(value)(map(_read_inside, value)) if type(value) in (list, tuple) else value
