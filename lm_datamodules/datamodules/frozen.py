"""Settings are read once, when an object is built. Assigning one later would change no batch, so it is refused."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

from lm_datamodules.errors import ConfigError
from lm_datamodules.values import plain

_SHARES = ("mix", "replay_from", "replay_ratio")


class FrozenSettings:
    """A subclass may still keep an argument that it has passed on, under the same name."""

    def _freeze(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = {name: plain(arguments[name]) for name in _settings_of(type(self)) & set(arguments)}

    def __setattr__(self, name: str, value: Any) -> None:
        arguments = vars(self).get("_arguments")
        if arguments is None or name not in _settings_of(type(self)):
            super().__setattr__(name, value)
        elif name not in arguments or not _is_same(plain(value), arguments[name]):
            raise self._refusal(name, arguments.get("name"))
        elif not hasattr(type(self), name):  # A property already gives it.
            super().__setattr__(name, value)

    def _refusal(self, setting: str, name: str | None) -> ConfigError:
        remedy = f"Build the {type(self).__name__} with the new value."
        if setting in _SHARES:
            remedy += " During training, call `set_mix` on the Trainer's DataModule."
        error = ConfigError(f"Setting `{setting}` would change no batch. {remedy}")
        return error if name is None else error.about(vars(self)["_settings"])


def _is_same(value: Any, given: Any) -> bool:
    """Without comparing arrays or data sets element by element."""
    is_plain = isinstance(given, str | int | float | list | dict)
    return value is given or (
        is_plain and isinstance(value, str | int | float | list | dict) and value == given
    )


@cache
def _settings_of(cls: type) -> frozenset[str]:
    """The keyword arguments of our own classes. A subclass's others are its own business."""
    ours = [
        each
        for each in cls.__mro__
        if each.__module__.startswith("lm_datamodules.") and "__init__" in vars(each)
    ]
    parameters = (
        each for base in ours for each in inspect.signature(vars(base)["__init__"]).parameters.values()
    )
    return frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
