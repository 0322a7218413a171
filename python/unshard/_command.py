"""Runs a command for its Python function: keywords become flags, and the flags in messages become keywords."""

import contextlib
import difflib
import functools
import inspect
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

from . import _native
from ._errors import Error, inert
from ._paths import Path, spelled

Result = dict[str, Any]
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

# A flag, with clap's placeholder or the word after it. Backquotes hold names and shell commands, which stay.
FLAG_IN_TEXT = re.compile(r"`[^`]*`|(?<![^\s('])--(?P<name>[a-z][a-z_-]*)(?: <[^>]+>| (?P<next>\w+(?:[.-]\w+)*))?")
QUOTED_FLAG = re.compile(r"`--(?P<name>[a-z][a-z-]*) (?P<value>[^`\s]+)`")
OPEN_KEYWORDS = frozenset({"tag", "key", "also", "weights", "keep_prefixes", "tables", "delta_from"})


class Flag(NamedTuple):
    name: str
    takes_value: bool
    choices: list[str]


def with_checked_keywords(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Makes a misspelt keyword an `Error` that suggests the right one."""
    known = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        # The result is always that of `--json`, so the keyword changes nothing.
        keywords.pop("json", None)
        for keyword in keywords.keys() - known:
            nearest = difflib.get_close_matches(keyword, known, n=1)
            hint = f"did you mean `{nearest[0]}`?" if nearest else f"it takes {', '.join(known)}"
            raise Error(f"{function.__name__} has no option `{keyword}`", hint=hint)
        return function(*args, **keywords)

    return checked


def flags_of(command: str) -> dict[str, Flag]:
    """By keyword."""
    return {flag[0].replace("-", "_"): Flag(*flag) for flag in _native.flags(command)}


def call(command: str, paths: list[Path], arguments: Mapping[str, Any]) -> Result:
    """Runs `command` on `paths`. Those of the function's `arguments` that are named as its flags are passed as such."""
    flags = flags_of(command)
    words = [command, *_as_flags(arguments, flags), *(["--"] if paths else []), *map(spelled, paths)]

    def reworded(text: str) -> str:
        # The flags that are left are `convert`'s, which a message may suggest instead.
        return with_reading_keywords(with_keywords(text, flags))

    try:
        result: Result = json.loads(_native.call(["unshard", *words]))
    except Error as error:
        raise type(error)(reworded(error.message), error.kind, error.hint and reworded(error.hint)) from None
    for warning in [] if arguments["quiet"] else result.get("warnings", []):
        warnings.warn(inert(reworded(str(warning))), stacklevel=4)
    return result


def _as_flags(arguments: Mapping[str, Any], flags: Mapping[str, Flag]) -> Iterator[str]:
    for keyword, value in arguments.items():
        if keyword not in flags or value is None:
            continue
        name, takes_value, _ = flags[keyword]
        if takes_value:
            yield from (f"--{name}={text}" for text in _values(value))
        elif not isinstance(value, bool):
            raise Error(f"`{keyword}` must be True or False, not {value!r}")
        elif value:
            yield f"--{name}"
        elif f"no_{keyword}" in flags:
            yield f"--no-{name}"


def _values(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        value = list(value.items())
    items = value if isinstance(value, list | tuple | set) else [value]
    return ["=".join(map(_text, item)) if isinstance(item, list | tuple) else _text(item) for item in items]


def _text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return spelled(value)
    return os.fsdecode(value) if isinstance(value, bytes) else str(value)


def with_keywords(text: str, flags: Mapping[str, Flag]) -> str:
    text = QUOTED_FLAG.sub(lambda found: _as_quoted_keyword(found, flags), text)
    return FLAG_IN_TEXT.sub(lambda found: _as_keyword(found, flags), text)


def with_reading_keywords(text: str) -> str:
    """For a message from reading a checkpoint. It says which function takes each keyword, as the caller may not."""
    flags = flags_of("convert")
    named = {(found["name"] or "").replace("-", "_") for found in FLAG_IN_TEXT.finditer(text)} & flags.keys()
    takers = {"unshard.open": named & OPEN_KEYWORDS, "unshard.convert": named - OPEN_KEYWORDS}
    notes = [f"{taker} takes {', '.join(f'{k}=' for k in sorted(taken))}" for taker, taken in takers.items() if taken]
    return with_keywords(text, flags) + (f" ({'; '.join(notes)})" if notes else "")


@contextlib.contextmanager
def naming_keywords() -> Iterator[None]:
    """Rewords the errors of reading a checkpoint, which the library words for the command."""
    try:
        yield
    except Error as error:
        error.message = with_reading_keywords(error.message)
        error.hint = error.hint and with_reading_keywords(error.hint)
        error.args = error.message, error.kind, error.hint
        raise


def _as_quoted_keyword(found: re.Match[str], flags: Mapping[str, Flag]) -> str:
    keyword = found["name"].replace("-", "_")
    return f'{keyword}="{found["value"]}"' if keyword in flags else found[0]


def _as_keyword(found: re.Match[str], flags: Mapping[str, Flag]) -> str:
    keyword, word = (found["name"] or "").replace("-", "_"), found["next"]
    if keyword not in flags:
        return found[0]
    rest = f" {word}" if word else ""
    if not flags[keyword].takes_value:
        return f"{keyword}=True{rest}"
    if word in flags[keyword].choices:
        return f'{keyword}="{word}"'
    return f"{keyword}={word}" if word and word.isdigit() else f"{keyword}={rest}"
