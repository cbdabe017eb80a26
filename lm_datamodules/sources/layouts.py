"""What a record's columns mean: which hold the text, a chat, a prompt or its answer."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from lm_datamodules.documents import Chat, LongText, Remark, Skipped
from lm_datamodules.errors import BadRecordError, list_some
from lm_datamodules.sources.chats import (
    EMPTY,
    EMPTY_PROMPT,
    are_quoted,
    build_chat,
    is_printed_chat,
    messages_in,
    parse_messages,
    printed_list,
)
from lm_datamodules.sources.columns import (
    USE_TRANSFORM,
    Field,
    fields_called,
    from_json,
    is_blank,
    listed,
    plain_name,
)
from lm_datamodules.sources.leftovers import (
    is_label,
    is_named_like_an_answer,
    is_part_of_task,
    left_out,
    lost_fields,
    may_be_answer,
    other_columns,
    unanswered,
)
from lm_datamodules.sources.messages import Draft, is_message
from lm_datamodules.sources.tools import as_json, calls_in, parse_tools

# In each, the first that isn't empty is used.
TEXT_COLUMNS = ("messages", "text", "content", "conversations", "conversation")
_PROMPTS = ("instruction", "question", "query", "problem", "prompt", "input", "inputs", "user", "human")
_ANSWERS = (
    *("chosen", "chosen_messages", "chosen_response", "preferred_output", "completion", "output", "response"),
    *("solution", "answer", "answers", "ideal", "targets", "target", "assistant"),
)
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
_TOOLS = ("tools", "functions", "available_tools")
_REASONINGS = ("reasoning", "reasoning_content", "thinking", "complex_cot", "cot", "rationale")
# Never trained on, so a record that has text in these is refused.
_UNUSED = ("developer", "chat_template_kwargs", "reply", "replies", "choices")

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_INPUTS = ("input", "context")  # Each follows the prompt.
_WHOLE = ("chosen", "chosen_messages")  # These may hold the prompt too.
# A string in these is text, even if it spells messages: a task may be about a chat in JSON.
_PROSE = frozenset({*_PROMPTS, *_INPUTS, *_ANSWERS} - {"prompt", "completion", *_WHOLE})
_MEDIA = re.compile(r"image|audio|video|embedding|pixel")
# A list or a dict in these is structure that a table has flattened. In `output` it may well be the answer.
_NEVER_CODE = ("answers", "answer", "ideal", "context")
_PRINTED = re.compile(r"""\s*(\[\s*\[*|\{)\s*\{?'.*[\]}]\s*""", re.DOTALL)
_BAD_ANSWER = Skipped("answer labelled as bad")
_NO_ANSWER = Remark.of("the chat has no answer, so only its prompt is trained on.", mild=True)

Content = str | LongText | Chat | Skipped


@dataclass(frozen=True)
class RecordSettings:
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
    """Turns the records that have these `columns` into texts or chats.

    `filtered` names the columns that filters test. A chat whose label is false is skipped, unless the
    label is one of them.
    """

    def __init__(self, columns: Sequence[Any], reading: RecordSettings, filtered: Iterable[str] = ()) -> None:
        def known(*names: str | None) -> list[Field]:
            return [field for name in filter(None, names) for field in fields_called(columns, name)]

        self._columns = columns
        self._reading = reading
        named_prompts = [known(name)[:1] for name in reading.prompt_columns or ()]
        self._named_prompts = [field for found in named_prompts for field in found]
        self.texts = known(reading.text_column) if reading.is_named else known(*TEXT_COLUMNS)
        named = [*self._named_prompts, *self.texts, *known(reading.answer_column)]

        def others(*names: str) -> list[Field]:
            return [field for field in known(*names) if field not in named]

        self._prompts = [] if reading.text_column else others(*_PROMPTS)
        if reading.answer_column and not reading.text_column:
            self._prompts += others(*_CHAT_COLUMNS)
        self._answers = known(reading.answer_column) if reading.answer_column else others(*_ANSWERS)
        self._inputs = others(*_INPUTS)
        self._prompt_fields = [*self._named_prompts, *self._prompts, *self._inputs]
        self._history = others("history")
        self._systems = others(*_SYSTEMS)
        self._tools = others(*_TOOLS)
        self._reasonings = others(*_REASONINGS)
        self._labels = others(*(name for name in ("label", "kto_tag") if not fields_called(filtered, name)))
        self._whole = [] if reading.is_named else known(*_WHOLE)
        has_prompt = all(named_prompts) if reading.prompt_columns else self._prompts
        self._is_instruction = bool(has_prompt and self._answers) and not reading.text_column
        self._offered = [*self._prompts, *self._inputs, *self._answers, *self._history, *self._systems]
        self._offered += [*self._tools, *self._reasonings, *self.texts, *others(*_UNUSED)]
        # The usual record: one column of plain text, and nothing to look at beside it.
        is_simple = len(self.texts) == 1 and (reading.is_named or len(self._offered) == 1)
        is_simple = is_simple and not (self.texts[0].within or reading.assistant_only)
        self.only_text = self.texts[0].column if is_simple else None

    @property
    def is_known(self) -> bool:
        return bool(self.texts or self._is_instruction or self._whole)

    def needed(self) -> list[Any]:
        """The columns to read. Beside a prompt and its answer, any other may hold text that would be lost."""
        if not self.is_known and self._reading.is_named:
            return list(self._columns)
        used = {field.column for field in (*self._offered, *self._named_prompts, *self._labels)}
        if not self._reading.is_named and any(plain_name(field) in _CHAT_COLUMNS for field in self.texts):
            used |= set(filter(is_named_like_an_answer, self._columns))  # A chat may end without its own.
        if self.texts or self._reading.prompt_columns:
            return [column for column in self._columns if column in used]
        return [column for column in self._columns if column in used or not _MEDIA.search(plain_name(column))]

    def content(self, record: Mapping[Any, Any], remarks: list[Remark]) -> Content:
        """What the record offers for training. What is worth knowing about it is added to `remarks`."""
        for field in self.texts or ([] if self._is_instruction else self._whole):
            if is_blank(value := _decoded(field, record)):
                continue
            is_expected = plain_name(field) in _CHAT_COLUMNS
            if (items := messages_in(value, field, is_expected)) is None:
                if not isinstance(value, str | LongText):
                    raise _not_text(field, value)
                return self._text(record, value, field, remarks)
            if field.within and (inner := self._inner(record, field, remarks)) is not None:
                return inner
            if isinstance(value, str) and plain_name(field) in ("text", "content"):
                remarks.append(
                    Remark.of(f"{str(field)!r} holds messages as JSON, read as a chat.", mild=True)
                )
            if items:
                drafts = parse_messages(items, alternating=is_expected or self._reading.assistant_only)
                return self._chat(record, drafts, [field], remarks)
        if self._is_instruction:
            return self._instruction(record, remarks)
        if self.is_known:
            return EMPTY
        return self._lone_chat(record, remarks)

    def _inner(self, record: Mapping[Any, Any], field: Field, remarks: list[Remark]) -> Content | None:
        """A nested chat, with the system prompt and the tools that stand beside it."""
        path, _, name = field.within.rpartition(".")
        if not isinstance(holder := from_json(Field(field.column, path).of(record)), Mapping):
            return None
        merged = {**record, **holder}
        layout = RecordLayout(list(merged), replace(self._reading, text_column=name))
        layout._labels = self._labels
        return layout.content(merged, remarks)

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
                f"their own, set prompt_columns and answer_column. {USE_TRANSFORM}",
                "not a chat",
            )
        if is_printed_chat(text):
            raise printed_list(field, text)
        if not self._reading.is_named:
            others = [other for other in self._offered if other != field and not is_label(other, record)]
            if lost := lost_fields(record, others, [text] if isinstance(text, str) else [], self._answers):
                raise left_out(lost, f"text_column={str(field)!r}")
        return text

    def _instruction(self, record: Mapping[Any, Any], remarks: list[Remark], *used: Field) -> Content:
        fields = self._named_prompts
        if not fields and (first := _first(self._prompts, record)[0]):
            fields = [first, *(field for field in self._inputs if field != first)]
        values = {field: value for field in fields if not is_blank(value := _decoded(field, record))}
        drafts: list[Draft] = []
        texts: list[str] = []
        for field, value in values.items():
            if isinstance(value, Mapping) and "messages" in value:  # OpenAI's preference data
                record = {**record, **value}
                value = value["messages"]
            if (items := _messages(field, value)) is not None:
                drafts += parse_messages(items)
            else:
                self._check_not_printed(field, value)
                texts.append(_written(field, value))
        if self._reading.assistant_only and plain_name(next(iter(values), "")) not in _CHAT_COLUMNS:
            drafts = [replace(draft, weight=0) if draft.role == "assistant" else draft for draft in drafts]
        answer_field, answer = _first(self._answers, record)
        is_plain = (
            plain_name(answer_field) == "completion"
            and "prompt" in map(plain_name, (*self._prompts, *self._named_prompts))
            and set(map(plain_name, values)) <= {"prompt"}
            and not drafts
            and isinstance(answer, str)
            and _messages(answer_field, answer) is None
        )
        history, earlier = _first(self._history, record)
        before = _earlier_turns(earlier)
        opening = drafts[:1] if drafts and drafts[0].role == "system" else []
        drafts = [*opening, *before, *drafts[len(opening) :]]
        drafts += [Draft("user", "\n\n".join(texts))] if texts or is_plain else []
        taken = [*used, *filter(None, [history] if before else []), *fields]
        return self._chat(record, drafts, taken, remarks, is_plain, answered=True)

    def _lone_chat(self, record: Mapping[Any, Any], remarks: list[Remark]) -> Content:
        """A record whose one list of messages has a name that we don't know."""
        chats = {
            field: items
            for field in map(Field, () if self._reading.is_named else self._columns)
            if field not in (*self._systems, *self._history)
            and (items := messages_in(field.of(record), field, False))
            and is_message(from_json(items[0]))
        }
        if len(chats) == 1:
            [(field, items)] = chats.items()
            return self._chat(record, parse_messages(items), [field], remarks, is_guess=True)
        reading = self._reading
        wanted = [
            *(reading.prompt_columns or ()),
            *filter(None, [reading.answer_column, reading.text_column]),
        ]
        printed = [column for column, value in record.items() if is_printed_chat(value)]
        raise BadRecordError(
            f"no text column (looked for {list_some(wanted or TEXT_COLUMNS)}"
            f"{'' if wanted else ', and for the usual names of a prompt and its answer'}). The columns are "
            f"{list_some(self._columns)}: name one with text_column, or a prompt and its answer with "
            f"prompt_columns and answer_column. {USE_TRANSFORM}"
            + (f" {printed[0]!r} holds a printed list: write it with json.dumps." if printed else ""),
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
        is_guess: bool = False,
    ) -> Content:
        """The chat of `drafts`, completed with the record's system prompt, tools and answer.

        `used` holds the columns that the drafts came from. `is_plain` is a prompt and its completion, with
        no template. `answered` says that the record must have an answer, and `is_guess` that the messages
        came from a column of no known name.
        """
        reading = self._reading
        if any(_is_bad(label, record, self._answers) for label in self._labels):
            return _BAD_ANSWER
        # The settings that read the record as it is read here, and so say that the rest isn't wanted.
        as_it_is = f"text_column={str(used[0])!r}" if used else ""
        if not answered and not reading.is_named and are_quoted(drafts):
            raise BadRecordError(
                "every message is JSON, and would be trained on with its quotes and escapes. If they are "
                f"meant, set {as_it_is}. If pandas has read a file that `datasets` saved, give that file.",
                "quoted messages",
            )
        tools = self._tools_of(record, remarks)
        answers = [field for field in self._answers if field not in used]
        if answers and (answered or (drafts and drafts[-1].role != "assistant")):
            field, value = _first(answers, record)
            answer = _answer(field, value, tools) if field or answered else []
            if field and not any(draft.calls for draft in answer):
                self._check_not_printed(field, value)
            if answered:
                prompts = [str(prompt) for prompt in used if prompt in self._prompt_fields]
                as_it_is = f"prompt_columns={prompts} and answer_column={str(field)!r}"
            if _holds_its_prompt(answer, drafts):
                drafts = [draft for draft in drafts if draft.role == "system" != answer[0].role]
                used = []
            drafts = drafts + answer
            used = [*used, *filter(None, [field])]
            thinker, thought = _first(self._reasonings, record)
            if thinker and isinstance(thought, str) and answer and not (drafts[-1].reasoning or is_plain):
                drafts[-1].reasoning = thought
                used = [*used, thinker]
        field, system = _first(self._systems, record)
        if field and drafts and drafts[0].role not in ("system", "developer"):
            with suppress(BadRecordError):  # Then it is named among the columns that are left out.
                drafts = [*_system_turns(system), *drafts]
                used = [*used, field]
        chat = build_chat(
            drafts,
            tools,
            remarks,
            include_reasoning=reading.include_reasoning,
            assistant_only=reading.assistant_only,
            plain=is_plain and len(drafts) == 2 and not tools,
        )
        roles = {draft.role for draft in drafts}
        has_no_answer = roles <= {"system", "developer", "user"}
        checks_rest = not (reading.text_column or reading.prompt_columns)
        # Also where the chat would be skipped for having no answer.
        if checks_rest and not answered and drafts and drafts[-1].role == "user":
            others = [
                other for other in other_columns(record) if has_no_answer or may_be_answer(other, record)
            ]
            if lost := self._lost(record, drafts, used, others, others):
                raise unanswered(lost, as_it_is)
        if isinstance(chat, Skipped):
            return chat
        if answered and roles <= {"system", "assistant"}:
            return EMPTY_PROMPT
        if has_no_answer:
            remarks.append(_NO_ANSWER)
        if checks_rest:
            others = other_columns(record) if answered or is_guess else []
            others = [*self._offered, *(other for other in others if is_part_of_task(other, record))]
            if lost := self._lost(record, drafts, used, others):
                raise left_out(lost, as_it_is)
        return chat

    def _tools_of(self, record: Mapping[Any, Any], remarks: list[Remark]) -> list[Any]:
        field, value = _first(self._tools or [Field("tools")] * ("tools" in record), record)
        try:
            return parse_tools(value)
        except BadRecordError:
            problem = f"{str(field)!r} isn't a JSON list of objects"
            if self._reading.is_named:
                remarks.append(Remark.of(f"{problem}, and is left out.", mild=True))
                return []
            raise BadRecordError(
                f"column {problem}, so it would be left out. If that is meant, name the columns to train on: "
                f"with text_column, or prompt_columns and answer_column. {USE_TRANSFORM}",
                "bad tools",
            ) from None

    def _check_not_printed(self, field: Field, value: object) -> None:
        """Refuses a prompt or an answer that is a list or a dict, as a CSV file holds one."""
        if is_printed_chat(value):
            raise printed_list(field, value)
        is_named = field in self._named_prompts or (self._reading.answer_column and field in self._answers)
        name = plain_name(field)
        if is_named or name not in _NEVER_CODE or not isinstance(value, str):
            return
        # JSON is a usual answer, but not under a name that promises several.
        is_json = name == "answers" and from_json(value) is not value and not calls_in(value)
        if is_json or _PRINTED.fullmatch(value):
            raise BadRecordError(
                f"column {str(field)!r} holds a printed list or dict, whose brackets would be trained on: "
                f"{value!r:.60}. With prompt_columns and answer_column, a name such as `{field}.text.0` "
                f"reaches into it, and `{field}` takes it as it is. {USE_TRANSFORM}",
                "printed list or dict",
            )

    def _lost(
        self,
        record: Mapping[Any, Any],
        drafts: list[Draft],
        used: list[Field],
        others: Iterable[Field],
        answers: Iterable[Field] = (),
    ) -> list[Field]:
        """Those of `others` that hold text which isn't in the chat."""
        # A column of text beside a chat is often the same chat, rendered.
        last = drafts[-1].text.strip()
        rendered = [column for column in self.texts if column not in used and last in str(column.of(record))]
        passed_over = _ANSWERS if self._reading.answer_column else ()
        # A dotted name has chosen what is wanted of its column.
        taken = {field.column for field in (*used, *rendered, *self._tools, *self._labels)}
        others = [
            field
            for field in others
            if field.column not in taken
            and plain_name(field) not in (*passed_over, "tools")
            and (field in self._systems or not is_label(field, record))
        ]
        kept = [text for draft in drafts for text in (draft.text, draft.reasoning)]
        return lost_fields(record, others, kept, answers)


def _messages(field: Field | None, value: object) -> list[Any] | None:
    """The messages in a prompt's or an answer's column, or None if it holds plain text."""
    if isinstance(value, str) and plain_name(field) in _PROSE:
        return None
    items = messages_in(value, field, False)
    return items if items and all(is_message(from_json(item)) for item in items) else None


def _answer(field: Field | None, value: object, tools: list[Any]) -> list[Draft]:
    if field is None:
        return [Draft("assistant")]
    if (items := _messages(field, value)) is not None:
        return parse_messages(items)
    offered = {tool["function"].get("name") for tool in tools if isinstance(tool.get("function"), Mapping)}
    if offered and (calls := calls_in(value)) and all(call.name in offered for call in calls):
        return [Draft("assistant", calls=calls)]
    if isinstance(items := listed(value), list) and len(items) == 1:
        value = items[0]
    return [Draft("assistant", _written(field, value))]


def _holds_its_prompt(answer: list[Draft], prompt: list[Draft]) -> bool:
    """Whether the answer's column holds the whole chat, so that the prompt would come twice."""
    first = next((draft.role for draft in answer if draft.role != "system"), None)
    if first != "user" or not prompt:
        return False
    return prompt[-1].role == "user" or {draft.text for draft in prompt} <= {draft.text for draft in answer}


def _system_turns(value: object) -> list[Draft]:
    items = messages_in(value, "system", False)
    if items and is_message(items[0]):
        return [
            replace(draft, role="system") if len(items) == 1 else draft for draft in parse_messages(items)
        ]
    if isinstance(value, Mapping) and not value.keys() & {"parts", "text"}:
        raise BadRecordError("not a system prompt")
    return parse_messages([{"role": "system", "content": value}])


def _earlier_turns(history: object) -> list[Draft]:
    """Alpaca's `history`: messages, or pairs of a question and its answer. Anything else gives none."""
    items = listed(from_json(history))
    turns = [
        {"user": item[0], "assistant": item[1]} if isinstance(item, list) and len(item) == 2 else item
        for item in map(listed, items if isinstance(items, list) else ())
    ]
    return parse_messages(turns) if all(map(is_message, turns)) else []


def _is_bad(label: Field, record: Mapping[Any, Any], answers: list[Field]) -> bool:
    """Whether the label marks a bad answer, as in KTO data. Outside that layout, a 0 may be a class."""
    value = plain_name(label.of(record))
    if value in ("bad", "rejected", "undesirable"):
        written = label.of(record)
        raise BadRecordError(
            f"its `{label}` is {written!r}, which may mark a bad answer or be a class. To leave such records "
            f"out, set filters to {{{label}: {{none_of: [{written}]}}}}. Any filter on it settles this.",
            "label bad",
        )
    if value not in ("0", "0.0"):
        return value == "false"
    if plain_name(label) == "kto_tag" or "completion" in map(plain_name, answers):
        return True
    raise BadRecordError(
        f"its `{label}` is 0, which may mark a bad answer or be a class. To leave such records out, set "
        f"filters to {{{label}: {{above: 0}}}}. To train on them, set it to {{{label}: {{at_least: 0}}}}.",
        "label 0",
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
        f"A name with dots, such as `answers.text.0`, reaches into it. {USE_TRANSFORM}",
        "not text",
    )
