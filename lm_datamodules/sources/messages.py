"""One message of a record, in any usual spelling: its role, text, reasoning, calls and weight."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lm_datamodules.documents import Call
from lm_datamodules.errors import BadRecordError
from lm_datamodules.sources.columns import USE_TRANSFORM, is_blank, is_null, listed, plain_name
from lm_datamodules.sources.tools import as_json, calls_in, parse_tools

_CALLER = "function_call"  # ShareGPT's role for an assistant's turn whose text is a call.
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "chatbot", "ai", "model"), "assistant"),
    **dict.fromkeys(("function_call", "function-call", "tool_call", "tool_calls"), _CALLER),
    **dict.fromkeys(("observation", "function", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response", "function-response"), "tool"),
}
_ROLE_KEYS = ("role", "from", "speaker", "author")
_TEXT_KEYS = ("content", "value", "text", "parts", "message")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking", "thought")
_CALL_KEYS = ("tool_calls", "toolcalls", "tool_call", "function_call", "function_calls")
# A question and its answer in one item.
_PAIRS = (("human", "assistant"), ("user", "assistant"), ("input", "output"), ("user", "bot"))
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
_TRAINED_KEYS = ("train", "training", "trainable", "loss")
_MASKED_KEYS = ("mask", "masked")
_SPAN_KEYS = ("train_detail", "training_detail")
_FLAGS = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}
# All that a message may have, for telling one from a row of a table.
MESSAGE_KEYS = frozenset(
    ("role", "from", "content", "value", "name", "tool_call_id", "refusal", *_REASONING_KEYS, *_CALL_KEYS)
) | {*_WEIGHT_KEYS, *_TRAINED_KEYS, *_MASKED_KEYS, *_SPAN_KEYS}
_KNOWN_KEYS = MESSAGE_KEYS | {"tools", "functions", "call_id"}
# Most other fields of a message are metadata.
_OFFERS_TEXT = re.compile(r"tool|function|replies")
_OFFERS_REASONING = re.compile(r"think|thought|reasoning|rationale")
_SETTING = re.compile(r"(id|name|type|choice|effort|mode|level|signature|time|duration|status)s?$")

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text", "summary_text")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_RESULT_PARTS = ("tool_result", "tool_response", "function_call_output")
_PART_TYPES = frozenset((*_TEXT_PARTS, *_REASONING_PARTS, *_CALL_PARTS, *_RESULT_PARTS))
_MEDIA_PART = re.compile(r"image|audio|video|file|document|inline_?data|redacted")
_UNTYPED_PART_KEYS = {"functioncall", "function_call", "functionresponse", "function_response", "parts"}
BAD_CHAT = "bad chat"


@dataclass
class Draft:
    """A message while it is put together.

    Attributes:
        weight: 1 unless the record says otherwise.
        masked: The (start, stop) of each stretch of `text` that is marked as not for training.
        problem: Why the message can't be trained on as the record means it.
        reasoning_problem: The same, if its reasoning is trained on.
    """

    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    name: str | None = None
    weight: float = 1
    tools: list[Any] = field(default_factory=list)
    masked: list[tuple[int, int]] = field(default_factory=list)
    problem: str = ""
    reasoning_problem: str = ""


def is_message(value: object) -> bool:
    """Whether it has a role that we know and some text, or is a question with its answer."""
    return has_role(value) or bool(_pair(_lowered(value)))


def has_role(value: object) -> bool:
    fields = _lowered(value)
    is_known = plain_name(_first(fields, _ROLE_KEYS)) in ROLES
    return is_known and any(key in fields for key in (*_TEXT_KEYS, *_CALL_KEYS))


def is_part(value: object) -> bool:
    """Whether it is a part of a message's content, and not data that the message holds."""
    fields = {key: each for key, each in _lowered(value).items() if each is not None}
    if isinstance(kind := fields.get("type"), str):
        return kind in _PART_TYPES or bool(_MEDIA_PART.search(kind))
    extras = fields.keys() - {"text", "thought", "thoughtsignature", "cache_control", *MESSAGE_KEYS}
    is_text = "text" in fields and not extras
    return is_text or bool(fields.keys() & _UNTYPED_PART_KEYS) or any(map(_MEDIA_PART.match, extras))


