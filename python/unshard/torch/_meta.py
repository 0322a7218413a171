"""Gives a model that was built on the meta device its memory, and the values that no checkpoint holds."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ._model import fsdp_modules, modules
from ._shards import is_dtensor

OWN_INITIALISERS = ("reset_buffers", "reset_parameters", "init_weights", "rope_init")
Rebuilt = list[tuple[nn.Module, str, torch.Tensor]]


def materialise(model: nn.Module, tensors: list[torch.Tensor], device: torch.device | None) -> None:
    """In place, so that ties and an optimizer that was built earlier keep holding the same objects."""
    for tensor in tensors:
        if tensor.is_meta:
            empty = torch.empty_like(tensor, device=device or _home(tensor))
            if isinstance(tensor, nn.Parameter):
                empty = nn.Parameter(empty, tensor.requires_grad)
            vars(empty).update({key: value for key, value in vars(tensor).items() if key not in vars(empty)})
            torch.utils.swap_tensors(tensor, empty)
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
    lost: list[str] = []
    named = list(modules(model))
    for prefix, module in {id(module): (prefix, module) for prefix, module in named}.values():
        held = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set} | vars(module)
        names = [name for name, value in held.items() if torch.is_tensor(value) and value.is_meta]
        # A tensor with a history is made anew by each forward pass, as weight norm's is.
        names = sorted(name for name in names if held[name].grad_fn is None)
        owners = [owner for start, owner in reversed(named) if prefix.startswith(start)] if names else []
        for initialise in _initialisers(module, owners):
            for name, value in _attempt(module, names, initialise).items():
                rebuilt.append((module, name, value))
                names.remove(name)
        lost += [prefix + name for name in names]
    return rebuilt, lost


def _initialisers(module: nn.Module, owners: list[nn.Module]) -> Iterator[Callable[[Any], Any]]:
    yield from (getattr(type(module), name) for name in OWN_INITIALISERS if hasattr(type(module), name))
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
            setattr(double, name, torch.full_like(getattr(module, name), filler, device="cpu"))
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
                initialise(double)
        except Exception:
            # It was only a guess that this method takes no arguments and sets these tensors.
            return {}
        results.append({name: getattr(double, name) for name in names})
    first, second = results
    return {name: first[name] for name in names if not first[name].is_meta and torch.equal(first[name], second[name])}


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
