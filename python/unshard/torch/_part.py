"""One rank's part of a save: which pieces it writes, and the manifest that describes them."""

import hashlib
import heapq
import json
from typing import Any

import torch
from torch import nn

from .._errors import Error
from .._values import Encoder, Json
from ._model import Entry, Optimizers, entries, group_names, unwrap_optimizers
from ._optimizer import OTHER_KEYS
from ._shards import check_plain, dtype_name, is_dtensor, local, replica, shards


class Part:
    """Every rank builds this from the same model and comes to the same division of work, without talking."""

    def __init__(self, rank: int, world: int, alone: bool) -> None:
        self._true_rank, self._true_world = rank, world
        self._rank, self._world = (0, 1) if alone else (rank, world)
        self._alone = alone
        self._declared: dict[str, Json] = {}
        self._pieces: list[tuple[Json, torch.Tensor]] = []
        self._spread: list[tuple[str, torch.Tensor]] = []
        self._structure = hashlib.blake2b(digest_size=8)
        self._dtensors = 0
        self._replicas: dict[Any, tuple[int, int]] = {}

    def build(
        self, save_id: str, step: int, model: nn.Module | None, optimizer: Optimizers, extra: Any, own: dict[str, Any]
    ) -> tuple[bytes, list[torch.Tensor]]:
        """The manifest, and the tensors whose bytes, end to end, are the data."""
        state = {} if model is None else entries(model)
        optimizers = unwrap_optimizers(optimizer)
        saved = [each.state_dict() for each in optimizers]
        other = {name: entry.value for name, entry in state.items() if not entry.is_weight}
        other_keys = [
            {key: value for key, value in each.items() if key not in ("state", "param_groups")} for each in saved
        ]
        other |= {OTHER_KEYS: other_keys} if any(other_keys) else {}
        contents = {
            "step": step,
            "origin": {"format": "unshard", "description": "unshard, from a Checkpointer", "world": self._true_world},
            "weights": self._weights(state),
            "optimizer": self._optimizer(saved, group_names(optimizers, state), state) if optimizers else None,
            "state": {name: self._encode(f"state/{name}", value) for name, value in (other | {"extra": extra}).items()},
        }
        self._divide()
        encoded = {name: self._encode(f"rank/{self._true_rank}/{name}", value, "own") for name, value in own.items()}
        # The same order as the file's, in which the widest come first to stay aligned.
        self._pieces.sort(key=lambda piece: -piece[1].element_size())
        written = {piece["tensor"] for piece, _ in self._pieces}
        manifest = {
            "id": save_id,
            "rank": self._rank,
            "world": self._world,
            "structure": self._structure.hexdigest(),
            "tensors": {
                key: d for key, d in self._declared.items() if self._rank == 0 or key in written or 0 in d["shape"]
            },
            "pieces": [piece for piece, _ in self._pieces],
            "checkpoint": contents if self._rank == 0 else None,
            "rank_state": {self._true_rank: encoded},
        }
        try:
            text = json.dumps(manifest, ensure_ascii=False, separators=(",", ":")).encode()
        except UnicodeEncodeError as cause:
            raise Error("a string to be saved is not valid Unicode", hint="save it as bytes") from cause
        return text, [values for _, values in self._pieces]

    def _weights(self, state: dict[str, Entry]) -> Json:
        records: Json = {}
        owners: dict[int, str] = {}
        for name, entry in state.items():
            if entry.is_weight:
                tensor, is_buffer = entry.value, entry.attribute in entry.module._buffers
                records[name] = {"role": "buffer" if is_buffer else "trained" if tensor.requires_grad else "frozen"}
                if (owner := owners.setdefault(id(tensor), name)) != name:
                    records[name]["tied_to"] = owner
                else:
                    # Running statistics differ among the ranks, and DDP makes rank 0's the true ones.
                    records[name]["stored"] = self._add(f"weights/{name}", tensor, "first" if is_buffer else "any")
        return records

    def _optimizer(self, saved: list[dict[str, Any]], names: list[list[str]], model: dict[str, Entry]) -> Json:
        groups, state, remaining = [], {}, iter(names)
        for each in saved:
            for group, params in zip(each["param_groups"], remaining):
                options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
                groups.append({"options": self._encode("groups", options), "params": params})
                for number, name in zip(group["params"], params):
                    if slots := each["state"].get(number):
                        _check_slots(name, model[name].value, slots)
                        state[name] = {
                            str(k): self._encode(f"optimizer/{name}/{k}", v, "any") for k, v in slots.items()
                        }
        return {"naming": "recorded", "groups": groups, "state": state}

    def _encode(self, name: str, value: Any, writer: str = "first") -> Json:
        if isinstance(value, torch.Tensor) and writer != "own" and value.layout == torch.strided:
            return {"tensor": self._add(name, value, writer)}
        # Numbered apart, as only rank 0's plain tensors count, and another rank may have fewer.
        counts = [0, 0]

        def add(tensor: torch.Tensor) -> str:
            is_sharded = is_dtensor(tensor) and writer != "own"
            counts[is_sharded] += 1
            key = f"{name}/{'sharded-' * is_sharded}{counts[is_sharded]}"
            return self._add(key, tensor if is_sharded else local(tensor), writer)

        return Encoder(add).encode(value)

    def _add(self, key: str, tensor: torch.Tensor, writer: str) -> str:
        """`writer` says who writes a plain tensor: "any" one rank, the "first", or each its "own"."""
        while key in self._declared:
            key += "+"
        check_plain(key, tensor)
        if tensor.is_meta:
            raise Error(
                f"`{key}` is on the meta device, so it has no values", hint="load or initialise the model first"
            )
        self._declared[key] = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        if writer == "any" or is_dtensor(tensor):
            self._structure.update(f"{key}{self._declared[key]}".encode(errors="replace"))
        if is_dtensor(tensor):
            self._add_sharded(key, tensor)
        elif writer == "any":
            self._spread.append((key, tensor))
        elif writer == "own" or self._rank == 0:
            self._write(key, tensor)
        return key

    def _add_sharded(self, key: str, tensor: torch.Tensor) -> None:
        if self._alone and local(tensor).numel() != tensor.numel():
            hint = "an emergency save needs a model and an optimizer that are not sharded, as under DDP"
            raise Error(f"this rank holds only a part of `{key}`, so it cannot save alone", "incomplete", hint)
        layout = id(tensor.device_mesh), tensor.placements
        if layout not in self._replicas:
            self._replicas[layout] = replica(tensor.device_mesh, tensor.placements)
        index, count = self._replicas[layout]
        self._dtensors += 1
        if self._alone or self._dtensors % count == index:
            self._write(key, tensor)

    def _divide(self) -> None:
        """The largest first, each to the rank that has the least."""
        loads = [(0, rank) for rank in range(self._world)]
        for key, tensor in sorted(self._spread, key=lambda item: -item[1].nbytes):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + tensor.nbytes, rank))
            if rank == self._rank:
                self._write(key, tensor)

    def _write(self, key: str, tensor: torch.Tensor) -> None:
        for start, values in shards(key, tensor):
            self._pieces.append(({"tensor": key, "start": start, "shape": tuple(values.shape)}, values))


def _check_slots(name: str, param: torch.Tensor, slots: dict[Any, Any]) -> None:
    """A slot that is one rank's shard without saying so would be taken for a replica, and the others lost."""
    if is_dtensor(param) and (shape := param._local_tensor.shape) != param.shape:
        for slot, value in slots.items():
            if torch.is_tensor(value) and not is_dtensor(value) and value.shape == shape:
                hint = "keep it as a DTensor, or pass the optimizer's state_dict() in `per_rank`"
                raise Error(f"the slot `{slot}` of `{name}` is a shard, but not a DTensor", "unsupported", hint)
