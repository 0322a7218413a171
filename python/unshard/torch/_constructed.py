"""The buffers that only a model's constructor computes, as most of those in transformers 4 are."""

import copy
import threading
from typing import Any

import torch
from torch import nn

from ._model import own_class


def construct_again(model: Any) -> nn.Module | None:
    """A transformers model made anew from its config, with its buffers on the CPU and no memory for its parameters."""
    thread = threading.get_ident()

    def without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        # torch calls the hook for every module of the process.
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(without_memory)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            return own_class(model)(copy.deepcopy(model.config))
    except Exception:
        # It was only a guess that the config is all that the constructor takes.
        return None
    finally:
        hook.remove()


def counterpart(twin: nn.Module, path: str, module: nn.Module, name: str) -> torch.Tensor | None:
    """The twin's value for a meta tensor of `module`, unless the model has been changed there since it was built."""
    for child in path.split("."):
        # The twin lacks the levels that wrappers such as PEFT's have added.
        twin = dict(twin.named_children()).get(child, twin)
    hollow, value = getattr(module, name), getattr(twin, name, None)
    if not isinstance(module, type(twin)) or not isinstance(value, torch.Tensor):
        return None
    # Detached, as a buffer can be a `Parameter`, and setting that would make it a weight.
    return value.detach().to(hollow.dtype) if value.shape == hollow.shape and not value.is_meta else None
