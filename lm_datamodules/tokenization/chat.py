"""Renders a chat through a chat template, finds what is in the loss, and reports what the template drops.

A template says nothing of where a message ends up. So it is run twice, the second time with marks around
each message's text.

template_traits  what this template takes, and what it writes around a turn
template_input   the chat as that template's messages, with or without the marks
turns            from the marks to each turn's span of the output
rendered         from spans to a mask over the ids
"""

import re
from bisect import bisect_right
from collections.abc import Container, Iterator, Mapping
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from lm_datamodules.documents import Chat, Remark
from lm_datamodules.errors import BadRecordError, TokenizerError, printable
from lm_datamodules.tokenization.rendered import RenderedChat
from lm_datamodules.tokenization.specials import Specials
from lm_datamodules.tokenization.template_input import GENERATION_MARKS, REFUSED, TemplateInput
from lm_datamodules.tokenization.template_traits import END_THINK, TemplateTraits, Turn
from lm_datamodules.tokenization.turns import Marks, Span, TurnFinder, read_marks

DEFAULT_TEMPLATE = "{% for m in messages %}{{ m.role + ':\\n' + m.content + eos_token }}{% endfor %}"
# That of the tokenizers that we train. EOS closes each turn, so generation stops there with no setting.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|turn|>' + message['role'] + '\\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + eos_token }}{% endgeneration %}"
    "{% else %}{{ message['content'] + eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}"
)

_OTHER_TEMPLATE = "To train on it, use a template that keeps it."
_EARLIER_REASONING = Remark.of("the chat template drops the reasoning of earlier turns.", mild=True)
_LAST_REASONING = Remark.of(f"the chat template drops the last answer's reasoning. {_OTHER_TEMPLATE}")
_BESIDE_CALLS = Remark.of(f"the chat template drops the text beside a tool call. {_OTHER_TEMPLATE}")
_REWRITTEN = Remark.of(f"the chat template drops or rewrites part of a message. {_OTHER_TEMPLATE}")
_NO_STOP = Remark.of(
    "the chat template writes no stop token after an answer, so the model doesn't learn to stop there. "
    "End the template's assistant turns with one, such as {{ eos_token }}."
)


class ChatTemplate:
    """A tokenizer's chat template, or the default one."""

    def __init__(self, source: str | None, specials: Specials, named_tokens: Mapping[str, str]) -> None:
        self._source = DEFAULT_TEMPLATE if source is None else source
        self._specials = specials
        self._named_tokens = named_tokens
        eos = [re.escape(named_tokens["eos_token"])] if "eos_token" in named_tokens else []
        self._stop = re.compile(rf"\s*?(?:{'|'.join([specials.pattern.pattern, *eos])}|<\|\w+\|>)")
        # A chat is checked when it is read, and encoded soon after.
        self._recent: WeakKeyDictionary[Chat, RenderedChat] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatTemplate, (self._source, self._specials, self._named_tokens)

    def render(self, chat: Chat) -> RenderedChat:
        if (rendered := self._recent.get(chat)) is None:
            rendered = self._recent[chat] = self._render(chat)
        return rendered

    @cached_property
    def _traits(self) -> TemplateTraits:
        return TemplateTraits(self._run, self._specials.pattern.pattern, self._named_tokens.get("eos_token"))

    def _render(self, chat: Chat) -> RenderedChat:
        is_ours = self._source in (DEFAULT_TEMPLATE, CHAT_TEMPLATE)
        inputs = TemplateInput(chat, self._traits, self._specials, is_ours, END_THINK in self._source)
        text = self._run(inputs.messages(), tools=inputs.tools)
        if not text:
            raise BadRecordError(
                "The chat template leaves nothing of this chat. Check that it knows the chat's roles.",
                REFUSED,
            )
        marked, marks = self._find_marks(inputs, text)
        remarks = [*inputs.remarks, *_dropped(inputs, text, marked, marks)]
        finder = TurnFinder(text, inputs.excerpts, marks, self._traits.turn_format, self._stop)
        turn_spans: dict[int, Span] = {}
        for number, (message, details) in enumerate(inputs.turns):
            is_assistant = message.role == "assistant"
            # Spans mark the targets under `assistant_only`, and otherwise the turns that are left out.
            needs_span = is_assistant and details.trained if chat.assistant_only else not details.trained
            if needs_span and not _is_found(inputs, number, marked, marks):
                raise BadRecordError(
                    f"The chat template rewrites the text of message {number + 1}, so its tokens can't be "
                    "told from the rest. Train on whole chats, or use a template that keeps messages as they "
                    "are.",
                    REFUSED,
                )
            if number in finder.shown and (needs_span or is_assistant):
                end, is_closed = finder.end(number, is_assistant)
                if is_assistant and details.trained and not is_closed:
                    remarks.append(_NO_STOP)
                if needs_span:
                    turn_spans[number] = finder.start(number, is_assistant), end
        spans = _with_blocks(turn_spans, finder, marks.blocks)
        parts, places = self._specials.split(text, [position for span in spans for position in span])
        pairs = list(zip(places[::2], places[1::2], strict=True))
        return RenderedChat(parts, pairs, not chat.assistant_only, tuple(dict.fromkeys(remarks)))

    def _find_marks(self, inputs: TemplateInput, text: str) -> tuple[Container[str], Marks]:
        """The roles whose text can be marked without changing what the template writes, and the marks."""
        roles = {message.role for message, _ in inputs.turns}
        for marked in (roles, roles - {"system", "developer"}, roles & {"assistant"}):
            messages = inputs.messages(marked)
            try:
                output = self._run(messages, tools=inputs.tools, generation_marks=GENERATION_MARKS)
            except BadRecordError:
                continue
            if (marks := read_marks(output, text)) is not None:
                return marked, marks
        return (), Marks({}, {}, [])

    def _run(self, messages: list[Turn], **variables: Any) -> str:
        # Jinja takes longer to import than a tokenizer takes to load.
        from lm_datamodules.tokenization.jinja import compile_template
        from lm_datamodules.tokenization.sandbox import render

        template = compile_template(self._source)
        unset = {"add_generation_prompt": False, "tools": None, "documents": None}
        try:
            return render(template, {"messages": messages, **unset, **self._named_tokens, **variables})
        except TokenizerError:
            raise  # Its limit. That is no fault of this record, and skipping would meet it on every other.
        except Exception as error:  # A template is a program, and can fail in any way.
            roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
            raise BadRecordError(
                f"The tokenizer's chat template refuses this chat: {printable(str(error))[:300]}. Its roles "
                f"are {printable(roles)[:200]}. Correct the chat, or use a tokenizer with another template.",
                REFUSED,
            ) from error


