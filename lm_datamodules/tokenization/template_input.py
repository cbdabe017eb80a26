"""A chat as the messages and tools that one template takes, with or without marks around their text.

A second run of the template, with numbered marks around each piece of text, shows where each piece went
and which were dropped. The marks count only if the two runs differ in nothing else.
"""

import json
import re
from collections.abc import Container
from typing import Any, Literal, NamedTuple

from lm_datamodules.documents import Call, Chat, Details, Message, Remark
from lm_datamodules.errors import BadRecordError, printable
from lm_datamodules.tokenization.specials import KEY, Specials
from lm_datamodules.tokenization.template_traits import END_THINK, THINK, TemplateTraits, Turn

THINKING_START, THINKING_END = "<|thinking|>", "<|/thinking|>"
REFUSED = "refused by the chat template"

# Group 1 is the number of an excerpt, or "-" for a `{% generation %}` block. Group 2 is "(" where it opens.
MARK = re.compile(rf"#{KEY}:(\d+|-)([()])")
GENERATION_MARKS = (f"#{KEY}:-(", f"#{KEY}:-)")

_THOUGHT = re.compile(rf"(\s*{THINK})?(.*?){END_THINK}(.*)", re.DOTALL)
# Qwen's templates tell a result from a question by these tags at the very ends.
_RESULT = re.compile(r"(<tool_response>)(.*)(</tool_response>)", re.DOTALL)

_CALLS_AS_TEXT = Remark.of(
    "the chat template has no format for tool calls, so they are written into the assistant's text as "
    "<tool_call>{...}</tool_call>. For the model's own format, use a template that renders `tool_calls`."
)
_TOOLS_AS_TEXT = Remark.of(
    "the chat template has no format for `tools`, so they are written into the system message as "
    "<tools>...</tools>. For the model's own format, use a template that renders them."
)
TOOLS_START = "<tools>"

Kind = Literal["text", "reasoning", "call"]


class Excerpt(NamedTuple):
    """A piece of the text of message number `turn`. A template may trim the white space around it."""

    turn: int
    kind: Kind
    before: str
    text: str
    after: str


