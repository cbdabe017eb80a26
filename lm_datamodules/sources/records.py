"""From records to documents: column choice, filters, and the readers that the store is handed."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import orjson

from lm_datamodules.documents import Chat, Document, LongText, PieceReader, Skipped
from lm_datamodules.errors import BadRecordError, list_some, printable
from lm_datamodules.sources.chats import parse_chat
from lm_datamodules.sources.filters import Filters, holds

# (value, origin, line). The value is a text, a mapping of columns, a list of messages or None. A record
# that can't be parsed is a BadRecordError, yielded instead of raised so that reading can go on.
Record = tuple[object, str, int]
RecordReader = Callable[[], Iterator[Record]]

TEXT_COLUMNS = ("messages", "text", "content", "conversations", "conversation")
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_EMPTY = Skipped("empty")
_NO_TARGET = Skipped("no assistant turn")
_MAX_LAYOUTS = 1024
_SURVEY_RECORDS = 10_000

T = TypeVar("T")


@contextmanager
def iterating(items: Iterable[T]) -> Iterator[Iterator[T]]:
    """Iterate, and release the iterator's files on leaving, however far it got."""
    iterator = iter(items)
    try:
        yield iterator
    finally:
        if close := getattr(iterator, "close", None):
            close()


def located(error: BadRecordError, origin: str, line: int) -> BadRecordError:
    remedy = 'To drop and count such records, set on_error="skip".'
    return BadRecordError(f"{printable(f'{origin}, line {line}: {error}')} {remedy}", error.reason)


def matching_columns(columns: Iterable[Any], name: str) -> list[Any]:
    """The column called `name`, or else those that differ from it in letter case or padding."""
    columns = list(columns)
    if name in columns:
        return [name]
    return [column for column in columns if str(column).strip().lower() == name.lower()]


@dataclass(frozen=True)
class Selection:
    """The settings that decide what one record becomes."""

    text_column: str | None
    filters: Filters | None
    on_error: str
    include_reasoning: bool
    assistant_only: bool

    def text_columns(self, columns: Sequence[Any]) -> list[Any]:
        """Those of `columns` that may hold the text, best first."""
        names = TEXT_COLUMNS if self.text_column is None else (self.text_column,)
        return [column for name in names for column in matching_columns(columns, name)]

    def needed_columns(self, columns: Sequence[str]) -> list[str]:
        """What a columnar format has to read: all of them if one is missing, for the error to list."""
        groups = [
            self.text_columns(columns),
            *(matching_columns(columns, name) for name in self.filters or ()),
        ]
        if not all(groups):
            return list(columns)
        return [column for column in columns if any(column in group for group in groups)]

    def documents(self, records: Iterable[Record]) -> Iterator[Document | Skipped]:
        # Columns are chosen record by record, so that where a piece starts can't change the choice.
        layouts: dict[tuple[Any, ...], _Columns] = {}
        for record, origin, line in records:
            try:
                if type(record) is not dict and not isinstance(record, Mapping):
                    if isinstance(record, BadRecordError):
                        raise record
                    record = {"text": record}
                columns = tuple(record)
                if (layout := layouts.get(columns)) is None:
                    if len(layouts) == _MAX_LAYOUTS:
                        layouts.clear()
                    layout = layouts[columns] = self._columns(columns)
                candidates, conditions = layout
                if conditions and not all(holds(name, record[name], test) for name, test in conditions):
                    continue
                content = None
                for column in candidates:
                    if (content := self._content(record[column], column)) is not None:
                        break
            except BadRecordError as error:
                if self.on_error != "skip":
                    raise located(error, origin, line) from None
                yield Skipped(error.reason)
            else:
                if content is None:
                    yield _EMPTY
                elif self.assistant_only and not _has_assistant_turn(content):
                    yield _NO_TARGET
                else:
                    yield Document(content, origin, line)

    def _columns(self, columns: tuple[Any, ...]) -> "_Columns":
        candidates = self.text_columns(columns)
        if not candidates:
            wanted = list_some(TEXT_COLUMNS if self.text_column is None else [self.text_column])
            raise BadRecordError(
                f"no text column (looked for {wanted}). The columns are {list_some(columns)}: "
                "name one with text_column.",
                "no text column",
            )
        conditions = []
        for name, test in (self.filters or {}).items():
            if not (found := matching_columns(columns, name)):
                raise BadRecordError(
                    f"no column {name!r} to filter on. The columns are {list_some(columns)}.",
                    "no filter column",
                )
            conditions.append((found[0], test))
        return candidates, conditions

    def _content(self, value: object, column: str) -> str | LongText | Chat | None:
        if isinstance(value, bytes):
            try:
                value = value.decode()
            except UnicodeDecodeError as error:
                raise BadRecordError(f"column {column!r} is not UTF-8 ({error}).", "bad UTF-8") from None
        if isinstance(value, str):
            if not value or value.isspace():
                return None
            if value[0] == "[" and column.strip().lower() in _CHAT_COLUMNS:
                value = _embedded_messages(value, column)
        if isinstance(value, str | LongText):
            if self.assistant_only:
                raise BadRecordError("assistant_only is set, but this is plain text.", "not a chat")
            return value
        if isinstance(value, list | tuple):
            return parse_chat(
                value, include_reasoning=self.include_reasoning, assistant_only=self.assistant_only
            )
        if value is None or (isinstance(value, float) and value != value):  # pandas writes null as NaN
            return None
        raise BadRecordError(
            f"column {column!r} holds {value!r:.60} ({type(value).__name__}), not a string or messages.",
            "not text",
        )


