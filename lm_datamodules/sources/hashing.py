"""A hash of users' code and values that is the same in every process and on every machine.

A function counts with all that it uses: defaults, enclosed variables, constants and the user's other
functions and classes. Installed libraries count by name alone. The hasher of `datasets` won't do: it knows an
importable function by its name, and any other by bytecode that depends on the version of Python.
"""

import copyreg
import inspect
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from lm_datamodules.errors import ConfigError, printable
from lm_datamodules.sources.code import globals_read, names_used, outline

# The standard library's modules whose objects are mere values, and those whose objects decide no text.
_VALUES = frozenset(
    {"argparse", "array", "builtins", "collections", "datetime", "decimal", "fractions", "functools"}
    | {"operator", "random", "re", "string", "textwrap", "types", "uuid"}
)
_INERT = frozenset({"logging", "threading", "_thread", "typing", "tqdm"})
_LARGEST_ARRAY = 2**24  # Items. A larger one is likely to be on disk.
# The other special members are descriptions, or are written by Python in ways that vary with its version.
_SPECIAL = frozenset(
    {"__init__", "__post_init__", "__call__", "__iter__", "__next__", "__getitem__", "__getattr__", "__len__"}
)


class Hasher:
    """Hashes one value, and all that it leads to.

    Args:
        subject: What messages call the value.
        is_keyed: The user has a key for what can't be hashed, such as a connection or a model. Such an object
            then counts by its type. Otherwise it is refused.
        stand_in: Gives a value to hash in place of an object, or None.
    """

    def __init__(
        self, subject: str, is_keyed: bool, stand_in: Callable[[object], object] = lambda value: None
    ) -> None:
        self._subject = subject
        self._is_keyed = is_keyed
        self._stand_in = stand_in
        self._own_packages: set[str] = set()
        self._open: set[int] = set()
        self._functions: dict[FunctionType, bytes] = {}

    def of_code(self, function: object) -> str:
        """A function or a callable object. Its own package is looked into even if that is installed."""
        self._adopt(getattr(function, "func", function))  # A partial has its function there.
        return self.of_value(function)

    def of_instance(self, instance: object, state: object, ignored: Collection[str]) -> str | None:
        """An object's `state` and its class's members, but for those `ignored`. None if both are empty."""
        self._adopt(type(instance))
        self._open |= {id(instance), id(type(instance))}
        members = self._members(type(instance), ignored)
        return self.of_value([members, state]) if members or state else None

    def of_value(self, value: object) -> str:
        try:
            return self._hash(value).hex()
        except RecursionError:
            raise ConfigError(f"{self._subject} holds a value that is nested too deeply to hash.") from None

    def _adopt(self, value: object) -> None:
        package = _package(value)
        if package not in sys.stdlib_module_names and package != "lm_datamodules":
            self._own_packages.add(package)

    def _hash(self, value: Any) -> bytes:
        if isinstance(value, str):
            return xxhash.xxh3_128_digest(value.encode(errors="surrogatepass"))
        if isinstance(value, bytes | bytearray):
            return xxhash.xxh3_128_digest(value, seed=1)
        if value is None or type(value) in (bool, int, float, complex):
            return xxhash.xxh3_128_digest(repr(value).encode(), seed=2)
        if id(value) in self._open:
            return bytes(16)  # It leads back to itself.
        self._open.add(id(value))
        try:
            return self._hash_container(value)
        finally:
            self._open.remove(id(value))

    def _hash_container(self, value: Any) -> bytes:
        if type(value) in (list, tuple):
            return _joined(map(self._hash, value), seed=3)
        if type(value) is dict:
            return _joined((self._hash(key) + self._hash(item) for key, item in value.items()), seed=4)
        if isinstance(value, set | frozenset):  # Its order differs between processes.
            return _joined(sorted(map(self._hash, value)), seed=5)
        if not isinstance(value, FunctionType):
            return self._hash(self._parts(value))
        if value not in self._functions:
            self._functions[value] = self._hash(self._parts(value))
        return self._functions[value]

    def _parts(self, value: Any) -> object:
        """Simpler values that say what `value` is."""
        if (stand_in := self._stand_in(value)) is not None:
            return stand_in
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Enum):
            return [value.name, value.value]
        if isinstance(value, ModuleType):
            return value.__name__.partition(".")[0]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, FunctionType) and self._is_own(value.__globals__.get("__name__")):
            return self._function_parts(value)
        if isinstance(value, type):
            return [value.__name__, self._members(value)]
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return wrapped  # As under `lru_cache`.
        if isinstance(value, BuiltinFunctionType):
            return [value.__name__, None if inspect.ismodule(value.__self__) else value.__self__]
        if inspect.isroutine(value) and hasattr(value, "__qualname__"):
            return [_package(value), value.__qualname__]
        return self._object_parts(value)

    def _function_parts(self, function: FunctionType) -> object:
        code = function.__code__
        variables = {name: function.__globals__.get(name) for name in sorted(globals_read(code))}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":  # What `super()` uses.
                with suppress(ValueError):  # It isn't assigned yet.
                    variables[name] = cell.cell_contents
        names = names_used(code)
        used = {name: self._used_of(value, names) for name, value in variables.items() if value is not None}
        return [outline(code), function.__defaults__, function.__kwdefaults__, used]

    def _used_of(self, value: object, names: set[str]) -> object:
        """Of a module or a script's arguments, only those named: the rest may hold a rank or a folder."""
        is_module = isinstance(value, ModuleType) and self._is_own(value.__name__)
        if is_module or (isinstance(value, Namespace) and names & vars(value).keys()):
            members = vars(value)
            return {
                name: self._used_of(members[name], names - {name})
                for name in sorted(names & members.keys())
                if not name.startswith("__")
            }
        return value

    def _members(self, kind: type, ignored: Collection[str] = ()) -> dict[str, list[object]]:
        """The methods and constants of the user's classes among `kind` and its bases."""
        members: dict[str, list[object]] = {}
        for base in kind.__mro__:
            if not self._is_own(base.__module__):
                continue
            for name, member in sorted(vars(base).items()):
                is_special = name.endswith("_") and name.startswith("_") and name not in _SPECIAL
                is_generated = name == "_abc_impl" or (name == "__init__" and is_dataclass(base))
                if not (is_special or is_generated or name in ignored):
                    members.setdefault(name, []).append(_unwrapped(member))
        return members

    def _object_parts(self, value: Any) -> object:
        kind = type(value)
        package = _package(kind)
        if package in _INERT:
            return package
        if isinstance(value, dict) and not self._is_own(kind.__module__):
            return [kind, dict(value)]
        with suppress(Exception):  # An object that can't be pickled may raise anything.
            if hasattr(kind, "__array__") and math.prod(value.shape) <= _LARGEST_ARRAY:
                array = np.asarray(value)
                items = array.tolist() if array.dtype.hasobject else array.tobytes()
                return [array.shape, array.dtype.str, items]
            if package in _VALUES or self._is_own(kind.__module__):
                reduce = copyreg.dispatch_table.get(kind)
                pickled = reduce(value) if reduce else value.__reduce_ex__(4)
                # Its first part only rebuilds it, and its last parts iterate over its items.
                return [kind, pickled[1:3], [list(items or ()) for items in pickled[3:5]]]
        if self._is_keyed:
            return kind.__name__
        raise ConfigError(
            printable(
                f"{self._subject} uses a {package}.{kind.__name__}, which can't be hashed, so the cache "
            )
            + 'would miss a change in it. Give the source a `cache_key`, such as "v1", and change that '
            "whenever this object changes."
        )

    def _is_own(self, module: str | None) -> bool:
        """Whether a module is the user's, and not Python's, ours or an installed library's."""
        package = (module or "").partition(".")[0]
        if package in self._own_packages:
            return True
        if package in sys.stdlib_module_names or package == "lm_datamodules":
            return False
        path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
        return not {"site-packages", "dist-packages"} & set(path.split(os.sep))


def _package(value: object) -> str:
    return (getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]


def _joined(hashes: Iterable[bytes], seed: int) -> bytes:
    hasher = xxhash.xxh3_128(seed=seed)
    for part in hashes:
        hasher.update(part)
    return hasher.digest()


def _unwrapped(member: object) -> object:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return None if inspect.isdatadescriptor(member) else member  # A slot, or a named tuple's field.
