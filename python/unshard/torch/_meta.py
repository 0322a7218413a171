"""Gives a model that was built on the meta device its memory, and the values that no checkpoint holds."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ._constructed import construct_again, counterpart
from ._model import fsdp_modules, is_from_transformers, modules
from ._shards import is_dtensor

OWN_INITIALISERS = ("reset_buffers", "reset_parameters", "init_weights", "rope_init")
Rebuilt = list[tuple[nn.Module, str, torch.Tensor]]


def materialise(model: nn.Module, tensors: list[torch.Tensor], device: torch.device | None) -> None:
    """In place, so that ties and an optimizer that was built earlier keep holding the same objects."""
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)] if tensors else []
    for module in recurrent:
        # A tensor with a weak reference to it cannot be swapped.
        module._flat_weight_refs = []
    for tensor in tensors:
        if tensor.is_meta:
            empty = torch.empty_like(tensor, device=device or _home(tensor))
            if isinstance(tensor, nn.Parameter):
                empty = nn.Parameter(empty, tensor.requires_grad)
            vars(empty).update({key: value for key, value in vars(tensor).items() if key not in vars(empty)})
            torch.utils.swap_tensors(tensor, empty)
    for module in recurrent:
        module._init_flat_weights()
    if tensors and fsdp_modules(model):
        # This is where FSDP pads uneven shards, and takes up their new memory.
        model._apply(lambda tensor: tensor)


def default_device(model: nn.Module) -> torch.device | None:
    """Where the sharded or the already real parameters are."""
    homes = (_home(p) if p.is_meta else p.device for p in model.parameters() if is_dtensor(p) or not p.is_meta)
    return next(homes, None)


def _home(tensor: torch.Tensor) -> torch.device:
    return torch.device(tensor.device_mesh.device_type if is_dtensor(tensor) else "cpu")


def rebuild_transient(model: nn.Module) -> tuple[Rebuilt, list[str]]:
    """Values for the meta tensors outside the state dict, and the names of those that nothing can rebuild.

    The model is not changed.
    """
    rebuilt: Rebuilt = []
    named = list(modules(model))
    prefixes = {module: prefix for prefix, module in reversed(named)}
    lost = {module: names for module in prefixes if (names := _transient(module))}
    if not lost:
        return [], []

    def rebuild(owner: nn.Module, among: Iterable[tuple[str, nn.Module]], initialise: Callable[[Any], Any]) -> None:
        places = {f"{path}.{name}".lstrip("."): (each, name) for path, each in among for name in lost.get(each, ())}
        for path, value in _attempt(owner, list(places), initialise).items():
            module, name = places[path]
            rebuilt.append((module, name, value))
            lost[module].remove(name)

    for module in lost:
        owners = [owner for start, owner in reversed(named) if prefixes[module].startswith(start)]
        for initialise in _initialisers(module, owners):
            rebuild(module, [("", module)], initialise)
    # A parent can set its children's.
    for owner in prefixes:
        for initialise in _own_initialisers(owner) if owner._modules and any(lost.values()) else ():
            rebuild(owner, owner.named_modules(), initialise)
    # The innermost model first, as it is the quickest to construct.
    for start, owner in reversed(named):
        inside = [module for module, names in lost.items() if names and prefixes[module].startswith(start)]
        if inside and is_from_transformers(owner) and (twin := construct_again(owner)) is not None:
            rebuilt += _take_from(twin, {module: prefixes[module].removeprefix(start) for module in inside}, lost)
    return rebuilt, sorted(prefixes[module] + name for module, names in lost.items() for name in names)


def _take_from(twin: nn.Module, paths: dict[nn.Module, str], lost: dict[nn.Module, list[str]]) -> Rebuilt:
    """Takes the names that it finds out of `lost`."""
    found: Rebuilt = []
    for module, path in paths.items():
        for name in list(lost[module]):
            if (value := counterpart(twin, path, module, name)) is not None:
                found.append((module, name, value))
                lost[module].remove(name)
    return found


def _transient(module: nn.Module) -> list[str]:
    held = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set} | vars(module)
    names = [name for name, value in held.items() if isinstance(value, torch.Tensor) and value.is_meta]
    # Each forward pass makes these anew, as under weight norm, spectral norm and pruning.
    derived = {name.rpartition("_")[0] for name in module._parameters if name.endswith(("_g", "_orig"))}
    return sorted(name for name in names if held[name].grad_fn is None and name not in derived)


def _own_initialisers(module: nn.Module) -> list[Callable[[Any], Any]]:
    return [getattr(type(module), name) for name in OWN_INITIALISERS if hasattr(type(module), name)]


def _initialisers(module: nn.Module, owners: list[nn.Module]) -> Iterator[Callable[[Any], Any]]:
    yield from _own_initialisers(module)
    yield from (owner._init_weights for owner in owners if hasattr(type(owner), "_init_weights"))
    if hasattr(module, "rope_init_fn"):
        yield _rotary_of_transformers_4


def _rotary_of_transformers_4(module: Any) -> None:
    module.inv_freq = module.original_inv_freq = module.rope_init_fn(module.config, "cpu")[0]


def _attempt(module: nn.Module, names: list[str], initialise: Callable[[Any], Any]) -> dict[str, torch.Tensor]:
    """Runs it on two stand-ins whose tensors start out different. What comes out equal was really set."""
    if not names:
        return {}
    results = []
    for filler in (0, 1):
        double = _stand_in(module)
        for name in names:
            path, _, attribute = name.rpartition(".")
            filled = torch.full_like(operator.attrgetter(name)(module), filler, device="cpu")
            setattr(double.get_submodule(path), attribute, filled)
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
                initialise(double)
        except Exception:
            # It was only a guess that this method takes no arguments and sets these tensors.
            return {}
        results.append({name: operator.attrgetter(name)(double) for name in names})
    first, second = results
    return {name: first[name] for name in names if not first[name].is_meta and torch.equal(first[name], second[name])}


def ties_made_by(model: nn.Module) -> dict[str, str]:
    """What the model's `tie_weights` would tie, by second name. The model is not changed."""

    def parameters() -> dict[str, Any]:
        return {prefix + name: p for prefix, module in modules(double) for name, p in module._parameters.items()}

    double = _stand_in(model)
    before = parameters()
    try:
        double.tie_weights()
    except Exception:
        # It can count on a layer that a wrapper or a pipeline stage has replaced.
        return {}
    owners = {id(parameter): name for name, parameter in before.items() if parameter is not None}
    return {name: owners[id(p)] for name, p in parameters().items() if owners.get(id(p), name) != name}


def _stand_in(module: nn.Module) -> nn.Module:
    """A copy with every tensor on the meta device, on which an initialiser can do no harm and costs nothing."""

    def hollow(value: Any) -> Any:
        if not torch.is_tensor(value):
            return copy.copy(value) if isinstance(value, dict | set | list) else value
        empty = torch.empty(value.shape, dtype=value.dtype, device="meta")
        return nn.Parameter(empty, value.requires_grad) if isinstance(value, nn.Parameter) else empty

    double = object.__new__(type(module))
    vars(double).update({name: hollow(value) for name, value in vars(module).items()})
    for tensors in (double._parameters, double._buffers):
        tensors.update({name: hollow(value) for name, value in tensors.items()})
    double._modules.update({name: _stand_in(child) for name, child in module._modules.items() if child is not None})
    return double
