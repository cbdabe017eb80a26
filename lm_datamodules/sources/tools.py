"""Tool calls and the lists of tools on offer, from the spellings that data sets use."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from lm_datamodules.documents import Call
from lm_datamodules.errors import BadRecordError
from lm_datamodules.sources.columns import from_json, is_blank, listed

# Arrow gives every struct all the fields that any of its kind has, as nulls. Below these keys, they'd show.
TOOL_KEYS = frozenset(
    {"tools", "functions", "tool_calls", "function_call", "function_calls", "arguments", "input", "args"}
)
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def calls_in(value: object) -> list[Call] | None:
    """One call or a list of them, perhaps as JSON text. None if it is anything else."""
    value = listed(from_json(value))
    calls = [_call(from_json(item)) for item in (value if isinstance(value, list) else [value])]
    return None if None in calls else list(filter(None, calls))


def _call(item: object) -> Call | None:
    if not isinstance(item, Mapping):
        return None
    function = from_json(item.get("function"))
    function = function if isinstance(function, Mapping) else item
    if not isinstance(name := function.get("name"), str) or not name.strip():
        return None
    arguments: object = next((function[key] for key in _ARGUMENT_KEYS if not is_blank(function.get(key))), {})
    call_id = item.get("call_id") or item.get("id")
    return Call(name, as_json(arguments), None if call_id is None else str(call_id))


def parse_tools(value: object) -> list[Any]:
    """The tools on offer, each as `{"type": "function", "function": {...}}`, which templates expect."""
    if is_blank(value) or (isinstance(value, str) and value.lower() in ("null", "none")):
        return []
    items = listed(from_json(value))
    tools = list(_tools(items if isinstance(items, list) else [items]))
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise BadRecordError(
            f"the tools must be a JSON list of objects, not {value!r:.60}. Write them with json.dumps.",
            "bad tools",
        )
    return tools


def _tools(items: list[Any]) -> Iterator[Any]:
    for item in map(from_json, items):
        if not isinstance(item, Mapping) or "function" in item:
            yield item
        elif declared := item.get("function_declarations") or item.get("functionDeclarations"):
            yield from _tools(list(declared))
        elif "name" in item:
            renamed = {("parameters" if key == "input_schema" else key): each for key, each in item.items()}
            if renamed.get("type") == "function":
                del renamed["type"]
            yield {"type": "function", "function": renamed}
        else:
            yield item


def are_described_in(tools: list[Any], text: str) -> bool:
    """Whether a system prompt already lists the tools, so that a template would list them twice."""
    functions = [tool.get("function") for tool in tools]
    return all(
        isinstance(function, Mapping)
        and isinstance(function.get("description"), str)
        and str(function.get("name")) in text
        and any(spelling in text for spelling in _spellings(function["description"]))
        for function in functions
    )


def _spellings(text: str) -> tuple[str, ...]:
    return text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1]


def as_json(value: object) -> str:
    """Text as it is, and anything else as the JSON that templates write."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise BadRecordError(f"{value!r:.60} can't be written as JSON.", "bad chat") from None


def without_padding(value: Any, is_tool: bool = False) -> Any:
    """A record that came through Arrow, without the nulls that its tools and calls gained there."""
    if isinstance(value, list):
        return [without_padding(item, is_tool) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: without_padding(item, is_tool or key in TOOL_KEYS)
        for key, item in value.items()
        if item is not None or not is_tool
    }