_Columns = tuple[list[Any], list[tuple[Any, dict[str, Any]]]]


def _has_assistant_turn(content: object) -> bool:
    return isinstance(content, Chat) and any(message.role == "assistant" for message in content.messages)


def _embedded_messages(text: str, column: str) -> object:
    """CSV can only hold a chat as a string. Its brackets and quotes must not be trained on."""
    if not text[1:].lstrip().startswith(("{", "]")):
        return text
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        raise BadRecordError(
            f"column {column!r} holds a printed list, not JSON: {text!r:.60}. Write it with json.dumps.",
            "bad chat",
        ) from None


@dataclass(frozen=True)
class DocumentReader:
    """The documents among one piece's records from `start` up to `stop`."""

    records: RecordReader
    selection: Selection
    start: int = 0
    stop: int | None = None

    def __call__(self) -> Iterator[Document | Skipped]:
        with iterating(self.records()) as records:
            yield from self.selection.documents(islice(records, self.start, self.stop))


@dataclass(frozen=True)
class CappedReader:
    """The first `max_docs` documents of several pieces."""

    readers: tuple[PieceReader, ...]
    max_docs: int

    def __call__(self) -> Iterator[Document | Skipped]:
        left = self.max_docs
        for reader in self.readers:
            with iterating(reader()) as items:
                for item in items:
                    yield item
                    left -= isinstance(item, Document)
                    if not left:
                        return


def survey(readers: Iterable[RecordReader], selection: Selection) -> str:
    """Say what the first records hold, for someone who expected documents and got none."""

    def records() -> Iterator[Record]:
        for reader in readers:
            with iterating(reader()) as piece:
                yield from piece

    count = 0
    columns: dict[object, None] = {}
    values: dict[str, Counter[str]] = {name: Counter() for name in selection.filters or ()}
    outcomes: Counter[str] = Counter()
    with iterating(records()) as stream:
        for record in islice(stream, _SURVEY_RECORDS):
            count += 1
            if isinstance(row := record[0], Mapping):
                columns.update(dict.fromkeys(row))
                for name, seen in values.items():
                    seen.update(f"{row[column]!r:.60}" for column in matching_columns(row, name))
            try:
                item = next(selection.documents([record]), Skipped("filtered out"))
            except BadRecordError as error:
                item = Skipped(error.reason)
            outcomes[item.reason if isinstance(item, Skipped) else "usable"] += 1
    if not count:
        return "It holds no records."
    tally = ", ".join(f"{number:,} {outcome}" for outcome, number in outcomes.most_common())
    seen_part = f"{'the first' if count == _SURVEY_RECORDS else 'its'} {count:,} record{'s' * (count != 1)}"
    sentences = [f"Of {seen_part}: {tally}."]
    if columns:
        sentences.append(f"The columns are {list_some(columns)}.")
    for name, seen in values.items():
        if seen:
            common = ", ".join(value for value, _ in seen.most_common(12))
            sentences.append(f"The commonest values of {name!r} are {common}.")
    if selection.filters:
        sentences.append(f"The filters are {selection.filters}.")
    return printable(" ".join(sentences))
