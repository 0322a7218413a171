"""`unshard.open`: any checkpoint as lazy tensors and plain values."""

import os
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

from . import _native
from ._command import naming_keywords, with_reading_keywords
from ._errors import Error, inert
from ._native import Saved
from ._paths import Path, spelled
from ._records import Index, Optimizer
from ._tensor import Opened, Tensor
from ._values import build

__all__ = ["Checkpoint", "Path", "open"]


class Checkpoint:
    """An open checkpoint. Only its index has been read."""

    def __init__(self, opened: Opened, stored: bool = False, index: Index | None = None) -> None:
        self._opened = opened
        self._prefers_stored = stored
        self._index = index or _native.read_index(opened.describe())
        self.path: str = self._index.path
        """The file or folder that was read, after following `latest` and the like."""
        self.format: str = self._index.format
        self.step: int | None = self._index.step
        self.world: int | None = self._index.world
        """The number of ranks that saved it, if known."""
        self.warnings: list[str] = self._index.warnings
        records = self._index.weights.items()
        self.tied: dict[str, str] = {name: record.tied_to for name, record in records if record.tied_to is not None}
        """For each second name of a tensor, its first."""

    def __repr__(self) -> str:
        return f"<unshard.Checkpoint {self.path!r}: {self.format}, {len(self._index.weights)} weights>"

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """By name, in the model's order: the fp32 masters where there are any, unless opened for the stored ones."""
        return {name: self._weight(name, self._prefers_stored) for name in self._index.weights}

    @cached_property
    def optimizer(self) -> dict[str, dict[str, Any]]:
        """Each parameter's slots. It is empty if the checkpoint has no optimizer state."""
        return {name: self._lazy(slots) for name, slots in self._optimizer().state.items()}

    @cached_property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's hyperparameters, and under "params" its names."""
        groups = self._optimizer().groups
        return [(build(options, self._tensor) or {}) | {"params": params} for options, params in groups]

    @cached_property
    def state(self) -> dict[str, Any]:
        """Whatever else was saved: schedulers, loss scalers, the caller's own keys."""
        return self._lazy(self._index.state)

    @cached_property
    def rank_state(self) -> dict[int, dict[str, Any]]:
        """What belongs to one rank, such as its random generators."""
        return {rank: self._lazy(state) for rank, state in self._index.rank_state.items()}

    def _changed(self, **fields: Any) -> "Checkpoint":
        """The same tensors under an index with other fields."""
        return Checkpoint(self._opened, self._prefers_stored, self._index._replace(**fields))

    def _lazy(self, values: dict[str, Saved]) -> dict[str, Any]:
        return {name: build(value, self._tensor) for name, value in values.items()}

    def _tensor(self, key: str) -> Tensor:
        declared = self._index.tensors[key]
        return Tensor(self._opened, key, declared.dtype, [range(size) for size in declared.shape])

    def _weight(self, name: str, stored: bool) -> Tensor:
        record = self._index.weights[name]
        if record.master is not None and not stored:
            return self._tensor(record.master)
        tensor = self._tensor(record.stored)
        return tensor if record.rounded_to is None else tensor._cast(record.rounded_to)

    def _optimizer(self) -> Optimizer:
        if self._index.optimizer_withheld:
            with naming_keywords():
                raise Error(*self._index.optimizer_withheld)
        return self._index.optimizer or Optimizer([], {})


def open(
    src: Path,
    *,
    tag: str | None = None,
    key: str | None = None,
    also: Path | Sequence[Path] = (),
    weights: Literal["master", "stored"] = "master",
    keep_prefixes: bool = False,
    tables: Path | None = None,
    delta_from: Path | None = None,
) -> Checkpoint:
    """Open whatever `unshard convert` takes as its source. The keywords are that command's flags."""
    if weights not in ("master", "stored"):
        raise Error(f'`weights` must be "master" or "stored", not {weights!r}')
    folders = [spelled(folder) for folder in ([also] if isinstance(also, str | os.PathLike) else also)]
    stored = weights == "stored"
    tables, delta_from = (None if path is None else spelled(path) for path in (tables, delta_from))
    with naming_keywords():
        opened = _native.Opened(spelled(src), tag, key, folders, keep_prefixes, stored, tables, delta_from)
    checkpoint = Checkpoint(opened, stored)
    for warning in checkpoint.warnings:
        warnings.warn(inert(with_reading_keywords(warning)), stacklevel=2)
    return checkpoint