def drafts_of(item: object, number: int) -> Iterator[Draft]:
    """The message or messages that item `number` of a chat spells."""
    if not isinstance(item, Mapping):
        raise BadRecordError(
            f"expected text or a list of messages, but item {number} is of type {type(item).__name__}. "
            f"{USE_TRANSFORM}",
            BAD_CHAT,
        )
    fields = _lowered(item)
    role = _first(fields, _ROLE_KEYS)
    if isinstance(role, Mapping):  # ChatGPT's exports
        role = role.get("role")
    if role is None and (pair := _pair(fields)):
        if not is_blank(fields.get("system")):
            yield from _filled(Draft("system"), fields["system"], number)
        yield from _filled(Draft("user"), fields[pair[0]], number)
        yield from _filled(Draft("assistant", weight=_weight(fields, number)), fields[pair[1]], number)
    elif role is None and fields.get("type") in ("function_call", "function_call_output", "reasoning"):
        yield from _filled(Draft("assistant"), [fields], number)  # An item of OpenAI's Responses API.
    elif isinstance(role, str) and role.strip() and fields.keys() & {*_TEXT_KEYS, *_CALL_KEYS}:
        yield from _message(fields, ROLES.get(plain_name(role), plain_name(role)), number)
    else:
        raise BadRecordError(
            f"message {number} needs 'role' and 'content', or 'from' and 'value', not {list(item)!r:.200}. "
            f"{USE_TRANSFORM}",
            BAD_CHAT,
        )


def _message(fields: dict[str, Any], role: str, number: int) -> Iterator[Draft]:
    content = _first(fields, _TEXT_KEYS)
    draft = Draft("assistant" if role == _CALLER else role, weight=_weight(fields, number))
    draft.call_id, draft.name = (_label(fields.get(key)) for key in ("tool_call_id", "name"))
    draft.tools = parse_tools(_first(fields, ("tools", "functions")))
    _note_unknown_fields(draft, fields, number)
    if role == _CALLER and (calls := calls_in(content)):
        draft.calls = calls
        content = None
    if draft.role == "assistant":
        thought = next((fields[key] for key in _REASONING_KEYS if _has_text(fields.get(key))), None)
        draft.reasoning = _all_text(thought, number)
        if fields.get("channel") == "analysis":
            draft.reasoning = draft.reasoning + _all_text(content, number)
            content = None
    written: list[Any] = []
    for key in _CALL_KEYS:
        if not is_blank(value := fields.get(key)) and value != "null":
            if (calls := calls_in(value)) is None and not isinstance(value, str):
                raise BadRecordError(
                    f"message {number} has tool calls with no function's name: {value!r:.80}.", BAD_CHAT
                )
            draft.calls += calls or []
            written += [value] if calls is None else []  # In the data set's own syntax.
    drafts = list(_filled(draft, content, number, "\n".join(written)))
    if not is_blank(spans := _first(fields, _SPAN_KEYS)):
        draft.masked += _masked_by_offsets(spans, len(draft.text), number)
    # A table has a cell for the system message of every chat, also of those that have none.
    if role != "system" or not is_null(content) or draft.tools:
        yield from drafts


def _note_unknown_fields(draft: Draft, fields: dict[str, Any], number: int) -> None:
    for key in sorted(fields.keys() - _KNOWN_KEYS):
        value = listed(fields[key])
        if not isinstance(value, str | list | dict) or is_blank(value) or _SETTING.search(key):
            continue
        problem = f"the {key!r:.60} of message {number} would be left out."
        if _OFFERS_REASONING.search(key):
            draft.reasoning_problem = problem
        elif _OFFERS_TEXT.search(key):
            draft.problem = problem


def _masked_by_offsets(spans: object, length: int, number: int) -> list[tuple[int, int]]:
    """Axolotl's `train_detail`. Once some stretch is marked for training, all that isn't is masked."""
    is_trained: dict[tuple[int, int], bool] = {}
    spans = listed(spans)
    for span in map(_lowered, spans if isinstance(spans, list) else [spans]):
        first, last = span.get("begin_offset"), span.get("end_offset")
        if not (isinstance(first, int) and isinstance(last, int) and 0 <= first <= last and first < length):
            raise BadRecordError(
                f"each `train_detail` of message {number} needs a `begin_offset` and an `end_offset` within "
                f"its {length:,} characters, not {span!r:.80}.",
                BAD_CHAT,
            )
        is_trained[first, min(last + 1, length)] = bool(_weight(span, number))
    masked = [span for span, trained in is_trained.items() if not trained]
    if kept := sorted(span for span, trained in is_trained.items() if trained):
        reached = 0
        for start, stop in [*kept, (length, length)]:
            if reached < start:
                masked.append((reached, start))
            reached = max(reached, stop)
    return sorted(set(masked))


def _filled(draft: Draft, content: object, number: int, ending: str = "") -> Iterator[Draft]:
    """`draft` with its content, after the results of tools that stand among its parts."""
    content = listed(content)
    results = list[Draft]()
    if isinstance(content, str):
        draft.text = content
    elif draft.role == "tool" and not _are_parts(content):
        draft.text = "" if is_null(content) else as_json(content)
    elif isinstance(content, int | float) and not is_null(content):
        draft.text = as_json(content)
    elif not is_null(content):
        parts = content if isinstance(content, list) else [content]
        if parts and all(isinstance(part, Mapping) and not is_part(part) for part in parts):
            draft.text, parts = as_json(content), []  # A structured answer.
        weights = [_weight(_lowered(part), number) for part in parts]
        if parts and not any(weights):
            draft.weight = 0
        for part, weight in zip(parts, weights, strict=True):
            results += _add_weighted_part(draft, part, weight, number)
    draft.text += "\n" * bool(draft.text and ending) + ending
    yield from results
    if not results or draft.text or draft.calls:
        yield draft


