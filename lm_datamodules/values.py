"""Checks of single settings. Each error names the setting and says what it takes."""

import math
import os
import re
from fractions import Fraction
from numbers import Integral, Real

from lm_datamodules.errors import ConfigError

# 2000000, 2e6, "2e6", "2M" and "1.5B" are all counts.
TokenCount = int | float | str
# A list is a ramp: its values stand evenly spaced over the stage, joined by lines.
Share = float | list[float]

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_COUNT = re.compile(r"(\d+(?:_\d+)*(?:\.\d*)?(?:e\+?\d\d?)?) ?([kmbt]?)")
_MOST_TOKENS = 2**62  # Positions are int64.


def token_count(setting: str, value: object) -> int:
    if found := _COUNT.fullmatch(str(value).strip().lower()):
        count = Fraction(found[1]) * _UNITS[found[2]]
        if count.denominator == 1 and count >= 1 and (count <= _MOST_TOKENS or isinstance(value, int)):
            return int(count)
    raise ConfigError(
        f"`{setting}` must be a whole number of at least 1, such as 2000000, 2e6, 2M or 1.5B; got {value!r}."
    )


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def exact(value: float) -> Fraction:
    """The decimal that was written, not its nearest binary float."""
    return Fraction(str(value))


def check_count(setting: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"`{setting}` must be a whole number of at least {least}; got {value!r}.")


def plain(value: object) -> object:
    """A copy in built-in types, which the caller can't change later and a checkpoint can hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def check_fraction(setting: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ConfigError(
            f"`{setting}` must be a fraction from 0 up to, but not including, 1; got {value!r}."
        )


def check_choice(setting: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"`{setting}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")
