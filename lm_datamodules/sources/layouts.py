"""What a record's columns mean: which hold the text, a chat, a prompt or its answer, and which are lost."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lm_datamodules.documents import Chat, LongText, Remark, Skipped
from lm_datamodules.errors import BadRecordError, list_some, printable
from lm_datamodules.sources.chats import EMPTY, drafted, finished, messages_in
from lm_datamodules.sources.columns import Field, fields_called, from_json, is_blank, listed, plain_name
from lm_datamodules.sources.messages import BAD_CHAT, Draft, is_message
from lm_datamodules.sources.tools import as_json, parse_tools

# In each, the first that isn't empty is used.
TEXT_COLUMNS = ("messages", "text", "content", "conversations", "conversation")
_PROMPTS = ("instruction", "question", "query", "problem", "prompt", "input", "inputs", "user", "human")
_ANSWERS = ("completion", "output", "response", "chosen", "chosen_messages", "chosen_response", "solution")
_ANSWERS_TOO = ("answer", "targets", "target", "assistant")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
_TOOLS = ("tools", "functions")
_REASONINGS = ("reasoning", "reasoning_content", "thinking", "complex_cot", "cot", "rationale")

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_INPUTS = ("input", "context")  # Each follows the prompt.
_WHOLE = ("chosen", "chosen_messages")  # These may hold the prompt too.
_MEDIA = re.compile(r"image|audio|video|embedding|pixel")
_METADATA = re.compile(
    r"(^|_)(u?u?id|ids|idx|index|url|source|dataset|category|type|task|topic|subject|domain|level|split"
    r"|lang|language|licen[cs]e|model|generator|name|date|time|timestamp|hash|meta|metadata|rejected|tags?)($|_)"
)
_DISLIKED = Remark.of(
    "its `label` is false, which marks a bad answer, but it is trained on like the rest. To leave such "
    "records out, set filters to {label: {equals: true}}."
)

Content = str | LongText | Chat | Skipped


@dataclass(frozen=True)
class Reading:
    """The settings that decide what a record's columns become."""

    text_column: str | None = None
    prompt_columns: tuple[str, ...] | None = None
    answer_column: str | None = None
    include_reasoning: bool = False
    assistant_only: bool = False

    @property
    def is_named(self) -> bool:
        """Whether the user has chosen the columns, and so knows what is left out."""
        return bool(self.text_column or self.prompt_columns or self.answer_column)