def _add_weighted_part(draft: Draft, part: object, weight: float, number: int) -> list[Draft]:
    """Adds the part to `draft`, and returns the tools' results in it."""
    start, reasoning, calls = len(draft.text), draft.reasoning, len(draft.calls)
    results = list(_add_part(draft, part, number))
    if weight == 1 or not draft.weight:
        return results
    if weight:
        draft.problem = f"a part of message {number} has the weight {weight}, and only 0 and 1 can be used."
    if len(draft.text) > start:
        draft.masked.append((start, len(draft.text)))
    if len(draft.calls) > calls:
        draft.problem = f"a call of message {number} is marked as not for training, but only text can be."
    if draft.reasoning != reasoning:
        draft.reasoning_problem = (
            f"the reasoning of message {number} is marked as not for training, but only its text can be."
        )
    for result in results:
        result.weight = 0
    return results


def _add_part(draft: Draft, part: object, number: int) -> Iterator[Draft]:
    fields = {key: each for key, each in _lowered(part).items() if each is not None}
    kind = fields.get("type", "text")
    text = part if isinstance(part, str) else _first(fields, ("text", "value", "content", "parts", str(kind)))
    if (call := _first(fields, ("functioncall", "function_call"))) or kind in _CALL_PARTS:
        if not (calls := calls_in(call or text or fields)):
            raise BadRecordError(f"message {number} has a tool call with no name: {part!r:.80}.", BAD_CHAT)
        draft.calls += calls
    elif (result := _first(fields, ("functionresponse", "function_response"))) or kind in _RESULT_PARTS:
        fields = _lowered(result) or fields
        call_id = _label(_first(fields, ("tool_use_id", "call_id", "tool_call_id")))
        result = Draft("tool", call_id=call_id, name=_label(fields.get("name")), weight=draft.weight)
        yield from _filled(result, _first(fields, ("content", "output", "response", "value")), number)
    elif kind in _REASONING_PARTS or fields.get("thought") is True:
        draft.reasoning += _all_text(text or fields.get("summary"), number)
    elif kind in _TEXT_PARTS and isinstance(listed(text), str | list):
        draft.text += _all_text(text, number)
    elif isinstance(fields.get("text"), str):
        draft.text += fields["text"]
    else:
        raise BadRecordError(f"message {number} holds something other than text: {part!r:.60}.", BAD_CHAT)


def _all_text(content: object, number: int) -> str:
    if isinstance(content, str):
        return content
    return "".join(draft.reasoning + draft.text for draft in _filled(Draft("user"), content, number))


def _are_parts(content: object) -> bool:
    """Whether a tool's result is a list of text parts, and not data that it returned."""
    return (
        isinstance(content, list)
        and bool(content)
        and all(
            (fields := {key: each for key, each in _lowered(part).items() if each is not None}).get("type")
            in (*_TEXT_PARTS, *_RESULT_PARTS)
            or fields.keys() in ({"text"}, {"functionresponse"}, {"function_response"})
            for part in content
        )
    )


def _weight(fields: dict[str, Any], number: int) -> float:
    for key in (*_WEIGHT_KEYS, *_TRAINED_KEYS, *_MASKED_KEYS):
        if is_blank(value := fields.get(key)):
            continue
        weight = _FLAGS.get(plain_name(value), value)
        if key in _WEIGHT_KEYS and isinstance(weight, int | float):
            return weight
        if weight in (0, 1):
            return 1 - weight if key in _MASKED_KEYS else weight
        if key in _WEIGHT_KEYS and key != "loss_scale":  # That may also name a strategy.
            raise BadRecordError(f"message {number} has the {key} {value!r:.60}, not 0 or 1.", BAD_CHAT)
    return 1


def _pair(fields: dict[str, Any]) -> tuple[str, str] | None:
    return next((pair for pair in _PAIRS if isinstance(fields.get(pair[0]), str) and pair[1] in fields), None)


def _lowered(item: object) -> dict[str, Any]:
    return {plain_name(key): value for key, value in item.items()} if isinstance(item, Mapping) else {}


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Arrow fills in a null for each spelling that another message uses."""
    return next((fields[key] for key in keys if not is_null(fields.get(key))), None)


def _has_text(value: object) -> bool:
    return not isinstance(value, bool) and not is_blank(value)


def _label(value: object) -> str | None:
    return None if is_blank(value) else str(value)
