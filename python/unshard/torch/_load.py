"""`load_into`: plan, check, and only then change the model."""

import dataclasses
import warnings
from typing import Any, TypeAlias

import torch
from torch import nn

from .._checkpoint import Checkpoint, Path, open
from .._errors import MismatchError, inert, listing
from . import _meta, _metrics, _names
from ._model import Entry, Optimizers, entries, modules, unwrap_optimizers
from ._optimizer import OptimizerLoad
from ._shards import check_plain, dtype_name, is_dtensor, shards
from ._transfer import Transfer

Device: TypeAlias = torch.device | str | int | None


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What `load_into` did. The lists are empty unless `strict=False` was passed."""

    step: int | None
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_into(
    model: nn.Module,
    src: Path | Checkpoint,
    optimizer: Optimizers = None,
    strict: bool = True,
    device: Device = None,
) -> Loaded:
    """Load any checkpoint into a plain, DDP, FSDP2, tensor-parallel or meta-device model, and its optimizer.

    Each rank reads its own part, with no collective. `device` is where meta tensors get their memory. A
    `MismatchError` is raised before anything is changed.
    """
    checkpoint = src if isinstance(src, Checkpoint) else open(src)
    transfer = Transfer(checkpoint)
    loaded: Loaded = load(model, checkpoint, transfer, optimizer, strict, device)
    transfer.run()
    return loaded


@torch.no_grad()
def load(
    model: nn.Module, checkpoint: Checkpoint, transfer: Transfer, optimizer: Optimizers, strict: bool, device: Device
) -> Loaded:
    optimizers = unwrap_optimizers(optimizer)
    plan = _Plan(model, checkpoint, optimizers)
    optimizer_load = OptimizerLoad(optimizers, plan.state, plan.sources, checkpoint) if optimizers else None
    problems, mismatches = plan.problems, plan.mismatches() if strict else []
    if optimizer_load:
        problems += optimizer_load.problems
        mismatches += optimizer_load.mismatches
    if problems or (strict and mismatches):
        hint = "check that this is the model that was saved" if problems else "pass strict=False to load what fits"
        lines = listing((mismatches if strict else []) + problems, "\n  ", 24)
        raise MismatchError(f"{checkpoint.path} does not fit, so nothing was loaded:\n  {lines}", hint=hint)
    for mismatch in mismatches:
        warnings.warn(inert(mismatch), stacklevel=4)

    plan.prepare(_meta.default_device(model) if device is None else torch.device(device))
    plan.request(transfer)
    if optimizer_load:
        optimizer_load.request(transfer)
    transfer.flush()
    plan.install_other_state(transfer)
    if optimizer_load:
        optimizer_load.install(transfer)
    return Loaded(checkpoint.step, plan.missing, plan.unexpected)


class _Plan:
    def __init__(self, model: nn.Module, checkpoint: Checkpoint, optimizers: list[torch.optim.Optimizer]) -> None:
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
        theirs = dict.fromkeys([*checkpoint.weights, *checkpoint._contents["state"]])
        prefixes = (getattr(module, "base_model_prefix", None) for _, module in modules(model))
        matched = _names.match(self._weights | self._others, theirs, next(filter(None, prefixes), None))
        self.sources = {name: matched[name] for name in self._weights if matched.get(name) in checkpoint.weights}
        self._other_sources = {name: matched[name] for name in self._others if name in matched}
        trained = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        self._ties = self._restore_ties(trained)

        covered = {id(self._weights[name].value) for name in self.sources}
        self.missing = [name for name, entry in self._weights.items() if id(entry.value) not in covered]
        used = {checkpoint.tied.get(other, other) for other in matched.values()}
        transient = [prefix + name for prefix, module in modules(model) for name in module._non_persistent_buffers_set]
        unused = [name for name in checkpoint.weights if checkpoint.tied.get(name, name) not in used]
        # DeepSpeed and older models save buffers that this model computes.
        self.unexpected = [name for name in unused if not _is_among(name, transient)]
        self._rebuilt, lost = _meta.rebuild_transient(model)
        self.problems = self._find_problems(lost)

    def _restore_ties(self, trained: set[int]) -> dict[str, str]:
        """The names that were meant to share a tensor and do not, each with the name to share with."""
        weights, tied, ties = self._weights, self._checkpoint.tied, {}
        declared = _declared_ties(self._model, weights)
        pairs = list(declared.items())
        if not any(hasattr(module, "tie_weights") for module in self._model.modules()):
            ours = {other: name for name, other in self.sources.items() if weights[name].value.is_meta}
            pairs += [(ours[alias], ours[owner]) for alias, owner in tied.items() if alias in ours and owner in ours]
        for alias, owner in pairs:
            found = [self.sources[name] for name in (owner, alias) if name in self.sources]
            first, second = weights[owner].value, weights[alias].value
            if len({tied.get(other, other) for other in found}) != 1 or first.shape != second.shape:
                continue
            self.sources |= {name: self.sources.get(name, found[0]) for name in (owner, alias)}
            # FSDP and an optimizer hold on to the objects, so there the two only get equal values.
            if first is not second and not (is_dtensor(first) or is_dtensor(second) or id(second) in trained):
                ties[alias] = owner
        return ties

    def _find_problems(self, lost: list[str]) -> list[str]:
        problems = []
        for name, other in self.sources.items():
            tensor, stored = self._weights[name].value, self._checkpoint.weights[other]
            check_plain(name, tensor)
            shards(name, tensor)
            if opaque := self._checkpoint._declared[stored._key].get("opaque"):
                problems.append(f"`{other}` is {opaque}, which cannot be read")
            elif tuple(tensor.shape) != stored.shape:
                problems.append(f"`{name}` has shape {tuple(tensor.shape)}, and the saved one {stored.shape}")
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
        return [f"{what}: {', '.join(names)}" for what, names in lines.items() if names]

    def prepare(self, device: torch.device | None) -> None:
        for alias, owner in self._ties.items():
            entry = self._weights[alias]
            setattr(entry.module, entry.attribute, self._weights[owner].value)
            entry.value = self._weights[owner].value
        for module, name, value in self._rebuilt:
            setattr(module, name, value.to(device or "cpu"))
        hollow = [entry.value for entry in self._weights.values() if entry.value.is_meta]
        _meta.materialise(self._model, hollow, device)
        for module in self._model.modules() if hollow and device else ():
            # `init_empty_weights` leaves buffers real, on the CPU.
            module._buffers.update({n: b.to(device) for n, b in module._buffers.items() if b is not None and b.is_cpu})
        for entry in self._weights.values():
            entry.value = getattr(entry.module, entry.attribute)

    def request(self, transfer: Transfer) -> None:
        done = set()
        for name, other in self.sources.items():
            tensor = self._weights[name].value
            if id(tensor) not in done:
                done.add(id(tensor))
                stored = self._checkpoint._weight(other, stored=True)
                is_same_dtype = stored.dtype == dtype_name(tensor.dtype)
                transfer.add_shards(name, stored if is_same_dtype else self._checkpoint.weights[other], tensor)

    def install_other_state(self, transfer: Transfer) -> None:
        by_module: dict[nn.Module, dict[str, Any]] = {}
        for name, other in self._other_sources.items():
            entry, weight = self._others[name], self._checkpoint.weights.get(other)
            json = self._checkpoint._contents["state"][other] if weight is None else {"tensor": weight._key}
            by_module.setdefault(entry.module, {})[entry.attribute] = transfer.value(json)
        for module, values in by_module.items():
            device = getattr(module, "device", None) if hasattr(module, "_defaults") else None
            placed = {key: value.to(device) if torch.is_tensor(value) else value for key, value in values.items()}
            module._load_from_state_dict(placed, "", {}, False, [], [], [])


def _is_among(saved: str, names: list[str]) -> bool:
    """With or without a prefix on either side."""
    return any(f".{saved}".endswith(f".{name}") or f".{name}".endswith(f".{saved}") for name in names)


def _declared_ties(model: nn.Module, weights: dict[str, Entry]) -> dict[str, str]:
    """The ties that transformers models ask for, by second name."""
    ties: dict[str, str] = {}
    names = {(id(entry.module), entry.attribute): name for name, entry in weights.items()}
    for prefix, module in modules(model):
        if hasattr(module, "all_tied_weights_keys"):
            ties |= {prefix + alias: prefix + owner for alias, owner in module.all_tied_weights_keys.items()}
        elif hasattr(module, "tie_weights") and getattr(getattr(module, "config", None), "tie_word_embeddings", False):
            head = module.get_output_embeddings()
            embeddings = None if head is None else module.get_input_embeddings()
            ties[names.get((id(head), "weight"), "")] = names.get((id(embeddings), "weight"), "")
    return {alias: owner for alias, owner in ties.items() if alias in weights and owner in weights}
