"""The real optimizers inside what frameworks wrap them in."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from .._errors import Error
from .._frameworks.torch import check_zero_optimizer
from ._model import class_names

Optimizers: TypeAlias = (
    torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | Mapping[str, torch.optim.Optimizer] | None
)


class Unwrapped(NamedTuple):
    holder: torch.optim.Optimizer
    """The optimizer that has this rank's state."""
    whole: torch.optim.Optimizer
    """The one that has every rank's parameters and the current settings. It differs only under ZeRO."""


def unwrap(optimizer: Any) -> list[Unwrapped]:
    if optimizer is None:
        return []
    if isinstance(optimizer, Mapping) and all(map(_holds_optimizers, optimizer.values())):
        return unwrap(list(optimizer.values()))
    if isinstance(optimizer, list | tuple):
        return [found for each in optimizer for found in unwrap(each)]
    classes = class_names(optimizer.__class__)
    if classes & {"AcceleratedOptimizer", "LightningOptimizer"}:
        return unwrap(optimizer.optimizer)
    if "ZeroRedundancyOptimizer" in classes:
        check_zero_optimizer(optimizer)
        if not optimizer._overlap_with_ddp:
            return [Unwrapped(optimizer.optim, optimizer)]
    if members := _members(optimizer):
        return unwrap(members)
    if classes & {"ZeroRedundancyOptimizer", "ZeROOptimizer"} or not isinstance(optimizer, torch.optim.Optimizer):
        hint = "pass a torch.optim.Optimizer over plain or DTensor parameters, or a list of them"
        raise Error(f"an optimizer of class {type(optimizer).__name__} is not supported", "unsupported", hint)
    return [Unwrapped(optimizer, optimizer)]


def _members(container: Any) -> list[Any]:
    """The optimizers of a container such as torchtitan's, whose own `state_dict()` can take a step."""
    members = getattr(container, "optimizers", None)
    if isinstance(members, Mapping):
        members = list(members.values())
    if isinstance(members, list | tuple) and all(map(_holds_optimizers, members)):
        return list(members)
    return []


def _holds_optimizers(value: Any) -> bool:
    return isinstance(value, torch.optim.Optimizer) or bool(_members(value))


def state_dict(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    saved: dict[str, Any] = optimizer.state_dict()
    if not (isinstance(saved, Mapping) and "state" in saved and "param_groups" in saved):
        message = f"the state_dict() of {type(optimizer).__name__} has no `state` and `param_groups`"
        raise Error(message, "unsupported", "pass the optimizers that it holds, or pass it in `state`")
    return saved


def in_model(groups: Sequence[dict[str, Any]], found: Mapping[int, Any]) -> list[list[Any]]:
    """For each parameter of each group, what `found` has for its `id`."""
    named = []
    for index, group in enumerate(groups):
        try:
            named.append(list(map(found.__getitem__, map(id, group["params"]))))
        except KeyError:
            shape = next(tuple(param.shape) for param in group["params"] if id(param) not in found)
            hint = "build the optimizer after the model is sharded, and pass a module that holds every parameter"
            message = f"the model lacks a parameter of the optimizer's group {index}, of shape {shape}"
            raise Error(message, hint=hint) from None
    if len(named) > 1 and sum(len(set(group)) for group in named) != len(set().union(*named)):
        raise Error("a parameter is in two optimizers", "unsupported", "pass the second one in `state`")
    return named
