"""Where transformers and PEFT publish a weight under another name, or in other pieces, than the live model's."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from .. import _native
from .._checkpoint import Checkpoint
from .._errors import Error, MismatchError
from . import _names
from ._model import entries, is_from_transformers, own_class
from ._shards import whole_shape

ADAPTER_PREFIX = "base_model.model."


def without_adapters(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Each of the model's names, by the one that it has in an adapter's or the base model's files."""
    adapters = {name for module in model.modules() for name in getattr(module, "peft_config", None) or ()}
    dropped = {"base_layer", "modules_to_save", *adapters} if len(adapters) == 1 else set()
    return {".".join(part for part in name.split(".") if part not in dropped): name for name in names}


def as_live(model: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint as the architecture tables make it for this model, if more of its tensors fit then."""
    root = _root(model)
    if root is None or not isinstance(checkpoint._opened, _native.Opened):
        return checkpoint
    state = {name: entry.value for name, entry in entries(model).items() if entry.is_weight}
    shapes = {bare: whole_shape(state[name]) for bare, name in without_adapters(model, state).items()}
    before = _count_fitting(shapes, checkpoint, root)
    if before in (len(shapes), len(checkpoint.weights)):
        return checkpoint
    try:
        opened = checkpoint._opened.with_live_names(_config_of(root))
    except Error as error:
        # Any other failure shows that it is another model's, and the list of mismatches says more of that.
        if error.kind == "unsupported":
            raise
        return checkpoint
    live = checkpoint if opened is None else Checkpoint(opened, checkpoint._prefers_stored)
    return live if _count_fitting(shapes, live, root) > before else checkpoint


def _root(model: nn.Module) -> Any:
    return next(filter(is_from_transformers, model.modules()), None)


def live_spellings(model: nn.Module, ours: Collection[str], stored: Collection[str]) -> dict[str, str]:
    """Each stored name by the one that transformers 4 loads it under, or by itself if as many pair up that way.

    The tables have the live names of transformers 5, which differ, so the model is asked for its own rules.
    """
    same, root = {name: name for name in stored}, _root(model)
    if not hasattr(root, "_fix_state_dict_key_on_load"):
        return same
    renamed = {_renamed_by(root, name): name for name in stored}
    if renamed == same or len(renamed) < len(same):
        return same
    bare = without_adapters(model, ours)
    return max(same, renamed, key=lambda names: len(_pairs(bare, names, root)))


def _renamed_by(root: Any, name: str) -> str:
    prefix = ADAPTER_PREFIX if name.startswith(ADAPTER_PREFIX) else ""
    name = str(root._fix_state_dict_key_on_load(name.removeprefix(prefix))[0])
    for pattern, replacement in getattr(root, "_checkpoint_conversion_mapping", {}).items():
        if re.search(pattern, name):
            return prefix + re.sub(pattern, replacement, name)
    return prefix + name


def _pairs(ours: Collection[str], theirs: Collection[str], root: Any) -> dict[str, str]:
    try:
        return _names.match(ours, theirs, root.base_model_prefix)
    except MismatchError:
        return {}


def _config_of(root: Any) -> str:
    """With the model's own class as the architecture."""
    config = json.loads(root.config.to_json_string(use_diff=False))
    return json.dumps(config | {"architectures": [own_class(root).__name__]})


def _count_fitting(shapes: dict[str, tuple[int, ...]], checkpoint: Checkpoint, root: Any) -> int:
    stored = live_spellings(root, shapes, checkpoint.weights)
    matched = _pairs(shapes, stored, root)
    return sum(shapes[name] == checkpoint.weights[stored[other]].shape for name, other in matched.items())


def obsolete(model: nn.Module) -> list[str]:
    """Patterns of the stored names that transformers passes over, such as those that older versions had."""
    owners = [module for module in model.modules() if hasattr(type(module), "_keys_to_ignore_on_load_unexpected")]
    patterns = [pattern for owner in owners for pattern in owner._keys_to_ignore_on_load_unexpected or ()]
    return [*patterns, r"rotary_emb\.inv_freq$"] if owners else []
