"""What the library does with a `Source`: key it, cut it into readers, and keep ranks on the same data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from fractions import Fraction
from functools import partial
from inspect import isfunction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lm_datamodules.documents import PieceReader
from lm_datamodules.errors import BadRecordError, ConfigError
from lm_datamodules.files.memo import Memo
from lm_datamodules.sources.filters import Filters
from lm_datamodules.sources.layouts import RecordSettings
from lm_datamodules.sources.records import (
    CappedReader,
    DocumentReader,
    Record,
    RecordReader,
    Selection,
    iterating,
    located,
    survey,
)

if TYPE_CHECKING:
    from lm_datamodules.sources.base import Source

# While a subclass's `read` runs under on_error="skip": the broken records that `super().read` passed over.
_passed_over: ContextVar[list[Record] | None] = ContextVar("passed_over", default=None)

_END = object()


class Readable(ABC):
    """The library's side of a `Source`. A subclass of that has no need of anything here."""

    # The defaults live on the class, so a subclass that never calls this __init__ still works.
    text_column: str | None = None
    filters: Filters | None = None
    fraction_range: tuple[float, float] | None = None
    max_docs: int | None = None
    on_error: Literal["raise", "skip"] = "raise"
    include_reasoning: bool = False
    assistant_only: bool = False
    # Private, since a subclass may already have attributes of these settings' names.
    _prompt_columns: tuple[str, ...] | None = None
    _answer_column: str | None = None
    _parses_special_tokens: bool = False
    _score_column: str | None = None
    _memo: Memo = Memo()

    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def pieces(self) -> Sequence[Any]: ...

    @abstractmethod
    def read(self, piece: Any) -> Iterable[str | Mapping[str, Any]]: ...

    @abstractmethod
    def describe(self) -> str: ...

    def attach(self, cache_dir: Path, refresh: bool = False) -> None:
        """Say where facts about the input may be remembered, and forget those held in memory."""
        self._memo = Memo(Path(cache_dir) / "inputs", refresh)

    def identity(self) -> dict[str, Any]:
        """All that decides the documents. Defaults are left out, so that new settings change no key."""
        settings = {
            # Two of a user's classes may well both answer "v1".
            "class": None if _is_ours(type(self)) else type(self).__name__,
            "text_column": self.text_column,
            "filters": self.filters,
            "fraction_range": self.fraction_range and list(self.fraction_range),
            "max_docs": self.max_docs,
            "on_error": self.on_error if self.on_error != "raise" else None,
            "include_reasoning": self.include_reasoning,
            "assistant_only": self.assistant_only,
            "prompt_columns": self._prompt_columns and list(self._prompt_columns),
            "answer_column": self._answer_column,
            "special_tokens": "parse" if self._parses_special_tokens else None,
            **self._own_settings(),
        }
        fingerprint = self.fingerprint()
        if not isinstance(fingerprint, str) or not fingerprint:
            raise ConfigError(
                f"{type(self).__name__}.fingerprint() must return a string that changes with the data, "
                f"not {fingerprint!r}."
            )
        return {"data": fingerprint} | {name: value for name, value in settings.items() if value}

    def contents(self) -> frozenset[str]:
        """Ids of the underlying data, whatever the filters. Sources that share one share text."""
        # A fingerprint such as "v1" means something only beside the classes that give it and that read.
        classes = [kind for kind in type(self).__mro__ if not _is_ours(kind)]
        naming = [kind for kind in classes if "fingerprint" in vars(kind)][:1]
        reading = [kind for kind in classes if "read" in vars(kind)][-1:] if naming else []
        return frozenset({" ".join([*map(qualified_name, naming + reading), self.fingerprint()])})

    def readers(self) -> list[PieceReader]:
        """One picklable reader of documents per piece, in order."""
        pieces, selection = self._record_readers(), self._selection()
        readers: list[PieceReader] = []
        if self.fraction_range is None:
            readers += (DocumentReader(piece, selection) for piece in pieces)
        else:
            counts = self._record_counts(pieces)
            # Through str, 0.29 of 100 records is 29 of them; in floating point it is 28.
            start, stop = (int(Fraction(str(bound)) * sum(counts)) for bound in self.fraction_range)
            for piece, count in zip(pieces, counts, strict=True):
                if max(start, 0) < min(stop, count):
                    readers.append(DocumentReader(piece, selection, max(start, 0), min(stop, count)))
                start, stop = start - count, stop - count
        return readers if self.max_docs is None else [CappedReader(tuple(readers), self.max_docs)]

    def explain_empty(self) -> str:
        """Say what is there, when no document came out."""
        found = survey(self._record_readers(), self._selection())
        if self.fraction_range is not None:
            found += f" Only the records in fraction_range {list(self.fraction_range)} are used."
        return found

    def own_split(self, split: Literal["val", "test"]) -> "Source | None":
        """The source's own validation or test data, if it has any."""
        return None

    def branch(self) -> str | None:
        """The name of a moving version that `pin` fixes, so that a checkpoint should keep the pin."""
        return None

    def pin(self) -> Any:
        """What other ranks must `adopt` to see the same data as this one, as JSON."""
        return None

    def adopt(self, pin: Any) -> None:  # noqa: B027
        """Take on rank 0's `pin()`."""

    def _own_settings(self) -> dict[str, Any]:
        """A subclass's settings that decide its records. None stands for a default."""
        return {}

    def _origin(self, piece: Any) -> str:
        """What errors call a piece."""
        return self.describe() if piece is None else f"{self.describe()}, piece {piece!s:.80}"

    def _records(self, piece: Any) -> Iterator[Record]:
        """What `read` gives, numbered, with the broken records that it passed over in their places."""
        origin, line, broken = self._origin(piece), self._first_line(piece), list[Record]()

        def noting_broken(step: Callable[..., Any], *arguments: Any) -> Any:
            token = _passed_over.set(broken)
            try:
                return step(*arguments)
            finally:
                _passed_over.reset(token)

        records = noting_broken(self.read, piece)
        if isinstance(records, str | bytes | Mapping) or not isinstance(records, Iterable):
            raise ConfigError(
                f"{type(self).__name__}.read() must yield records, but it returned one "
                f"{type(records).__name__}. Use yield, or return a list."
            )
        with iterating(records) as stream:
            while (record := noting_broken(next, stream, _END)) is not _END:
                while broken:
                    yield broken.pop(0)
                yield record, origin, line
                line += 1
        yield from broken

    def _first_line(self, piece: Any) -> int:
        return 1

    def _record_readers(self) -> list[RecordReader]:
        return [partial(self._records, piece) for piece in self.pieces()]

    def _layout(self) -> object:
        """Anything, besides the data, that moves the borders between pieces."""
        return type(self).__name__

    def _selection(self) -> Selection:
        columns = self.text_column, self._prompt_columns, self._answer_column
        reading = RecordSettings(*columns, self.include_reasoning, self.assistant_only)
        return Selection(reading, self.filters, self.on_error, self._score_column)

    def _named_columns(self) -> list[Any]:
        """They help to find the header of a table, and so decide the number of records."""
        named = [self._prompt_columns, self._answer_column]
        return [self.text_column, *(named if any(named) else ())]

    def _record_counts(self, pieces: list[RecordReader]) -> list[int]:
        key = [self.fingerprint(), self._own_settings(), self._layout(), len(pieces)]
        key += [] if _is_ours(type(self)) else [qualified_name(type(self))]
        return list(self._memo.get("counts", key, lambda: [sum(1 for _ in piece()) for piece in pieces]))


