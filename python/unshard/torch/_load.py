"""`load_into`: plan, check, and only then change the model."""

import dataclasses
import math
import re
import warnings
from collections import ChainMap
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from .._checkpoint import Checkpoint, Path, open
from .._command import naming_keywords
from .._errors import Error, MismatchError, inert, listing
from .._native import Saved, bare_name
from .._tensor import Tensor
from . import _meta, _metrics, _names, _own, _published
from ._collector import without_collection
from ._model import Entry, check_private_api, entries, is_from_transformers, modules
from ._optimizer import OptimizerLoad
from ._revive import revive
from ._shards import as_bytes, check_plain, dtype_name, is_dtensor, shards, whole_shape
from ._transfer import Transfer
from ._wrapped import Optimizers, Unwrapped, unwrap

Device: TypeAlias = torch.device | str | int | None


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What `load_into` did. The lists are empty unless `strict=False` was passed."""

    step: int | None
    missing_keys: list[str]
    unexpected_keys: list[str]


class Elsewhere(NamedTuple):
    """Names that the ranks of the job hold together, so that a pipeline stage takes none of them for unexpected."""

    weights: Collection[str] = ()
    trained: Collection[str] = ()


def load_into(
    model: nn.Module,
    src: Path | Checkpoint,
    optimizer: Optimizers = None,
    strict: bool = True,
    device: Device = None,
    *,
    tables: Path | None = None,
) -> Loaded:
    """Load any checkpoint into a plain, DDP, FSDP2, tensor-parallel or meta-device model, and its optimizer.

    Each rank reads its own part, with no collective. `device` is where meta tensors get their memory. A
    `MismatchError` is raised before anything is changed. `tables` is as for `unshard.open`.
    """
    if not isinstance(model, nn.Module):
        hint = "put several modules into a torch.nn.ModuleDict, or load each pipeline part with strict=False"
        raise Error(f"`model` must be a torch.nn.Module, not a {type(model).__name__}", hint=hint)
    if isinstance(src, Checkpoint) and tables is not None:
        raise Error("`tables` does not apply to a checkpoint that is open", hint="pass it to unshard.open")
    with naming_keywords():
        checkpoint = _published.as_live(model, src if isinstance(src, Checkpoint) else open(src, tables=tables))
        transfer = Transfer(checkpoint)
        with without_collection():
            load = Load(model, checkpoint, unwrap(optimizer), strict, Elsewhere())
            loaded: Loaded = load.run(transfer, device)
        transfer.run()
    return loaded


class Load:
    """Making one raises any mismatch, and changes nothing."""

    @torch.no_grad()
    def __init__(
        self, model: nn.Module, checkpoint: Checkpoint, optimizers: list[Unwrapped], strict: bool, elsewhere: Elsewhere
    ) -> None:
        check_private_api(model)
        self._model, self._step = model, checkpoint.step
        checkpoint = _own.as_this_rank_had_it(checkpoint)
        self._plan = plan = _Plan(model, checkpoint, [each.whole for each in optimizers], elsewhere.weights)
        self._optimizer = None
        problems = plan.problems + _own.Own(checkpoint, "weights").problems(plan.saved_owners())
        mismatches = (plan.mismatches() if strict else []) + plan.split_ties()
        self._notes = plan.notes
        if optimizers:
            trained = {plan.matched[name] for name in elsewhere.trained if name in plan.matched}
            self._optimizer = OptimizerLoad(optimizers, plan.state, plan.sources, checkpoint, trained)
            self._notes += self._optimizer.notes
            problems += self._optimizer.problems
            mismatches += self._optimizer.mismatches
        if problems or (strict and mismatches):
            hint = "check that this is the model that was saved" if problems else "pass strict=False to load what fits"
            lines = listing((mismatches if strict else []) + problems, "\n  ", 24)
            raise MismatchError(f"{checkpoint.path} does not fit, so nothing was loaded:\n  {lines}", hint=hint)
        self._notes[:0] = mismatches

    @torch.no_grad()
    def run(self, transfer: Transfer, device: Device) -> Loaded:
        for note in self._notes:
            warnings.warn(inert(note), stacklevel=4)
        plan = self._plan
        plan.prepare(_meta.default_device(self._model) if device is None else torch.device(device))
        plan.request(transfer)
        if self._optimizer:
            self._optimizer.request(transfer)
        transfer.flush()
        plan.install_other_state(transfer)
        if self._optimizer:
            self._optimizer.install(transfer)
        return Loaded(self._step, plan.missing, plan.unexpected)


class _Plan:
    def __init__(
        self,
        model: nn.Module,
        checkpoint: Checkpoint,
        optimizers: list[torch.optim.Optimizer],
        elsewhere: Collection[str],
    ) -> None:
        self._model, self._checkpoint = model, checkpoint
        self.state = entries(model)
        self._weights = {name: entry for name, entry in self.state.items() if entry.is_weight}
        # Metrics put their persistent states into a state dict by themselves.
        metric_states = {
            prefix + name: Entry(metric, name, getattr(metric, name))
            for prefix, metric in _metrics.find(model).items()
            for name in metric._defaults
        }
        self._others = {name: entry for name, entry in self.state.items() if not entry.is_weight} | metric_states
        matched = self._match(elsewhere)
        self.matched = matched
        """The checkpoint's name for each of this rank's names, and of those that are elsewhere."""
        self.sources = {name: matched[name] for name in self._weights if matched.get(name) in checkpoint.weights}
        self._other_sources = {name: matched[name] for name in self._others if name in matched}
        self.notes: list[str] = []
        if absent := [f"`{name}`" for name in self.state if name in self._others and name not in matched]:
            self.notes.append(f"the checkpoint lacks {listing(absent)}, which stays as it is")
        if self._weights and not self.sources:
            self.notes.append(f"no name in {checkpoint.path} is one of the model's, so no weight was loaded")
        trained = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        self._ties = self._restore_ties(trained)

        covered = {id(self._weights[name].value) for name in self.sources}
        self.missing = [name for name, entry in self._weights.items() if id(entry.value) not in covered]
        used = {checkpoint.tied.get(other, other) for other in matched.values()}
        transient = [prefix + name for prefix, module in modules(model) for name in module._non_persistent_buffers_set]
        unused = [name for name in checkpoint.weights if checkpoint.tied.get(name, name) not in used]
        # DeepSpeed and older models save buffers that this model computes.
        obsolete = _published.obsolete(model) if unused else []
        unused = [name for name in unused if not any(re.search(pattern, name) for pattern in obsolete)]
        self.unexpected = [name for name in unused if not _is_among(name, transient)]
        self._rebuilt, lost = _meta.rebuild_transient(model)
        self.problems = self._find_problems(lost)

    def _match(self, elsewhere: Collection[str]) -> dict[str, str]:
        """Under the names as they are, or without an adapter's parts if more of those pair up."""
        ours = dict.fromkeys([*self._weights, *self._others, *sorted(elsewhere)])
        weights = self._checkpoint.weights
        # Opening drops wrappers from the weights' names, but cannot tell a module's extra state from the run's.
        state = {bare: name for name in self._checkpoint._index.state for bare in (name, bare_name(name))}
        prefixes = (getattr(module, "base_model_prefix", None) for _, module in modules(self._model))
        base_prefix = next(filter(None, prefixes), None)
        theirs = state | _published.live_spellings(self._model, ours, weights)
        matched = {name: theirs[other] for name, other in _names.match(ours, theirs, base_prefix).items()}
        if self._weights.keys() <= matched.keys() or weights.keys() <= set(matched.values()):
            return matched
        bare = _published.without_adapters(self._model, ours)
        published = {bare[name]: theirs[other] for name, other in _names.match(bare, theirs, base_prefix).items()}
        return published if len(published) > len(matched) else matched

    def _restore_ties(self, trained: set[int]) -> dict[str, str]:
        """The names that were meant to share a tensor and do not, each with the name to share with."""
        weights, tied, ties = self._weights, self._checkpoint.tied, {}
        declared = _declared_ties(self._model, weights)
        pairs = list(declared.items())
        if not any(hasattr(module, "tie_weights") for module in self._model.modules()):
            ours = {other: name for name, other in self.sources.items() if weights[name].value.is_meta}
            pairs += [(ours[alias], ours[owner]) for alias, owner in tied.items() if alias in ours and owner in ours]
        saved_names = {id(weights[name].value): name for name in self.sources}
        for alias, owner in pairs:
            if owner not in self.sources and weights[owner].value is not weights[alias].value:
                # A module that several parents share, as T5's embedding, is saved under one of its names.
                owner = saved_names.get(id(weights[owner].value), owner)
            found = [self.sources[name] for name in (owner, alias) if name in self.sources]
            first, second = weights[owner].value, weights[alias].value
            # Some formats store a tied weight twice, unmarked.
            is_one = len({tied.get(other, other) for other in found}) == 1
            if first.shape != second.shape or not (is_one or (found and second.is_meta and self._look_equal(*found))):
                continue
            self.sources |= {name: self.sources.get(name, found[0]) for name in (owner, alias)}
            if first is second:
                continue
            # FSDP and an optimizer hold on to the objects.
            if is_dtensor(first) or is_dtensor(second) or id(second) in trained:
                self.notes.append(
                    f"`{alias}` gets the values of `{owner}` but will be trained apart from it: tie them before the "
                    "model is sharded and its optimizer is built"
                )
            else:
                ties[alias] = owner
        return ties

    def _look_equal(self, one: str, other: str) -> bool:
        """From rows spread over them. Weights that were trained apart differ nearly everywhere."""
        first, second = self._checkpoint.weights[one], self._checkpoint.weights[other]
        if first._key == second._key or first.shape != second.shape:
            return first.shape == second.shape
        for place in _samples(first):
            values = first[place].torch()
            if not torch.equal(as_bytes(values), as_bytes(second[place].torch().to(values.dtype))):
                return False
        return True

    def saved_owners(self) -> list[str]:
        """The checkpoint's first name for each tensor that is loaded."""
        return list(dict.fromkeys(self._checkpoint.tied.get(other, other) for other in self.sources.values()))

    def split_ties(self) -> list[str]:
        firsts: dict[int, str] = {}
        pairs = [(firsts.setdefault(id(self._weights[name].value), name), name) for name in self.sources]
        return [
            f"`{first}` and `{name}` are one tensor in the model but differ in the checkpoint, so only the first fits"
            for first, name in pairs
            if not self._look_equal(self.sources[first], self.sources[name])
        ]

    def _find_problems(self, lost: list[str]) -> list[str]:
        problems = []
        for name, other in self.sources.items():
            tensor, stored = self._weights[name].value, self._checkpoint.weights[other]
            check_plain(name, tensor)
            shards(name, tensor)
            if opaque := self._checkpoint._index.tensors[stored._key].opaque:
                problems.append(f"`{other}` is {opaque}, which cannot be read")
            elif whole_shape(tensor) != stored.shape:
                problems.append(f"`{name}` has shape {whole_shape(tensor)}, and the saved one {stored.shape}")
        if hollow := [f"`{name}`" for name in self.missing if self._weights[name].value.is_meta]:
            problems.append(f"{listing(hollow)} would stay on the meta device")
        if lost:
            problems.append(
                f"no checkpoint holds {listing(f'`{name}`' for name in lost)}, and the model offers no way to rebuild "
                "them: create them on a real device, or set them in a reset_parameters() of their module"
            )
        return problems

    def mismatches(self) -> list[str]:
        missing = _names.with_nearest(self.missing, self.unexpected or self._checkpoint.weights)
        unexpected = _names.with_nearest(self.unexpected, self.missing or self._weights)
        lines = {"missing from the checkpoint": missing, "not in the model": unexpected}
        problems = [f"{what}: {', '.join(names)}" for what, names in lines.items() if names]
        if any(name.endswith(("_scale", "_scale_inv", "_scales")) for name in self.unexpected):
            problems.append("the checkpoint seems quantised: convert it with dtype='bf16' first")
        return problems

    def prepare(self, device: torch.device | None) -> None:
        for alias, owner in self._ties.items():
            entry = self._weights[alias]
            setattr(entry.module, entry.attribute, self._weights[owner].value)
            entry.value = self._weights[owner].value
        for module, name, value in self._rebuilt:
            setattr(module, name, value.to(device or "cpu"))
        hollow = [each for entry in self._weights.values() for each in (entry.value, *entry.twins) if each.is_meta]
        _meta.materialise(self._model, hollow, device)
        for module in self._model.modules() if hollow and device else ():
            # `init_empty_weights` leaves buffers real, on the CPU.
            module._buffers.update({n: b.to(device) for n, b in module._buffers.items() if b is not None and b.is_cpu})
        for entry in self._weights.values():
            entry.value = ChainMap(entry.module._parameters, entry.module._buffers)[entry.attribute]

    def request(self, transfer: Transfer) -> None:
        done = set()
        for name, other in self.sources.items():
            for tensor in (self._weights[name].value, *self._weights[name].twins):
                if id(tensor) not in done:
                    done.add(id(tensor))
                    transfer.add_shards(name, self._best_copy(other, tensor), tensor)

    def _best_copy(self, other: str, target: torch.Tensor) -> Tensor:
        stored, master = self._checkpoint._weight(other, stored=True), self._checkpoint.weights[other]
        # Scaled 8-bit weights read as float32 too, without the master's precision.
        return stored if stored.dtype == dtype_name(target.dtype) != master.dtype else master

    def install_other_state(self, transfer: Transfer) -> None:
        by_module: dict[nn.Module, dict[str, Any]] = {}
        for name, other in self._other_sources.items():
            entry, weight = self._others[name], self._checkpoint.weights.get(other)
            saved = self._checkpoint._index.state[other] if weight is None else Saved.tensor(weight._key)
            by_module.setdefault(entry.module, {})[entry.attribute] = revive(
                transfer.value(saved), partial(getattr, entry, "value")
            )
        for module, values in by_module.items():
            device = getattr(module, "device", None) if hasattr(module, "_defaults") else None
            placed = {key: value.to(device) if torch.is_tensor(value) else value for key, value in values.items()}
            module._load_from_state_dict(placed, "", {}, False, [], [], [])


