"""What a config may hold, as the parser sees it: each class's settings, their types, and classes by name."""

import argparse
import inspect
import os
from collections import abc
from enum import Enum
from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from jsonargparse import ArgumentParser


class Section(NamedTuple):
    """A part of a config, with the class whose settings it usually holds."""

    class_path: str
    place: str


SECTIONS = {
    "stage": Section("lm_datamodules.StageDataModule", "each of `data.stages`"),
    "corpus": Section("lm_datamodules.Corpus", "each of `data.corpora`"),
    "source": Section("lm_datamodules.FileSource", "the `init_args` of a source object"),
    "data": Section("lm_datamodules.CurriculumDataModule", "`data`"),
    "model": Section("lm_models.GPTModule", "`model`"),
    "trainer": Section("lightning.pytorch.Trainer", "`trainer`"),
}
_WORDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}
_LISTS = (list, set, abc.Sequence, abc.Iterable)


class Setting(NamedTuple):
    hint: Any
    required: bool
    default: Any
    help: str


def parser_settings(parser: ArgumentParser) -> dict[str, Setting]:
    """The parser's top-level keys. A group of options, such as the Trainer's, has its class for a type."""
    return {
        action.dest: Setting(_hint_of(action), action.required, action.default, action.help or "")
        for action in parser._actions
        if "." not in action.dest and action.dest not in ("help", argparse.SUPPRESS)
    }


def _hint_of(action: argparse.Action) -> Any:
    if action.choices:
        return Literal[tuple(action.choices)]
    # jsonargparse has no public way to ask. Should these move, its own messages are shown instead.
    return getattr(action, "_typehint", None) or getattr(action, "basetype", None) or Any


@cache
def class_settings(cls: type) -> dict[str, Setting]:
    parser = ArgumentParser()
    parser.add_class_arguments(cls, fail_untyped=False)
    return parser_settings(parser)


def section_settings(section: str) -> dict[str, Setting]:
    return class_settings(resolve_name(SECTIONS[section].class_path))


def accepts(hint: Any, value: Any) -> bool:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=hint)
    try:
        parser.parse_object({"value": value})
    except argparse.ArgumentError:
        return False
    return True


def members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def classes_in(hint: Any) -> list[type]:
    """The members that are written as a `class_path` with settings."""
    return [
        member
        for member in members(hint)
        if isinstance(member, type)
        and member.__module__.partition(".")[0] not in ("builtins", "typing", "collections", "datetime")
        and not issubclass(member, os.PathLike | Enum)
    ]


def item_hint(hint: Any) -> Any:
    """The type of the items, if `hint` takes a list."""
    return next((get_args(member)[0] for member in members(hint) if _is(member, _LISTS)), None)


def value_hint(hint: Any) -> Any:
    """The type of the values, if `hint` takes a mapping."""
    return next((get_args(member)[1] for member in members(hint) if _is(member, (dict, abc.Mapping))), None)


def _is(hint: Any, origins: tuple[type, ...]) -> bool:
    return get_origin(hint) in origins and bool(get_args(hint))


def choices_in(hint: Any) -> list[Any]:
    return [
        choice for member in members(hint) if get_origin(member) is Literal for choice in get_args(member)
    ]


def in_words(hint: Any) -> str:
    """Such as "a whole number or a list". Null goes unsaid."""
    plain = (
        member for member in members(hint) if member is not NoneType and get_origin(member) is not Literal
    )
    words = [_member_in_words(member) for member in plain]
    if choices := list(dict.fromkeys(map(str, choices_in(hint)))):
        words.append(f"one of {', '.join(choices)}" if len(choices) > 1 else choices[0])
    return " or ".join(dict.fromkeys(words))


def _member_in_words(hint: Any) -> str:
    origin = get_origin(hint) or hint
    arguments = get_args(hint)
    if origin is tuple and arguments and ... not in arguments:
        return f"a list of {len(arguments)}"
    if origin in (*_LISTS, tuple):
        return "a list"
    if origin in (dict, abc.Mapping):
        return "a mapping"
    if origin is abc.Callable:
        return "the import path of a function or class"
    if isinstance(hint, type) and issubclass(hint, os.PathLike):
        return "a path"
    return _WORDS.get(hint) or f"a {getattr(hint, '__name__', hint)}"


def subclasses(bases: abc.Iterable[type]) -> dict[str, type]:
    """The public classes of these kinds that are imported, by name, as a `class_path` may give them."""
    found: dict[str, type] = {}
    for base in bases:
        if not inspect.isabstract(base) and base.__name__[0] != "_":
            found.setdefault(base.__name__, base)
        for name, cls in subclasses(type.__subclasses__(base)).items():
            found.setdefault(name, cls)
    return found


def known_classes(bases: abc.Iterable[type]) -> dict[str, type]:
    """`subclasses`, with ours among them though they are imported lazily."""
    for package in map(import_module, ("lm_datamodules", "lm_models")):
        for name in package.__all__:
            getattr(package, name)
    return subclasses(bases)


def public_path(cls: type) -> str:
    """The shortest import path of a class."""
    parts = cls.__module__.split(".")
    modules = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    home = next(
        (module for module in modules if getattr(import_module(module), cls.__name__, None) is cls), None
    )
    return f"{home or cls.__module__}.{cls.__qualname__}"