def render_plain(chat: Chat, specials: Specials) -> RenderedChat:
    """A prompt and its completion, with nothing between them."""
    prompt, completion = (specials.hide(message.content) for message in chat.messages)
    parts, (start, end) = specials.split(prompt + completion, (len(prompt), len(prompt) + len(completion)))
    return RenderedChat(parts, [(start, end)] if chat.assistant_only else [])


def _dropped(inputs: TemplateInput, text: str, marked: Container[str], marks: Marks) -> Iterator[Remark]:
    """Remarks on what the template has dropped. It raises if that is a whole message, or a tool call."""
    answers = [number for number, (message, _) in enumerate(inputs.turns) if message.role == "assistant"]
    for number, excerpt in enumerate(inputs.excerpts):
        message, details = inputs.turns[excerpt.turn]
        if message.role not in marked:
            if excerpt.text not in text:
                yield _REWRITTEN
        elif (number in marks.opens) != (number in marks.closes):
            yield _REWRITTEN
        elif number in marks.opens or not excerpt.text:
            continue
        elif excerpt.kind == "reasoning":
            yield _LAST_REASONING if excerpt.turn == answers[-1] else _EARLIER_REASONING
        elif excerpt.kind == "text" and details.calls:
            yield _BESIDE_CALLS
        else:
            what = "a tool call of message" if excerpt.kind == "call" else "message"
            raise BadRecordError(
                f"The chat template drops {what} {excerpt.turn + 1}, whose role is "
                f"{printable(message.role)!r:.60}. Give it a role or a place that the template knows, or use "
                "a tokenizer with another template.",
                "message dropped by the chat template",
            )


def _is_found(inputs: TemplateInput, turn: int, marked: Container[str], marks: Marks) -> bool:
    """Whether each piece of a message that the template kept has both of its marks."""
    return inputs.turns[turn][0].role in marked and all(
        (number in marks.opens) == (number in marks.closes) for number in inputs.excerpts_of[turn]
    )


def _with_blocks(turn_spans: dict[int, Span], finder: TurnFinder, blocks: list[Span]) -> list[Span]:
    """A template's `{% generation %}` blocks say where its turns start, and may carry their ends further."""
    if not blocks:
        return list(turn_spans.values())
    order = sorted((found[0][0], turn) for turn, found in finder.shown.items())
    owned: dict[int, Span] = {}
    for start, end in blocks:
        if index := bisect_right(order, (end, -1)):
            turn = order[index - 1][1]
            owned[turn] = owned.get(turn, (start,))[0], end
    return [
        (owned[turn][0], max(owned[turn][1], end)) if turn in owned else (start, end)
        for turn, (start, end) in turn_spans.items()
    ]