class TemplateInput:
    """One chat, as the `messages` and `tools` that a template takes.

    Args:
        chat: The chat.
        traits: What the template takes.
        specials: The special tokens, whose spellings are hidden in the chat's text.
        is_ours: The template is one of the library's own, whose format for tools is the one written here.
        thinks_in_tags: The template's models write their reasoning between think tags.
    """

    def __init__(
        self, chat: Chat, traits: TemplateTraits, specials: Specials, is_ours: bool, thinks_in_tags: bool
    ) -> None:
        self._traits = traits
        self._specials = specials
        self._thinks_in_tags = thinks_in_tags
        self.turns = list(chat.turns())
        self.remarks: list[Remark] = []
        self.excerpts: list[Excerpt] = []
        self.excerpts_of: list[list[int]] = []  # Their numbers, by turn.
        self._marked: Container[str] = ()
        self._calls_as_text = any(details.calls for details in chat.details) and not traits.shows_calls
        if self._calls_as_text and not is_ours:
            self.remarks.append(_CALLS_AS_TEXT)
        self.tools: Any = specials.hide_within(json.loads(chat.tools or "null"))
        self.listed_tools = None
        if chat.tools and not traits.shows_tools:
            self.listed_tools = "\n".join([TOOLS_START, *map(_dumped, self.tools), "</tools>"])
            if not (is_ours or self._calls_as_text):
                self.remarks.append(_TOOLS_AS_TEXT)

    def messages(self, marked: Container[str] = ()) -> list[Turn]:
        """With marks in the messages of the roles in `marked`. It fills `excerpts` anew."""
        self.excerpts = []
        self.excerpts_of = [[] for _ in self.turns]
        self._marked = marked
        turns = [self._turn(number, message, details) for number, (message, details) in enumerate(self.turns)]
        if self.listed_tools and turns[0]["role"] in ("system", "developer"):
            turns[0]["content"] += "\n\n" + self.listed_tools
        elif self.listed_tools:
            turns.insert(0, {"role": "system", "content": self.listed_tools})
        return list(map(self._traits.shaped, turns)) if self._traits.takes_parts else turns

    def _turn(self, number: int, message: Message, details: Details) -> Turn:
        role = message.role
        hide = self._specials.hide
        if role == "developer" and not self._traits.knows_developer:
            role = "system"
        turn: Turn = {"role": hide(role), "content": ""}
        if message.reasoning is not None:
            turn |= self._reasoning(self._excerpt(number, "reasoning", message.reasoning))
        turn["content"] += self._content(number, message, details)
        if details.calls and self._calls_as_text:
            calls = [self._excerpt(number, "call", _as_text(call)) for call in details.calls]
            turn["content"] += "\n" * bool(message.content) + "\n".join(calls)
        elif details.calls:
            turn["tool_calls"] = [self._call(number, call) for call in details.calls]
        if details.call_id is not None:
            turn["tool_call_id"] = hide(details.call_id)
        if details.name is not None:
            turn["name"] = hide(details.name)
        return turn

    def _reasoning(self, text: str) -> Turn:
        if key := self._traits.reasoning_key:
            return {key: text}
        if self._thinks_in_tags and self._traits.keeps_think_tags:
            return {"content": f"{THINK}\n{text}\n{END_THINK}\n\n"}
        return {"content": THINKING_START + text + THINKING_END}

    def _content(self, number: int, message: Message, details: Details) -> str:
        content = message.content
        if message.role != "assistant":
            result = _RESULT.fullmatch(content.strip())
            if result and message.role == "tool" and self._traits.tags_results:  # Or they would be doubled.
                return self._excerpt(number, "text", result[2].strip("\n"))
            if result := _RESULT.fullmatch(content):
                hide = self._specials.hide
                return hide(result[1]) + self._excerpt(number, "text", result[2]) + hide(result[3])
            return self._excerpt(number, "text", content)
        if END_THINK in content and (thought := _THOUGHT.fullmatch(content)):
            # Templates look for these tags, so they stay visible even where they are special tokens.
            opening = thought[1] or ""
            reasoning = self._excerpt(number, "reasoning", thought[2])
            closing = END_THINK if opening or self._thinks_in_tags else self._specials.hide(END_THINK)
            return opening + reasoning + closing + self._excerpt(number, "text", thought[3])
        # An empty answer is marked too, since its turn's end is in the loss.
        return self._excerpt(number, "text", content, even_empty=not details.calls and not message.reasoning)

    def _call(self, number: int, call: Call) -> Turn:
        arguments = _parsed(call.arguments)
        traits = self._traits
        is_mapping = isinstance(arguments, dict)
        # Text that the record spelled in its own way keeps that spelling, where the template allows.
        is_as_dumped = is_mapping and _dumped(arguments) == call.arguments
        if traits.takes_argument_text and not (traits.takes_argument_mappings and is_as_dumped):
            arguments = call.arguments
        elif not is_mapping:
            raise BadRecordError(
                f"The arguments of the call to {printable(call.name)!r:.60} are not a JSON object, which the "
                "chat template needs.",
                REFUSED,
            )
        function = {
            "name": self._excerpt(number, "call", call.name),
            "arguments": self._specials.hide_within(arguments),
        }
        named = {} if call.id is None else {"id": self._specials.hide(call.id)}
        return {**named, "type": "function", "function": function}

    def _excerpt(self, turn: int, kind: Kind, text: str, even_empty: bool = False) -> str:
        text = self._specials.hide(text)
        core = text.strip()
        if not core and not even_empty:
            return text
        before = text[: len(text) - len(text.lstrip())]
        after = text[len(before) + len(core) :]
        number = len(self.excerpts)
        self.excerpts.append(Excerpt(turn, kind, before, core, after))
        self.excerpts_of[turn].append(number)
        if self.turns[turn][0].role not in self._marked:
            return text
        return f"{before}#{KEY}:{number}({core}#{KEY}:{number}){after}"


def _as_text(call: Call) -> str:
    return f"<tool_call>\n{_dumped({'name': call.name, 'arguments': _parsed(call.arguments)})}\n</tool_call>"


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


def _dumped(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
