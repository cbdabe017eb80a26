"""Keep the credentials in URLs out of the configs that we write.

A login or a query string is written as `${LM_SECRET_1}`. Any `${NAME}` in a config's URLs is read from the
environment, so a saved config runs again once its variables are set.
"""

import os
import re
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


def without_secrets(config: Any) -> tuple[Any, dict[str, str]]:
    """A copy of a config in plain values, and the variables that it then needs."""
    names: dict[str, str] = {}

    def variable(found: re.Match[str]) -> str:
        if _MERE_FLAGS.fullmatch(found[0]) or _VARIABLE.fullmatch(found[0]):
            return found[0]
        return "${" + names.setdefault(found[0], f"LM_SECRET_{len(names) + 1}") + "}"

    def hide(url: str) -> str:
        query = _WEB_QUERY if url.lower().startswith("http") else _QUERY
        return query.sub(variable, _LOGIN.sub(variable, url, count=1), count=1)

    return _map_urls(config, hide), {name: secret for secret, name in names.items()}


def with_secrets(config: Namespace) -> Namespace:
    def reveal(url: str) -> str:
        for name in _VARIABLE.findall(url):
            if name not in os.environ:
                raise ConfigError(
                    f"The URL {shown(url)} takes ${{{name}}} from the environment, where it isn't set. A "
                    "saved config holds no login or query string: set the variable to that, or give the "
                    "URL again as an option."
                )
        return _VARIABLE.sub(lambda found: os.environ[found[1]], url)

    revealed: Namespace = _map_urls(config, reveal)
    return revealed


def _map_urls(value: Any, change: Any) -> Any:
    if isinstance(value, Namespace):
        return Namespace(**_map_urls(vars(value), change))
    if isinstance(value, dict):
        return {key: _map_urls(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_urls(item, change) for item in value]
    return change(value) if isinstance(value, str) and is_url(value) else value
