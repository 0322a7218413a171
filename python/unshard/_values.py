"""Python values to and from the JSON of docs/format.md. No class that a checkpoint names is ever imported."""

import collections
import copyreg
import dataclasses
import math
import pathlib
import struct
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ._errors import Error

Json = Any
DEEPEST = 200


@dataclasses.dataclass(eq=False)
class Foreign:
    """An inert description of an object: the call that would have made it, and what would then have been set.

    `args` is None for a class or a function itself.
    """

    module: str
    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    items: list[Any] = dataclasses.field(default_factory=list)
    entries: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    new: bool = False


class Encoder:
    """`add_tensor` gets each dense torch tensor and returns its key."""

    def __init__(self, add_tensor: Callable[[Any], str]) -> None:
        self._add_tensor = add_tensor
        self._open: set[int] = set()

    def encode(self, value: Any) -> Json:
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            if -(2**63) <= value < 2**63:
                return value
            return {"int": value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True).hex()}
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack("<d", value).hex()}
        if kind is bytes:
            return {"bytes": value.hex()}
        if id(value) in self._open:
            return {"cycle": None}
        if len(self._open) > DEEPEST:
            raise Error(f"a value is nested more than {DEEPEST} deep", "limit", "save plain values and tensors")
        self._open.add(id(value))
        try:
            return self._container(value)
        finally:
            self._open.remove(id(value))

    def _container(self, value: Any) -> Json:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return {"tensor": self._add_tensor(value)}
        if isinstance(value, list):
            return self._items(value)
        if isinstance(value, tuple) and not (torch and isinstance(value, torch.Size)):
            return {"tuple": self._items(value)}
        if isinstance(value, dict) and not isinstance(value, collections.Counter):
            return {"dict": self._entries(value.items())}
        described = value if isinstance(value, Foreign) else _describe(value, torch)
        name = {"global": [described.module, described.name]}
        if described.args is None:
            return name
        fields = {"class": name, "new": described.new, "args": self._items(described.args)}
        fields |= {"state": self.encode(described.state), "items": self._items(described.items)}
        return {"object": fields | {"entries": self._entries(described.entries)}}

    def _items(self, items: Iterable[Any]) -> Json:
        return list(map(self.encode, items))

    def _entries(self, entries: Iterable[tuple[Any, Any]]) -> Json:
        return list(map(self._items, entries))


def _name_of(thing: Any) -> tuple[str, str]:
    return str(getattr(thing, "__module__", "")), getattr(thing, "__qualname__", type(thing).__qualname__)


def _describe(value: Any, torch: Any) -> Foreign:
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return Foreign(*_name_of(value))
    if torch and isinstance(value, torch.dtype):
        return Foreign("torch", str(value).removeprefix("torch."))
    if torch and isinstance(value, torch.Tensor):
        coo = value.detach().to_sparse().coalesce()
        layout = str(value.layout).removeprefix("torch.")
        return Foreign("torch", "sparse_coo_tensor", (coo.indices(), coo.values(), tuple(coo.shape)), layout)
    try:
        reduced: list[Any] = [*value.__reduce_ex__(4), None, None, None]
        maker, args, state, items, entries = reduced[:5]
        is_new = maker is getattr(copyreg, "__newobj__")  # noqa: B009 (it is not in the stubs)
        maker, args = (args[0], args[1:]) if is_new else (maker, args)
        return Foreign(*_name_of(maker), tuple(args), state, list(items or ()), list(entries or ()), is_new)
    except Exception:
        # A lock or an open file has no description but its class.
        return Foreign(*_name_of(type(value)), (), new=True)


def decode(json: Json, tensor: Callable[[str], Any]) -> Any:
    """`tensor` gives the value for a tensor's key."""
    try:
        return _Decoder(tensor).value(json)
    except (RecursionError, TypeError) as cause:
        raise Error(f"a saved value cannot be built: {cause}", "unsupported") from None


