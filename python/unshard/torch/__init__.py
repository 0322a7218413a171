"""Saving and loading in a PyTorch training loop."""

from ._checkpointer import Checkpointer, Resumed
from ._load import Loaded, load_into
from ._pending import PendingSave

__all__ = ["Checkpointer", "Loaded", "PendingSave", "Resumed", "load_into"]
