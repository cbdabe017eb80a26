"""Turns a list of messages into a `Chat`, or says why it is of no use."""

import re
from typing import Any

from lm_datamodules.documents import NO_DETAILS, Chat, Details, Message, Remark, Skipped
from lm_datamodules.errors import BadRecordError, printable
from lm_datamodules.sources.columns import USE_TRANSFORM, from_json, listed, plain_name
from lm_datamodules.sources.messages import (
    BAD_CHAT,
    MESSAGE_KEYS,
    ROLES,
    Draft,
    drafts_of,
    has_role,
    is_message,
)
from lm_datamodules.sources.tools import are_described_in, as_json

EMPTY = Skipped("empty")
EMPTY_PROMPT = Skipped("empty prompt")
_NO_TARGET = Skipped("no assistant turn")
_EMPTY_ANSWER = Skipped("empty answer")
_NOT_FOR_TRAINING = Skipped("no answer is marked for training")
_REASONING_LEFT_OUT = Remark.of("the reasoning is left out. To train on it, set `include_reasoning`.", True)
_JSON_STRING = re.compile(r'"([^"\\\n]|\\.)*+"|\[\{"type":.*\]')
_JSON_LIST = re.compile(r'\s*\[\s*[{\]"]')
_PRINTED_CHAT = re.compile(r"\s*\[\{'(role|from|content|value)': ")


def opens_a_chat(value: object) -> bool:
    """Whether `value` is a message and nothing more, unlike a row of a table that has a `role` column."""
    if not isinstance(value, dict):
        return False
    fields = {key.lower(): item for key, item in value.items()}
    role = ROLES.get(plain_name(fields.get("role") or fields.get("from")))
    return fields.keys() <= MESSAGE_KEYS and role in ("system", "developer", "user", "assistant")


def messages_in(value: object, column: object, is_expected: bool) -> list[Any] | None:
    """The messages that a column holds, also as JSON text, whose brackets must not be trained on.

    Unless messages are expected there, text is a chat only if it is nothing else: it may be a JSON file.
    """
    if not isinstance(value, str):
        value = listed(value)
        return value if isinstance(value, list) else [value] if is_message(value) else None
    if not _JSON_LIST.match(value):
        return None
    if isinstance(items := from_json(value), list):
        return items if is_expected or _are_turns(items) else None
    if is_expected and not value.lstrip("[ \t\n").startswith('"'):
        raise printed_list(column, value)
    return None


def printed_list(column: object, value: object) -> BadRecordError:
    return BadRecordError(
        f"column {str(column)!r} holds a printed list, not JSON: {value!r:.60}. Write it with json.dumps, or "
        "read it with ast.literal_eval in the source's `transform`.",
        BAD_CHAT,
    )


def are_quoted(drafts: list[Draft]) -> bool:
    """Whether every message is still JSON, as pandas leaves those of a file that `datasets` has saved."""
    return len(drafts) > 1 and all(_JSON_STRING.fullmatch(draft.text) for draft in drafts)


def is_printed_chat(value: object) -> bool:
    """As pandas writes a list of messages into a CSV file."""
    return isinstance(value, str) and bool(
        _PRINTED_CHAT.match(value) and re.search(r"'(role|from)': '", value)
    )


def _are_turns(items: list[Any]) -> bool:
    if not items or not has_role(items[0]):
        return False
    try:
        return all(draft.role in ROLES.values() for draft in parse_messages(items))
    except BadRecordError:
        return False


def parse_messages(items: list[Any], alternating: bool = False) -> list[Draft]:
    """A record's list of messages, as a draft for each turn.

    Reasoning, text and calls that come as items of their own become one turn of the assistant.
    With `alternating`, a list of bare strings is the user's and the assistant's turns.
    """
    # `datasets` and Spark may keep each message as JSON text.
    items = [each if is_message(each := from_json(item)) else item for item in items]
    if alternating and len(items) > 1 and all(isinstance(item, str) for item in items):
        return [Draft("assistant" if number % 2 else "user", text) for number, text in enumerate(items)]
    drafts: list[Draft] = []
    for number, item in enumerate(items, 1):
        for draft in drafts_of(from_json(item), number):
            if drafts and _continues(drafts[-1], draft):
                _merge(drafts[-1], draft)
            else:
                drafts.append(draft)
    return drafts


def _continues(last: Draft, draft: Draft) -> bool:
    if not last.role == draft.role == "assistant" or last.weight != draft.weight:
        return False
    only_thought = bool(last.reasoning) and not (last.text or last.calls)
    return only_thought or (bool(draft.calls) and not (draft.text or draft.reasoning))


def _merge(last: Draft, draft: Draft) -> None:
    last.masked += draft.masked  # At most one of the two has text.
    last.reasoning += draft.reasoning
    last.text += draft.text
    last.calls += draft.calls
    last.problem = last.problem or draft.problem
    last.reasoning_problem = last.reasoning_problem or draft.reasoning_problem


def build_chat(
    drafts: list[Draft],
    tools: list[Any],
    remarks: list[Remark],
    *,
    include_reasoning: bool,
    assistant_only: bool,
    plain: bool = False,
) -> Chat | Skipped:
    """The chat, or the reason to skip it. What is worth knowing about it is added to `remarks`."""
    if not any(
        draft.text.strip() or draft.calls or (draft.reasoning and include_reasoning) for draft in drafts
    ):
        return EMPTY
    _check_drafts(drafts, include_reasoning, assistant_only)
    answers = [draft for draft in drafts if draft.role == "assistant"]
    trained = [draft for draft in answers if draft.weight]
    if not all(draft.text.strip() or draft.calls for draft in trained):
        return _EMPTY_ANSWER
    if not trained and (assistant_only or not any(draft.weight for draft in drafts)):
        return _NOT_FOR_TRAINING if answers else _NO_TARGET
    if not plain and any(
        draft.role == "user" and not (draft.text.strip() or draft.calls) for draft in drafts
    ):
        return EMPTY_PROMPT
    if not include_reasoning and any(draft.reasoning or draft.reasoning_problem for draft in answers):
        remarks.append(_REASONING_LEFT_OUT)
    messages = tuple(
        Message(draft.role, draft.text, draft.reasoning or None if _shows(draft, include_reasoning) else None)
        for draft in drafts
    )
    details = tuple(
        Details(tuple(draft.calls), draft.call_id, draft.name, bool(draft.weight), tuple(draft.masked))
        for draft in drafts
    )
    tools = tools or [tool for draft in drafts for tool in draft.tools]
    if tools and drafts[0].role in ("system", "developer") and are_described_in(tools, drafts[0].text):
        tools = []
    details = details if any(detail != NO_DETAILS for detail in details) else ()
    return Chat(messages, assistant_only, details, as_json(tools) if tools else None, plain)


def _check_drafts(drafts: list[Draft], include_reasoning: bool, assistant_only: bool) -> None:
    for draft in drafts:
        problem = draft.problem or (draft.reasoning_problem if include_reasoning else "")
        if draft.weight not in (0, 1) and (draft.role == "assistant" or not assistant_only):
            problem = f"a message has the weight {draft.weight}, and only 0 and 1 can be used."
        if problem:
            raise BadRecordError(f"{printable(problem)} {USE_TRANSFORM}", BAD_CHAT)


def _shows(draft: Draft, include_reasoning: bool) -> bool:
    return include_reasoning and draft.role == "assistant"
