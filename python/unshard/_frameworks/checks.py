"""The lowest supported versions, and the checks that a framework has what the package needs."""

import inspect
import operator
import re
from collections.abc import Iterable
from typing import Any

from .._errors import Error, listing

LOWEST = {"torch": (2, 6), "transformers": (4, 57), "lightning": (2, 4), "pytorch_lightning": (2, 4), "peft": (0, 17)}


class TooOldError(Error, ImportError):
    """Programs that treat an adapter as optional catch `ImportError`."""


def require_version(package: str, version: str) -> None:
    """A pre-release counts as its release, as NVIDIA's containers call their torch 2.6 `2.6.0a0+...`."""
    found = re.match(r"(\d+)\.(\d+)", version)
    # A build that is numbered in another way is left to the check of its private API.
    if found and (int(found[1]), int(found[2])) < LOWEST[package]:
        lowest = "{}.{}".format(*LOWEST[package])
        message = f"unshard needs {package} {lowest} or later, and found {version}"
        raise TooOldError(message, "unsupported", f"upgrade it with `pip install '{package}>={lowest}'`")


def require_api(package: str, version: str, owner: Any, uses: Iterable[str]) -> None:
    """Each use is a dotted path from `owner`, with the arguments of a call if it is one: `loop.run(fetcher, fast=)`."""
    if lacking := [f"`{use}`" for use in uses if not _is_possible(owner, use)]:
        # A module or a class has a name of its own, and `super()` stands for an object.
        name = getattr(owner, "__name__", type(getattr(owner, "__self__", owner)).__name__)
        message = f"{name} in {package} {version} lacks {listing(lacking)}, which unshard needs to save and load"
        hint = f"upgrade unshard, or install a version of {package} that docs/python.md lists as tested"
        raise Error(message, "unsupported", hint)


def _is_possible(owner: Any, use: str) -> bool:
    path, is_call, rest = use.partition("(")
    arguments = re.findall(r"\w+=?", rest)
    by_position = [name for name in arguments if not name.endswith("=")]
    by_keyword = {name.removesuffix("="): None for name in arguments if name.endswith("=")}
    try:
        found = operator.attrgetter(path)(owner)
        if is_call:
            inspect.signature(found).bind(*by_position, **by_keyword)
    except (AttributeError, TypeError):
        return False
    return True