def _samples(tensor: Tensor) -> list[Any]:
    if not tensor.shape:
        return [...]
    rows = max(4096 // max(math.prod(tensor.shape[1:]), 1), 1)
    return [slice(start, start + rows) for start in range(0, len(tensor), max(len(tensor) // 8, rows))]


def _is_among(saved: str, names: list[str]) -> bool:
    """With or without a prefix on either side."""
    return any(f".{saved}".endswith(f".{name}") or f".{name}".endswith(f".{saved}") for name in names)


def _declared_ties(model: nn.Module, weights: dict[str, Entry]) -> dict[str, str]:
    """The ties that transformers models ask for, by second name."""
    ties: dict[str, str] = {}
    names = {(id(entry.module), entry.attribute): name for name, entry in weights.items()}
    root = next(((prefix, module) for prefix, module in modules(model) if is_from_transformers(module)), None)
    if root and not hasattr(root[1], "all_tied_weights_keys") and any(e.value.is_meta for e in weights.values()):
        # transformers 4 has no list of them, and ties more than the embeddings, such as the bias of BERT's head.
        prefix, module = root
        ties |= {prefix + alias: prefix + owner for alias, owner in _meta.ties_made_by(module).items()}
    for prefix, module in modules(model):
        if hasattr(module, "all_tied_weights_keys"):
            ties |= {prefix + alias: prefix + owner for alias, owner in module.all_tied_weights_keys.items()}
        elif hasattr(module, "tie_weights") and getattr(getattr(module, "config", None), "tie_word_embeddings", False):
            head = module.get_output_embeddings()
            embeddings = None if head is None else module.get_input_embeddings()
            ties[names.get((id(head), "weight"), "")] = names.get((id(embeddings), "weight"), "")
    return {alias: owner for alias, owner in ties.items() if alias in weights and owner in weights}