class RecordLayout:
    """For the records that have these `columns`. With `minds_label`, a false `label` gets a remark."""

    def __init__(self, columns: Sequence[Any], reading: Reading, minds_label: bool = False) -> None:
        def known(*names: str | None) -> list[Field]:
            return [field for name in filter(None, names) for field in fields_called(columns, name)]

        self._columns, self._reading = columns, reading
        named_prompts = [known(name)[:1] for name in reading.prompt_columns or ()]
        self._named_prompts = [field for found in named_prompts for field in found]
        self.texts = known(reading.text_column) if reading.is_named else known(*TEXT_COLUMNS)
        named = [*self._named_prompts, *self.texts, *known(reading.answer_column)]

        def others(*names: str) -> list[Field]:
            return [field for field in known(*names) if field not in named]

        self._prompts = [] if reading.text_column else others(*_PROMPTS)
        self._answers = (
            known(reading.answer_column) if reading.answer_column else others(*_ANSWERS, *_ANSWERS_TOO)
        )
        self._inputs, self._history = others(*_INPUTS), others("history")
        self._systems, self._tools, self._reasonings = (
            others(*_SYSTEMS),
            others(*_TOOLS),
            others(*_REASONINGS),
        )
        self._labels = known("label") if minds_label else []
        self._whole = [] if reading.is_named else known(*_WHOLE)
        has_prompt = all(named_prompts) if reading.prompt_columns else self._prompts
        self._is_instruction = bool(has_prompt and self._answers) and not reading.text_column
        self._offered = [*self._prompts, *self._inputs, *self._answers, *self._history, *self._systems]
        self._offered += [*self._tools, *self._reasonings, *self.texts]
        # The usual record: one column of plain text, and nothing to look at beside it.
        is_simple = len(self.texts) == 1 and (reading.is_named or len(self._offered) == 1)
        is_simple = is_simple and not (self.texts[0].within or reading.assistant_only)
        self.only_text = self.texts[0].column if is_simple else None

    @property
    def is_known(self) -> bool:
        return bool(self.texts or self._is_instruction or self._whole)

    def needed(self) -> list[Any]:
        """The columns to read. Beside a prompt and its answer, any other may hold text that is left out."""
        if not self.is_known and self._reading.is_named:
            return list(self._columns)
        used = {field.column for field in (*self._offered, *self._named_prompts, *self._labels)}
        if self.texts or self._reading.is_named:
            return [column for column in self._columns if column in used]
        return [column for column in self._columns if column in used or not _MEDIA.search(plain_name(column))]

    def content(self, record: Mapping[Any, Any], remarks: list[Remark]) -> Content:
        """What the record offers for training. What that leaves out is added to `remarks`."""
        for field in self.texts or ([] if self._is_instruction else self._whole):
            if is_blank(value := _decoded(field, record)):
                continue
            if (items := messages_in(value, field, plain_name(field) in _CHAT_COLUMNS)) is not None:
                if items:
                    return self._chat(record, drafted(items), [field], remarks)
            elif isinstance(value, str | LongText):
                return self._text(record, value, field, remarks)
            else:
                raise _not_text(field, value)
        if self._is_instruction:
            return self._instruction(record, remarks)
        if self.is_known:
            return EMPTY
        return self._lone_chat(record, remarks)

    def _text(
        self, record: Mapping[Any, Any], text: str | LongText, field: Field, remarks: list[Remark]
    ) -> Content:
        if self._reading.assistant_only:
            _, answer = _first(self._answers, record)
            # As in Alpaca, where `text` is the other columns put together.
            if self._is_instruction and isinstance(answer, str) and answer.strip() in str(text):
                return self._instruction(record, remarks, field)
            raise BadRecordError(
                "assistant_only is set, but this is plain text. For a prompt and its answer in columns of "
                "their own, set prompt_columns and answer_column.",
                "not a chat",
            )
        others = [each for each in self._offered if each != field and not _is_label(each, record)]
        self._note_left_out(record, others, [text] if isinstance(text, str) else [], remarks)
        return text

    def _instruction(self, record: Mapping[Any, Any], remarks: list[Remark], *used: Field) -> Content:
        fields = self._named_prompts
        if not fields and (first := _first(self._prompts, record)[0]):
            fields = [first, *(field for field in self._inputs if field != first)]
        drafts, texts = list[Draft](), list[str]()
        for field in fields:
            if not is_blank(value := _decoded(field, record)):
                items = messages_in(value, field, False)
                if items is not None and all(map(is_message, items)):
                    drafts += drafted(items)
                else:
                    texts.append(_written(field, value))
        answer_field, answer = _first(self._answers, record)
        is_plain = (
            [plain_name(field) for field in (*fields, answer_field)] == ["prompt", "completion"]
            and not drafts
            and isinstance(answer, str)
            and messages_in(answer, answer_field, False) is None
        )
        if texts:
            drafts = [
                *_earlier_turns(*_first(self._history, record)),
                *drafts,
                Draft("user", "\n\n".join(texts)),
            ]
        return self._chat(record, drafts, [*used, *fields, *self._history], remarks, is_plain, answered=True)

    def _lone_chat(self, record: Mapping[Any, Any], remarks: list[Remark]) -> Content:
        """A record whose one list of messages has a name that we don't know."""
        chats = {
            field: items
            for field in map(Field, () if self._reading.is_named else self._columns)
            if (items := messages_in(field.of(record), field, False)) and is_message(from_json(items[0]))
        }
        if len(chats) == 1:
            [(field, items)] = chats.items()
            return self._chat(record, drafted(items), [field], remarks)
        reading = self._reading
        wanted = [
            *(reading.prompt_columns or ()),
            *filter(None, [reading.answer_column, reading.text_column]),
        ]
        raise BadRecordError(
            f"no text column (looked for {list_some(wanted or TEXT_COLUMNS)}"
            f"{'' if wanted else ', and for the usual names of a prompt and its answer'}). The columns are "
            f"{list_some(self._columns)}: name one with text_column, or a prompt and its answer with "
            "prompt_columns and answer_column.",
            "no text column",
        )

    def _chat(
        self,
        record: Mapping[Any, Any],
        drafts: list[Draft],
        used: list[Field],
        remarks: list[Remark],
        is_plain: bool = False,
        answered: bool = False,
    ) -> Content:
        """`drafts` with the record's system prompt, tools and answer. If `answered`, it must have one."""
        answers = [field for field in self._answers if field not in used]
        if answers and (answered or (drafts and drafts[-1].role != "assistant")):
            field, value = _first(answers, record)
            drafts = _with_answer(drafts, field, value) if field or answered else drafts
            thinker, thought = _first(self._reasonings, record)
            used = [*used, *filter(None, [field])]
            if thinker and isinstance(thought, str) and not drafts[-1].reasoning and not is_plain:
                drafts[-1].reasoning, used = thought, [*used, thinker]
        field, system = _first(self._systems, record)
        if field and drafts and drafts[0].role not in ("system", "developer"):
            items = messages_in(system, field, False)
            opening = drafted(items) if items and is_message(items[0]) else None
            drafts = [*(opening or drafted([{"role": "system", "content": system}])), *drafts]
            used = [*used, field]
        tools = parse_tools(_first(self._tools, record)[1])
        reading = self._reading
        chat = finished(
            drafts,
            tools,
            remarks,
            include_reasoning=reading.include_reasoning,
            assistant_only=reading.assistant_only,
            plain=is_plain and len(drafts) == 2 and not tools,
        )
        # A column of text beside a chat is often the same chat, rendered.
        last = drafts[-1].text.strip() if drafts else ""
        rendered = [each for each in self.texts if each not in used and last in str(each.of(record))]
        others = [
            field
            for field in (*self._offered, *(_prose(record) if answered else ()))
            if field not in (*used, *rendered, *self._tools) and not _is_label(field, record)
        ]
        self._note_left_out(
            record, others, [each for draft in drafts for each in (draft.text, draft.reasoning)], remarks
        )
        if any(plain_name(field.of(record)) == "false" for field in self._labels):
            remarks.append(_DISLIKED)
        return chat

    def _note_left_out(
        self, record: Mapping[Any, Any], fields: list[Field], kept: list[str], remarks: list[Remark]
    ) -> None:
        if self._reading.is_named:
            return
        whole, joined = set(kept), "\0".join(kept) if fields else ""
        lost = [
            str(field)
            for field in dict.fromkeys(fields)
            if not all(text in whole or text in joined for text in _texts(field.of(record)))
        ]
        if lost:
            remarks.append(
                Remark.of(
                    printable(f"the text in {list_some(lost, 8)} is left out. ")
                    + "Say which columns to train on: with prompt_columns and answer_column, or text_column."
                )
            )


