"""Saving and loading in a PyTorch training loop."""

from .._frameworks import torch as _checked  # noqa: F401 (first, so that an old torch fails with a clear error)
from ._checkpointer import Checkpointer, Resumed
from ._delta import apply_delta
from ._load import Loaded, load_into
from ._pending import PendingSave

__all__ = ["Checkpointer", "Loaded", "PendingSave", "Resumed", "apply_delta", "load_into"]
