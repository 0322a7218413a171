"""A model's state, found without `state_dict()`, whose hooks and overrides can start collectives."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from .. import _native
from .._errors import Error
from .._frameworks import torch as torch_api
from .._frameworks import torchmetrics as torchmetrics_api
from ._shards import as_bytes, local

Model: TypeAlias = nn.Module | Sequence[nn.Module]
REFUSED_WRAPPERS = frozenset({"FullyShardedDataParallel", "DeepSpeedEngine"})


class Parts(nn.ModuleList):
    """The pipeline stages of one rank. Each has its layers' names in the whole model, so this adds nothing to them."""


@dataclasses.dataclass
class Entry:
    """One key of the state dict."""

    module: nn.Module
    attribute: str
    value: Any
    twins: list[torch.Tensor] = dataclasses.field(default_factory=list)
    """The tensors that further pipeline stages of this rank have under the same name."""

    @property
    def is_weight(self) -> bool:
        """False for a module's extra state and for sparse buffers, which are kept as plain values."""
        is_own = self.attribute in self.module._parameters or self.attribute in self.module._buffers
        return is_own and self.value.layout == torch.strided


class State(NamedTuple):
    """What `entries` finds, in the form that a save needs and with little work for each tensor."""

    weights: dict[str, torch.Tensor]
    buffers: set[str]
    others: dict[str, Any]


class _Traits(NamedTuple):
    is_parallel: bool
    is_sharded: bool
    has_own_state: bool
    """Whether its state dict may hold more than its parameters and buffers."""


@functools.lru_cache(maxsize=1024)
def class_names(kind: type) -> frozenset[str]:
    """Of the class and its bases, which tells a framework's class without importing it."""
    return frozenset(base.__name__ for base in kind.__mro__)


def own_class(model: nn.Module) -> type:
    """FSDP puts a class of its own around the model's."""
    return next(kind for kind in type(model).__mro__ if "FSDPModule" not in class_names(kind))


def is_from_transformers(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix") and hasattr(getattr(module, "config", None), "to_json_string")


def check_private_api(model: nn.Module) -> None:
    """Raises unless the frameworks have all that saving this model needs, and all that loading it does."""
    # One of each class is enough.
    samples = {type(module): module for module in model.modules()}.values()
    torch_api.check_modules(samples)
    torchmetrics_api.check_modules(samples)


@functools.lru_cache(maxsize=1 << 16)
def _traits(kind: Any) -> _Traits:
    if refused := class_names(kind) & REFUSED_WRAPPERS:
        hint = "use FSDP2 (fully_shard), or that framework's own checkpoints, which `unshard convert` reads and writes"
        raise Error(f"a model wrapped in {min(refused)} is not supported", "unsupported", hint)
    methods = ("_save_to_state_dict", "get_extra_state")
    return _Traits(
        is_parallel=issubclass(kind, nn.parallel.DistributedDataParallel | nn.DataParallel),
        is_sharded="FSDPModule" in class_names(kind),
        has_own_state=any(getattr(kind, method) is not getattr(nn.Module, method) for method in methods),
    )


_is_wrapper = functools.lru_cache(maxsize=1 << 16)(_native.is_wrapper)


def as_module(model: Model) -> nn.Module:
    """One module for a model, or for a list of pipeline parts or of the stages that run them."""
    if isinstance(model, nn.Module):
        return model
    parts = [getattr(part, "submod", part) for part in model] if isinstance(model, list | tuple) else [model]
    if strangers := [part for part in parts if not isinstance(part, nn.Module)]:
        hint = "pass a list only of pipeline parts, and put other modules into a torch.nn.ModuleDict or into `state`"
        raise Error(f"`model` must be a torch.nn.Module, not a {type(strangers[0]).__name__}", hint=hint)
    return parts[0] if len(parts) == 1 else Parts(parts)


def modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each module under each of its names, which end in a dot and lack what wrappers add."""
    found: list[tuple[str, nn.Module]] = []
    _add_modules(found, model, "")
    return found


def _add_modules(found: list[tuple[str, nn.Module]], module: nn.Module, prefix: str) -> None:
    found.append((prefix, module))
    wrapped = module.module if _traits(module.__class__).is_parallel else None
    for name, child in module._modules.items():
        if child is not None:
            is_wrapped = child is wrapped or _is_wrapper(name) or type(module) is Parts
            _add_modules(found, child, prefix if is_wrapped else f"{prefix}{name}.")


def fsdp_modules(model: nn.Module) -> list[nn.Module]:
    return [module for _, module in modules(model) if _traits(module.__class__).is_sharded]


def _entries_of(module: nn.Module, prefix: str) -> dict[str, Entry]:
    own: dict[str, Any] = {}
    module._save_to_state_dict(own, "", keep_vars=True)
    return {prefix + attribute: Entry(module, attribute, value) for attribute, value in own.items()}


def entries(model: nn.Module) -> dict[str, Entry]:
    # After a forward pass FSDP can leave gathered copies in place of its parameters. Dropping them is local.
    for module in fsdp_modules(model):
        module.reshard()
    found: dict[str, Entry] = {}
    for prefix, module in modules(model):
        for name, entry in _entries_of(module, prefix).items():
            first = found.setdefault(name, entry)
            if first.value is not entry.value and entry.is_weight:
                if first.value.shape != entry.value.shape:
                    raise _name_clash(name)
                first.twins.append(entry.value)
    return found


def state_of(model: nn.Module) -> State:
    if type(model) is Parts:
        return _joined([state_of(part) for part in model])
    weights: dict[str, torch.Tensor] = {}
    state = State(weights, set(), {})
    for prefix, module in modules(model):
        _, is_sharded, has_own_state = _traits(module.__class__)
        if is_sharded:
            module.reshard()
        if has_own_state or module._buffers or "_save_to_state_dict" in module.__dict__:
            _add_entries(state, _entries_of(module, prefix))
            continue
        for attribute, parameter in module._parameters.items():
            if parameter is not None:
                (weights if parameter.layout is torch.strided else state.others)[prefix + attribute] = parameter
    return state


def _add_entries(state: State, found: dict[str, Entry]) -> None:
    for name, entry in found.items():
        (state.weights if entry.is_weight else state.others)[name] = entry.value
        if entry.attribute in entry.module._buffers:
            state.buffers.add(name)


def _joined(parts: list[State]) -> State:
    """Parts may both have a tensor, as they have a tied embedding, but only with the same values."""
    whole = State({}, set(), {})
    for part in parts:
        for name, tensor in part.weights.items():
            if not are_equal(whole.weights.setdefault(name, tensor), tensor):
                raise _name_clash(name)
        whole.buffers.update(part.buffers)
        whole.others.update({name: value for name, value in part.others.items() if name not in whole.others})
    return whole


def are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether this rank holds the same bits of both."""
    if first is second:
        return True
    first, second = local(first), local(second)
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return bool(torch.equal(as_bytes(first.contiguous()), as_bytes(second.to(first.device).contiguous())))


def _name_clash(name: str) -> Error:
    hint = "pipeline parts must keep their layers' names in the whole model; put other modules into `state`"
    return Error(f"two parts of the model have different tensors named `{name}`", hint=hint)