def _with_answer(drafts: list[Draft], field: Field | None, value: object) -> list[Draft]:
    if field is None:
        return [*drafts, Draft("assistant")]
    items = messages_in(value, field, False)
    if items is None or not all(map(is_message, items)):
        return [*drafts, Draft("assistant", _written(field, value))]
    answer = drafted(items)
    asked = {draft.text.strip() for draft in answer if draft.role == "user"}
    repeats_prompt = not drafts or drafts[-1].text.strip() in asked or plain_name(field) in _WHOLE
    if not (asked and repeats_prompt):
        return drafts + answer
    return [*(draft for draft in drafts if draft.role == "system" != answer[0].role), *answer]


def _earlier_turns(field: Field | None, history: object) -> list[Draft]:
    """Alpaca's `history`: messages, or pairs of a question and its answer."""
    items = [] if field is None else listed(from_json(history))
    if not isinstance(items, list):
        raise BadRecordError(f"column {str(field)!r} holds {history!r:.60}, not a list of turns.", BAD_CHAT)
    return drafted(
        {"user": item[0], "assistant": item[1]} if isinstance(item, list) and len(item) == 2 else item
        for item in map(listed, items)
    )


def _first(fields: Iterable[Field], record: Mapping[Any, Any]) -> tuple[Field | None, Any]:
    found = ((field, _decoded(field, record)) for field in fields)
    return next(((field, value) for field, value in found if not is_blank(value)), (None, None))


def _decoded(field: Field, record: Mapping[Any, Any]) -> Any:
    value = field.of(record)
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError as error:
        raise BadRecordError(f"column {str(field)!r} is not UTF-8 ({error}).", "bad UTF-8") from None


def _written(field: Field, value: object) -> str:
    """A prompt or an answer as text. A sum's answer is often a number."""
    if not isinstance(value, str | int | float):
        raise _not_text(field, value)
    return as_json(value)


def _not_text(field: Field, value: object) -> BadRecordError:
    return BadRecordError(
        f"column {str(field)!r} holds {value!r:.60} ({type(value).__name__}), not a string or messages. "
        "A name with dots, such as `answers.text.0`, reaches into it.",
        "not text",
    )


def _is_label(field: Field, record: Mapping[Any, Any]) -> bool:
    """Beside a text, one word under these names is more likely its author or its class."""
    return plain_name(field) in ("user", "target") and len(str(field.of(record)).split(maxsplit=1)) < 2


def _prose(record: Mapping[Any, Any]) -> Iterator[Field]:
    """The columns that look like part of the task: some words, or the choices of a question."""
    for column, value in record.items():
        name = plain_name(column)
        has_words = isinstance(value, str) and len(value.split(maxsplit=2)) > 2
        if (has_words or name in ("choices", "options")) and not _METADATA.search(name):
            yield Field(column)


def _texts(value: object) -> Iterator[str]:
    """The texts in a value, apart from its messages' roles."""
    value = listed(from_json(value))
    if isinstance(value, str):
        yield from filter(None, [value.strip()])
    elif isinstance(value, Mapping):
        labels = ("role", "from", "type") if is_message(value) or "type" in value else ()
        yield from (text for key, item in value.items() if key not in labels for text in _texts(item))
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
