"""Keep the credentials in URLs out of the configs that we write.

A login or a query string is written as `${LM_SECRET_1}`. Any `${NAME}` in those two parts of a URL is read
from the environment, so a saved config runs again once its variables are set.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from jsonargparse import Namespace

from lm_datamodules.errors import ConfigError
from lm_datamodules.files.names import is_url, shown

_VARIABLE = re.compile(r"\$\{(\w+)\}")
# A password may hold a / or an @, but a path's own @, as in name@revision, follows no `user:`.
_LOGIN = re.compile(r"(?<=://)(?:[^/:@]*:(?!\d+/)[^?]*|[^/?]*)(?=@)")
# In any other URL, a ? is a wildcard.
_QUERY = re.compile(r"(?<=\?).*=.*")
_WEB_QUERY = re.compile(r"(?<=\?).+")
_MERE_FLAGS = re.compile(r"(?:\w+=(?:true|false|0|1)(?:&|$))+")
_ONLY_VARIABLES = re.compile(r"(?:\w+[=:])?\$\{\w+\}(?:[&:](?:\w+=)?\$\{\w+\})*")

# How the user wrote each part that came from the environment, so that a saved config has the same names.
_as_written: dict[str, str] = {}


def without_secrets(config: Any) -> tuple[Any, dict[str, str]]:
    """A copy of a config in plain values, and the variables that it needs besides the user's own."""
    names: dict[str, str] = {}

    def hide(part: str) -> str:
        part = _as_written.get(part, part)
        if _MERE_FLAGS.fullmatch(part) or _ONLY_VARIABLES.fullmatch(part):
            return part
        return "${" + names.setdefault(part, f"LM_SECRET_{len(names) + 1}") + "}"

    hidden = _map_urls(config, lambda url: _map_secret_parts(url, hide))
    return hidden, {name: secret for secret, name in names.items()}


def with_secrets(config: Namespace) -> Namespace:
    revealed: Namespace = _map_urls(config, _reveal)
    return revealed


def _reveal(url: str) -> str:
    if _VARIABLE.search(_map_secret_parts(url, lambda part: "")):
        raise ConfigError(
            f"The URL {shown(url)} has a variable outside its login and its query string. The rest of a URL "
            "is written into the cache and into checkpoints, so write it out."
        )
    for name in _VARIABLE.findall(url):
        if name not in os.environ:
            raise ConfigError(
                f"The URL {shown(url)} takes ${{{name}}} from the environment, where it isn't set. A saved "
                "config holds no login or query string: set the variable to that, or give the URL again as "
                "an option."
            )

    def fill_in(part: str) -> str:
        filled = _VARIABLE.sub(lambda found: os.environ[found[1]], part)
        if _ONLY_VARIABLES.fullmatch(part) and "${LM_SECRET_" not in part:  # Those are numbered anew.
            _as_written[filled] = part
        return filled

    return _map_secret_parts(url, fill_in)


def _map_secret_parts(url: str, change: Callable[[str], str]) -> str:
    query = _WEB_QUERY if url.lower().startswith("http") else _QUERY
    for part in (_LOGIN, query):
        url = part.sub(lambda found: change(found[0]), url, count=1)
    return url


def _map_urls(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Namespace):
        return Namespace(**_map_urls(vars(value), change))
    if isinstance(value, dict):
        return {key: _map_urls(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_urls(item, change) for item in value]
    return change(value) if isinstance(value, str) and is_url(value) else value
