"""Where transformers and PEFT publish a weight under another name, or in other pieces, than the live model's."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from .._tensor import Tensor
from ._shards import shards
from ._transfer import Transfer

Experts = list[list[str]]
"""For each projection of a fused weight, each expert's name. The projections' rows follow one another."""


def without_adapters(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Each of the model's names, by the one that it has in an adapter's or the base model's files."""
    adapters = {name for module in model.modules() for name in getattr(module, "peft_config", None) or ()}
    dropped = {"base_layer", "modules_to_save", *adapters} if len(adapters) == 1 else set()
    return {".".join(part for part in name.split(".") if part not in dropped): name for name in names}


def as_loaded(model: nn.Module, names: Iterable[str]) -> dict[str, str | Experts]:
    """The checkpoint's names, by what `from_pretrained` would make of them. The rules are transformers' own."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    root = next((module for module in model.modules() if isinstance(module, base)), None)
    # Version 4 has neither, and stores what is live.
    mapping: Any = sys.modules.get("transformers.conversion_mapping")
    loading: Any = sys.modules.get("transformers.core_model_loading")
    if root is None or mapping is None or loading is None:
        return {name: name for name in names}
    rules = mapping.get_model_conversion_mapping(root)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    fusions = [rule for rule in rules if _is_fusion(rule)]
    found: dict[str, str | Experts] = {}
    fused: dict[str, dict[str, dict[int, str]]] = {}
    for name in names:
        target, pattern = loading.rename_source_key(name, renamings, fusions)
        if pattern is None:
            found[target] = name
            continue
        patterns = next(rule.source_patterns for rule in fusions if pattern in rule.source_patterns)
        projections = fused.setdefault(target, {each: {} for each in patterns})
        projections[pattern][int(re.findall(r"\.(\d+)(?=\.)", f".0.{name}")[-1])] = name
    for target, projections in fused.items():
        numbers = range(max(map(len, projections.values())))
        if all(experts.keys() == set(numbers) for experts in projections.values()):
            found[target] = [[experts[number] for number in numbers] for experts in projections.values()]
    return found


def _is_fusion(rule: Any) -> bool:
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in getattr(rule, "operations", None) or ()]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def fused_shape(experts: Experts, weights: Mapping[str, Tensor]) -> tuple[int, ...] | None:
    """None if the pieces do not fit together."""
    shape, *others = {weights[name].shape for names in experts for name in names}
    return None if others or not shape else (len(experts[0]), len(experts) * shape[0], *shape[1:])


def add_fused(transfer: Transfer, name: str, pieces: list[list[Tensor]], target: torch.Tensor) -> None:
    rows = len(pieces[0][0])
    for (first, top, *start), values in shards(name, target):
        rest = [slice(at, at + size) for at, size in zip(start, values.shape[2:])]
        for index, experts in enumerate(pieces):
            low, high = max(top, index * rows), min(top + values.shape[1], (index + 1) * rows)
            for stored, into in zip(experts[first:], values) if low < high else ():
                transfer.add(stored[low - index * rows : high - index * rows, *rest], into[low - top : high - top])


def obsolete(model: nn.Module) -> list[str]:
    """Patterns of the stored names that transformers passes over, such as those that older versions had."""
    owners = [module for module in model.modules() if hasattr(type(module), "_keys_to_ignore_on_load_unexpected")]
    patterns = [pattern for owner in owners for pattern in owner._keys_to_ignore_on_load_unexpected or ()]
    return [*patterns, r"rotary_emb\.inv_freq$"] if owners else []
