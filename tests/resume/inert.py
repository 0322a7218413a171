"""Loads a file with torch, but without the seconds that importing DeepSpeed or transformers takes."""

import functools
import pickle
import types

import torch


class Foreign(dict):
    """An object of a class that was not imported: its name, its arguments and its state."""

    def __init__(self, *args):
        self.update({"class": type(self).__name__, "args": args})

    def __setstate__(self, state):
        self.update({"class": type(self).__name__, "state": state})


@functools.cache
def stand_in(module, name):
    return type(f"{module}.{name}", (Foreign,), {})


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.split(".")[0] in ("torch", "numpy", "collections", "_codecs", "builtins", "__builtin__"):
            return super().find_class(module, name)
        return stand_in(module, name)


def load_inert(path):
    module = types.SimpleNamespace(__name__="inert", Unpickler=Unpickler, load=lambda file, **_: Unpickler(file).load())
    return torch.load(path, pickle_module=module, weights_only=False, map_location="cpu")
