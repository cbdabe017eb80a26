"""Settings are read when an object is built. Assigning one later would change no batch, and is refused."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

from lm_datamodules.errors import ConfigError
from lm_datamodules.values import plain

_SHARES = ("mix", "replay_from", "replay_ratio")


class FrozenSettings:
    """A subclass may still keep an argument that it has passed on, under the same name."""

    def _freeze(self, arguments: Mapping[str, Any], parts: tuple[type, ...] = ()) -> None:
        """The settings of `parts`, the classes that it holds, are refused too."""
        self._setting_names = _settings_of(type(self).__mro__ + parts)
        self._arguments = {name: plain(arguments[name]) for name in self._setting_names & set(arguments)}

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_setting_names", ()):
            super().__setattr__(name, value)
        elif name not in self._arguments or not _is_same(plain(value), self._arguments[name]):
            raise self._refusal(name)
        elif not hasattr(type(self), name):  # Or a property already gives it.
            super().__setattr__(name, value)

    def _refusal(self, setting: str) -> ConfigError:
        remedy = f"Build the {type(self).__name__} anew, with the new value."
        if setting in _SHARES:
            remedy += " During training, call `set_mix` on the Trainer's DataModule."
        error = ConfigError(f"Setting `{setting}` would change no batch. {remedy}")
        return error.about(vars(self)["_settings"]) if "_settings" in vars(self) else error


def _is_same(value: Any, given: Any) -> bool:
    """Without comparing arrays or data sets element by element."""
    is_plain = isinstance(given, str | int | float | list | dict)
    return value is given or (
        is_plain and isinstance(value, str | int | float | list | dict) and value == given
    )


@cache
def _settings_of(classes: tuple[type, ...]) -> frozenset[str]:
    """The keyword arguments of our own classes. A subclass's others are its own business."""
    names = set()
    for cls in classes:
        if cls.__module__.startswith("lm_datamodules.") and "__init__" in vars(cls):
            parameters = inspect.signature(vars(cls)["__init__"]).parameters.values()
            names |= {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    return frozenset(names)
