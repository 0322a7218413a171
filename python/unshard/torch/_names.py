"""Matches a model's names to a checkpoint's."""

import collections
import difflib
from collections.abc import Collection, Iterator

from .._errors import MismatchError


def match(ours: Collection[str], theirs: Collection[str], base_prefix: str | None) -> dict[str, str]:
    """The checkpoint's name for each of the model's that has one.

    One side can have a prefix that the other lacks, as a model with a head has before its base model's names. The
    prefix that pairs the most names is used.
    """
    same = {name: name for name in ours if name in theirs}
    if len(same) in (len(ours), len(theirs)):
        return same
    votes = collections.Counter((prefix, "") for prefix in _prefixes(ours, theirs))
    votes.update(("", prefix) for prefix in _prefixes(theirs, ours))
    most = max(votes.values(), default=0)
    if most <= len(same):
        return same
    best = [pair for pair, count in votes.items() if count == most]
    best = [pair for pair in best if f"{base_prefix}." in pair] or best
    if len(best) > 1:
        choices = ", ".join(f"`{''.join(pair)}`" for pair in best[:8])
        hint = "pass the submodule that it is for, or pick the model with unshard.open(src, key=...)"
        raise MismatchError(f"the names fit equally well under the prefixes {choices}", "ambiguous", hint)
    our_prefix, their_prefix = best[0]
    moved = {name: their_prefix + name.removeprefix(our_prefix) for name in ours if name.startswith(our_prefix)}
    moved = {name: other for name, other in moved.items() if other in theirs}
    taken = set(moved.values())
    return {name: name for name in same if name not in taken} | moved


def _prefixes(longer: Collection[str], shorter: Collection[str]) -> Iterator[str]:
    for name in longer:
        yield from (name[: at + 1] for at, c in enumerate(name) if c == "." and name[at + 1 :] in shorter)


def with_nearest(names: list[str], candidates: Collection[str], shown: int = 8) -> list[str]:
    def describe(name: str) -> str:
        nearest = difflib.get_close_matches(name, candidates, n=1, cutoff=0.5)
        return f"`{name}`" + (f" (nearest: `{nearest[0]}`)" if nearest else "")

    return [describe(name) for name in names[:shown]] + [f"and {len(names) - shown} more"] * (len(names) > shown)
