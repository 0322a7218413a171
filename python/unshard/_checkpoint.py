"""`unshard.open`: any checkpoint as lazy tensors and plain values."""

import json
import os
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

from . import _native
from ._errors import Error, inert
from ._tensor import Source, Tensor
from ._values import Json, decode

Path = str | os.PathLike[str]


class Checkpoint:
    """An open checkpoint. Only its index has been read."""

    def __init__(self, source: Source, stored: bool = False) -> None:
        self._source = source
        self._prefers_stored = stored
        index = json.loads(source.describe())
        self._declared = index["manifest"]["tensors"]
        self._contents = index["manifest"]["checkpoint"]
        self._rank_state = {int(rank): state for rank, state in index["manifest"]["rank_state"].items()}
        self._optimizer_withheld = index["optimizer_withheld"]
        self._model_key: str | None = index["model_key"]
        self._optimizer_keys: list[str] = index["optimizer_keys"]
        self.path: str = index["path"]
        """The file or folder that was read, after following `latest` and the like."""
        self.format: str = self._contents["origin"]["format"]
        self.step: int | None = self._contents["step"]
        self.world: int | None = self._contents["origin"]["world"]
        """The number of ranks that saved it, if known."""
        self.warnings: list[str] = index["warnings"]
        records = self._contents["weights"].items()
        self.tied: dict[str, str] = {name: record["tied_to"] for name, record in records if "tied_to" in record}
        """For each second name of a tensor, its first."""

    def __repr__(self) -> str:
        return f"<unshard.Checkpoint {self.path!r}: {self.format}, {len(self._contents['weights'])} weights>"

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """By name, in the model's order: the fp32 masters where there are any, unless opened for the stored ones."""
        return {name: self._weight(name, self._prefers_stored) for name in self._contents["weights"]}

    @cached_property
    def optimizer(self) -> dict[str, dict[str, Any]]:
        """Each parameter's slots. It is empty if the checkpoint has no optimizer state."""
        return {name: self._lazy(slots) for name, slots in self._optimizer()["state"].items()}

    @cached_property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's hyperparameters, and under "params" its names."""
        groups = self._optimizer()["groups"]
        return [(decode(group["options"], self._tensor) or {}) | {"params": group["params"]} for group in groups]

    @cached_property
    def state(self) -> dict[str, Any]:
        """Whatever else was saved: schedulers, loss scalers, the caller's own keys."""
        return self._lazy(self._contents["state"])

    @cached_property
    def rank_state(self) -> dict[int, dict[str, Any]]:
        """What belongs to one rank, such as its random generators."""
        return {rank: self._lazy(state) for rank, state in self._rank_state.items()}

    def _lazy(self, values: Json) -> dict[str, Any]:
        return {name: decode(value, self._tensor) for name, value in values.items()}

    def _tensor(self, key: str) -> Tensor:
        declared = self._declared[key]
        return Tensor(self._source, key, declared["dtype"], [range(size) for size in declared["shape"]])

    def _weight(self, name: str, stored: bool) -> Tensor:
        record = self._contents["weights"][self.tied.get(name, name)]
        if "master" in record and not stored:
            return self._tensor(record["master"])
        if "stored" in record:
            return self._tensor(record["stored"])
        return self._tensor(record["master"])._cast(record["rounded_to"])

    def _optimizer(self) -> Json:
        if self._optimizer_withheld:
            raise Error(*self._optimizer_withheld)
        return self._contents["optimizer"] or {"naming": "recorded", "groups": [], "state": {}}


def open(
    src: Path,
    *,
    tag: str | None = None,
    key: str | None = None,
    also: Path | Sequence[Path] = (),
    weights: Literal["master", "stored"] = "master",
    keep_prefixes: bool = False,
) -> Checkpoint:
    """Open whatever `unshard convert` takes as its source. The keywords are that command's flags."""
    if weights not in ("master", "stored"):
        raise Error(f'`weights` must be "master" or "stored", not {weights!r}')
    folders = [also] if isinstance(also, str | os.PathLike) else list(also)
    stored = weights == "stored"
    checkpoint = Checkpoint(_native.Source(src, tag, key, folders, keep_prefixes, stored), stored)
    for warning in checkpoint.warnings:
        warnings.warn(inert(warning), stacklevel=2)
    return checkpoint
