"""An Arrow table's rows as the values that were written, without what Arrow and `datasets` make of them."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from lm_datamodules.sources.messages import is_part
from lm_datamodules.sources.tools import TOOL_KEYS

Restorer = Callable[[Any], Any]
# `datasets` stores a string that is valid JSON as it is, so here the JSON `12` was most likely the text "12".
_TEXT_KEYS = ("content", "value", "text")


def as_written(table: Any) -> list[Any]:
    rows = table.to_pylist()
    restore = _row_restorer(tuple(table.schema))
    return list(rows if restore is None else map(restore, rows))


@lru_cache(maxsize=16)
def _row_restorer(fields: tuple[Any, ...]) -> Restorer | None:
    return _struct_restorer(fields, is_tool=False)


def _restorer(kind: Any, name: str, is_tool: bool) -> Restorer | None:
    """None where values of this type need nothing done. It may be given no null."""
    import pyarrow

    if getattr(kind, "extension_name", None) == "arrow.json":
        return _text_or_parts if name in _TEXT_KEYS and not is_tool else _parsed
    if pyarrow.types.is_struct(kind):
        return _struct_restorer(tuple(kind), is_tool)
    is_list = pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind)
    if (is_list or pyarrow.types.is_fixed_size_list(kind)) and (
        each := _restorer(kind.value_type, "", is_tool)
    ):
        return lambda items: [None if item is None else each(item) for item in items]
    return None


def _struct_restorer(fields: tuple[Any, ...], is_tool: bool) -> Restorer | None:
    restorers = {
        field.name: restorer
        for field in fields
        if (restorer := _restorer(field.type, field.name, is_tool or field.name in TOOL_KEYS))
    }

    def restore(struct: dict[str, Any]) -> dict[str, Any]:
        return {
            key: restorers[key](value) if key in restorers and value is not None else value
            for key, value in struct.items()
            if value is not None or not is_tool
        }

    return restore if restorers or is_tool else None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _text_or_parts(text: str) -> Any:
    value = _parsed(text)
    are_parts = isinstance(value, list) and all(map(is_part, value))
    return value if value is None or isinstance(value, str) or (are_parts and value) else text