class _Decoder:
    """Closures that call each other would be a cycle, and keep the checkpoint open until the next collection."""

    def __init__(self, tensor: Callable[[str], Any]) -> None:
        self._tensor = tensor

    def _items(self, members: Json) -> list[Any]:
        return [self.value(member) for member in members]

    def _pairs(self, entries: Json) -> list[tuple[Any, Any]]:
        return [(self.value(key), self.value(member)) for key, member in entries]

    def value(self, json: Json) -> Any:
        if isinstance(json, list):
            return self._items(json)
        if not isinstance(json, dict):
            return json
        ((kind, content),) = json.items()
        match kind:
            case "int":
                return int.from_bytes(bytes.fromhex(content), "little", signed=True)
            case "float":
                return struct.unpack("<d", bytes.fromhex(content))[0]
            case "bytes":
                return bytes.fromhex(content)
            case "tuple":
                return tuple(self._items(content))
            case "dict":
                return dict(self._pairs(content))
            case "tensor":
                return self._tensor(content)
            case "global":
                return _constant(*content)
            case "object":
                module, name = content["class"].get("global", ("", "")) if type(content["class"]) is dict else ("", "")
                args, state = tuple(self._items(content["args"])), self.value(content["state"])
                rest = self._items(content["items"]), self._pairs(content["entries"])
                return _rebuild(Foreign(module, name, args, state, *rest, content["new"]))
        return Foreign("", "a reference to itself")


def _constant(module: str, name: str) -> Any:
    torch = sys.modules.get("torch")
    # Through `vars`, as torch imports some of its submodules when they are first asked for.
    if module == "torch" and torch and isinstance(vars(torch).get(name), torch.dtype):
        return vars(torch)[name]
    return Foreign(module, name)


def _rebuild(found: Foreign) -> Any:
    """Makes the standard value types that a description can stand for. Anything else stays a description."""
    family = {"__builtin__": "builtins"}.get(found.module, found.module.partition(".")[0])
    try:
        made = _MAKERS[family](found) if family in _MAKERS else None
    except (TypeError, ValueError, RuntimeError, IndexError, AttributeError, ImportError, OverflowError):
        made = None
    return found if made is None else made


def _standard(found: Foreign) -> Any:
    match found.name, found.args:
        case "set", (list() as members,):
            return set(members)
        case "frozenset", (list() as members,):
            return frozenset(members)
        case "bytes", ():
            return b""
        case "bytearray", (() | (bytes(),)) as args:
            return bytearray(*args)
        case "complex", (float() as real, float() as imaginary):
            return complex(real, imaginary)
        case "range", (int() as start, int() as stop, int() as step):
            return range(start, stop, step)
        case "Counter", (dict() as counts,):
            return collections.Counter(counts)
        case "defaultdict", _:
            return dict(found.entries)
        case "deque", (() | ((), int())) as args:
            return collections.deque(found.items, *args[1:])
        case "PosixPath", tuple() as parts:
            return pathlib.Path(*parts)
    return None


def _numpy(found: Foreign) -> Any:
    import numpy

    match found.name, found.args, found.state:
        # Never "O": an array of objects made from bytes would be an array of pointers.
        case "dtype", (str() as code, *_), (_, "<" | ">" | "|" | "=" as order, *_) if code[0] in "biufcSU":
            return numpy.dtype(order + code) if code[1:].isdecimal() else None
        case "scalar", (numpy.dtype() as dtype, bytes() as data), _:
            return numpy.frombuffer(data, dtype)[0]
        case "_reconstruct", _, (_, shape, numpy.dtype() as dtype, is_fortran, bytes() as data):
            return numpy.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy()
    return None


def _torch(found: Foreign) -> Any:
    torch = sys.modules.get("torch")
    match found.name, found.args, found.state:
        case "Size", (sizes,), _ if torch:
            return torch.Size(sizes)
        case "device", ((str(),) | (str(), int())) as args, _ if torch:
            return torch.device(*args)
        case "sparse_coo_tensor", (indices, values, shape), str() as layout if torch and torch.is_tensor(values):
            coo = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
            return coo.to_sparse(layout=getattr(torch, layout)) if layout in ("sparse_csr", "sparse_csc") else coo
    return None


_MAKERS: Mapping[str, Callable[[Foreign], Any]] = {
    "builtins": _standard,
    "collections": _standard,
    "pathlib": _standard,
    "numpy": _numpy,
    "torch": _torch,
}