class Parsing(Readable):
    """For our sources that parse their records, and so know each one's line and which are broken."""

    @abstractmethod
    def _parsed(self, piece: Any) -> RecordReader:
        """A reader that pickles to less than the whole source."""

    def read(self, piece: Any) -> Iterator[Any]:
        with iterating(self._parsed(piece)()) as records:
            for record, origin, line in records:
                if not isinstance(record, BadRecordError):
                    yield record
                elif self.on_error != "skip":
                    raise located(record, origin, line)
                elif (broken := _passed_over.get()) is not None:
                    broken.append((record, origin, line))

    @property
    def _reads_as_parsed(self) -> bool:
        return type(self).read is Parsing.read

    def _record_readers(self) -> list[RecordReader]:
        return list(map(self._parsed, self.pieces())) if self._reads_as_parsed else super()._record_readers()


def check_attributes(source: Readable) -> None:
    for name, value in vars(source).items():
        if isfunction(getattr(Readable, name, None)) and not callable(value):
            raise ConfigError(
                f"`{name}` is a method that every Source needs. Give the attribute another name."
            )


def parses_special_tokens(source: Readable) -> bool:
    return source._parses_special_tokens


def with_scores(source: Readable, column: str) -> Readable:
    """The same source, whose readers give a `Score` before each document."""
    scored = copy(source)
    scored._score_column = column
    return scored


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("lm_datamodules.")


def qualified_name(kind: type) -> str:
    # A spawned process knows the main script under another name.
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"
