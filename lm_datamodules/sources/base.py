"""What every source has, and `Source`, the base of the sources of text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from copy import copy, deepcopy
from fractions import Fraction
from functools import cached_property, partial
from inspect import get_annotations, isfunction
from pathlib import Path
from typing import Any, Literal

from lm_datamodules.documents import PieceReader
from lm_datamodules.errors import ConfigError
from lm_datamodules.files.memo import Memo
from lm_datamodules.sources.columns import checked_names
from lm_datamodules.sources.filters import Filters, Operand, checked_filters
from lm_datamodules.sources.hashing import Hasher
from lm_datamodules.sources.layouts import RecordSettings
from lm_datamodules.sources.records import (
    CappedReader,
    DocumentReader,
    Record,
    RecordReader,
    Selection,
    iterating,
    survey,
)
from lm_datamodules.sources.transform import Transform, TransformLike

# While a subclass's `read` runs under on_error="skip": the broken records that `super().read` skipped.
skipped_records: ContextVar[list[Record] | None] = ContextVar("skipped_records", default=None)

_END = object()
# What `__init__` does shows in the attributes, and what `fingerprint` does in its result.
_DECIDE_NO_RECORD = ("__init__", "fingerprint", "describe", "cache_state")


class BaseSource(ABC):
    """What text and ready-made tokens have in common. Every rank may call every method.

    A `Source` adds documents to this, and a `TokenSource` adds token files.
    """

    _memo: Memo = Memo()

    def attach(self, cache_dir: Path, refresh: bool = False) -> None:
        """Say which local folder holds what is derived or fetched, and forget what is held in memory."""
        self._memo = Memo(Path(cache_dir).absolute() / "inputs", refresh)

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """All that decides its documents or tokens, as JSON."""

    @abstractmethod
    def contents(self) -> frozenset[str]:
        """Ids of the underlying data, such as files' hashes. Sources that share an id share text."""

    @abstractmethod
    def describe(self) -> str:
        """One short line for people, without credentials."""


class Source(BaseSource):
    """Where a stage's documents come from.

    A subclass writes `fingerprint` and `read`, and `pieces` if it can be read in parallel. Its code and
    its attributes are part of the cache's key.

    Args:
        text_column: The column that holds the text or the chat. Unset, it is the first of `messages`,
            `text`, `content`, `conversations` and `conversation` that isn't empty, in any letter case; or
            else a prompt and its answer under their usual names. Dots reach nested fields.
        prompt_columns: The columns that make up the user's turn, joined by blank lines.
        answer_column: The column that holds the answer to them.
        transform: A function, or its import path, that takes a record as a dict and gives a record, a text, a
            list of those, or None to drop it. Editing it makes a new store.
        cache_key: A name that you change whenever something that the cache can't see changes, such as a model
            or a file that `transform` uses.
        filters: Conditions that a record must all meet, such as `{"score": {"at_least": 3.0}}`. The
            operators are `equals`, `one_of`, `none_of`, `contains_any` (ignoring case), `matches` and
            `not_matches` (regular expressions), `at_least`, `at_most`, `above`, `below`, `min_length` and
            `max_length`.
        fraction_range: The part of the records to use, such as `(0.9, 1.0)`, counted before filtering.
            Neighbouring ranges tile exactly.
        max_docs: Use only the first so many documents, counted after filtering.
        on_error: Whether a broken record stops the run, or is skipped and counted.
        include_reasoning: Train on the `reasoning` of a chat's assistant turns.
        assistant_only: Leave all but a chat's assistant turns out of the loss.
        special_tokens: "parse" for text that is already rendered, in which a special token's spelling is that
            token. With "text", no record can put a special token into the data. Unset, it is "text", but a
            source whose text is already rendered is refused.
    """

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
    _special_tokens: Literal["text", "parse"] | None = None
    _score_column: str | None = None
    _transform: Transform | None = None
    _cache_key: str | None = None
    _code_hashes: dict[str, str | None] | None = None
    _inner: "tuple[BaseSource, ...]" = ()  # The sources that a subclass holds.

    def __init__(
        self,
        *,
        text_column: str | None = None,
        filters: dict[str, dict[str, Operand]] | None = None,
        fraction_range: tuple[float, float] | None = None,
        max_docs: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        include_reasoning: bool = False,
        assistant_only: bool = False,
        prompt_columns: list[str] | str | None = None,
        answer_column: str | None = None,
        special_tokens: Literal["text", "parse"] | None = None,
        transform: TransformLike | None = None,
        cache_key: str | None = None,
    ) -> None:
        for name, column in (("text_column", text_column), ("answer_column", answer_column)):
            if column is not None and (not isinstance(column, str) or not column):
                raise ConfigError(f"{name} must be the name of one column, not {column!r}.")
        if text_column and (prompt_columns or answer_column):
            raise ConfigError("Set either text_column, or prompt_columns and answer_column, not both.")
        if special_tokens not in (None, "text", "parse"):
            raise ConfigError(f'special_tokens must be "text" or "parse", not {special_tokens!r}.')
        if max_docs is not None and (type(max_docs) is not int or max_docs < 1):
            raise ConfigError(f"max_docs must be a whole number of at least 1, not {max_docs!r}.")
        if on_error not in ("raise", "skip"):
            raise ConfigError(f'on_error must be "raise" or "skip", not {on_error!r}.')
        for name, flag in (("include_reasoning", include_reasoning), ("assistant_only", assistant_only)):
            if not isinstance(flag, bool):
                raise ConfigError(f"{name} must be true or false, not {flag!r}.")
        if cache_key is not None and (not isinstance(cache_key, str) or not cache_key):
            raise ConfigError(
                'cache_key must be a name that you change whenever the data changes, such as "notes-v1", '
                f"not {cache_key!r}."
            )
        self._cache_key = cache_key
        self._transform = None if transform is None else Transform(transform)
        self.text_column = text_column
        self.filters = checked_filters(filters)
        self.fraction_range = _checked_range(fraction_range)
        self.max_docs = max_docs
        self.on_error = on_error
        self.include_reasoning = include_reasoning
        self.assistant_only = assistant_only
        self._prompt_columns = checked_names("prompt_columns", prompt_columns)
        self._answer_column = answer_column
        self._special_tokens = special_tokens
        if answer_column in (self._prompt_columns or ()):
            raise ConfigError(f"{answer_column!r} is the answer_column, so leave it out of prompt_columns.")

    @abstractmethod
    def fingerprint(self) -> str:
        """A string that changes whenever the records do. It is asked for on every start and every rank."""

    def pieces(self) -> Sequence[Any]:
        """Picklable names for the parts that can be read independently, in order.

        They must depend on the data alone, never on the machine: finished pieces are reused by number.
        """
        return [None]

    @abstractmethod
    def read(self, piece: Any) -> Iterable[str | Mapping[str, Any]]:
        """One piece's records, as texts or mappings of columns: the same ones on every call."""

    def describe(self) -> str:
        """One short line for people, without credentials."""
        return type(self).__name__

    def cache_state(self) -> object:
        """What decides a subclass's records, besides its code and fingerprint. Here, its attributes."""
        kinds = type(self).__mro__
        ours = {name for kind in kinds if _is_ours(kind) for name in (*vars(kind), *get_annotations(kind))}
        return {
            name: value
            for name, value in sorted(vars(self).items())
            if name not in ours and not isinstance(getattr(type(self), name, None), cached_property)
        }

    # The rest is for the library. A user's subclass needs none of it.

    def attach(self, cache_dir: Path, refresh: bool = False) -> None:
        super().attach(cache_dir, refresh)
        self._code()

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
            "special_tokens": "parse" if parses_special_tokens(self) else None,
            "cache_key": self._cache_key,
            **self._code(),
            "inner": [source.identity() for source in self._inner],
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
        pieces = self._record_readers()
        selection = self._selection()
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
        """The name of the Hub branch that it reads, if any. A checkpoint keeps `pin()` under this name."""
        return None

    def pin(self) -> Any:
        """The version of its data that this process sees, such as a commit, as JSON."""
        return None

    def adopt(self, pin: Any) -> None:
        """Read the version that `pin()` gave on rank 0, or in the run that is resumed."""

    def _code(self) -> dict[str, str | None]:
        """Hashes of the user's code. Taken once, before any reading, which may fill a cache or a counter."""
        if self._code_hashes is None:
            hasher = Hasher("transform", is_keyed=self._cache_key is not None)
            transform = hasher.of_code(self._transform.function) if self._transform else None
            self._code_hashes = {"transform": transform, "code": self._subclass_hash()}
        return self._code_hashes

    def _subclass_hash(self) -> str | None:
        kind = type(self)
        if _is_ours(kind):
            return None
        inner: list[BaseSource] = []

        def stand_in(value: object) -> str | None:
            """A source within is asked for its identity later, when it has been attached to the cache."""
            if not isinstance(value, BaseSource):
                return None
            inner.append(value)
            return "source"

        # A fingerprint of the user's own answers for what can't be hashed, as a `cache_key` does.
        is_keyed = self._cache_key is not None or not kind.fingerprint.__module__.startswith(
            "lm_datamodules."
        )
        hasher = Hasher(kind.__name__, is_keyed, stand_in)
        found = hasher.of_instance(self, self.cache_state(), ignored=_DECIDE_NO_RECORD)
        self._inner = tuple(inner)
        return found

    def _for_training(self, held_out: Sequence[BaseSource]) -> "Source":
        """Itself as a corpus's `source`, beside these validation and test sources."""
        return self

    def _own_settings(self) -> dict[str, Any]:
        """A subclass's settings that decide its records. None stands for a default."""
        return {}

    def _origin(self, piece: Any) -> str:
        """What errors call a piece."""
        return self.describe() if piece is None else f"{self.describe()}, piece {piece!s:.80}"

    def _records(self, piece: Any) -> Iterator[Record]:
        """What `read` gives, numbered, with the broken records that it skipped in their places."""
        origin = self._origin(piece)
        line = self._first_line(piece)
        broken: list[Record] = []

        def noting_broken(step: Callable[..., Any], *arguments: Any) -> Any:
            token = skipped_records.set(broken)
            try:
                return step(*arguments)
            finally:
                skipped_records.reset(token)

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
                # A transform may edit its record, which must be as it was at the next reading.
                yield deepcopy(record) if self._transform else record, origin, line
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
        return Selection(reading, self.filters, self.on_error, self._score_column, self._transform)

    def _named_columns(self) -> list[Any]:
        """They help to find the header of a table, and so decide the number of records."""
        named = [self._prompt_columns, self._answer_column]
        return [self.text_column, *(named if any(named) else ())]

    def _record_counts(self, pieces: list[RecordReader]) -> list[int]:
        key = [self.fingerprint(), self._own_settings(), self._layout(), len(pieces)]
        key += [] if _is_ours(type(self)) else [qualified_name(type(self)), self.identity()]
        return list(self._memo.get("counts", key, lambda: [sum(1 for _ in piece()) for piece in pieces]))


def check_attributes(source: Source) -> None:
    for name, value in vars(source).items():
        if isfunction(getattr(Source, name, None)) and not callable(value):
            raise ConfigError(
                f"`{name}` is a method that every Source needs. Give the attribute another name."
            )


def parses_special_tokens(source: Source) -> bool:
    return source._special_tokens == "parse"


def special_tokens_are_set(source: Source) -> bool:
    return source._special_tokens is not None


def for_training(source: Source, held_out: Sequence[BaseSource]) -> Source:
    """`source` without the held-out files in its folder that `held_out` name. It refuses any others."""
    return source._for_training(held_out)


def with_scores(source: Source, column: str) -> Source:
    """The same source, whose readers give a `Score` before each document."""
    scored = copy(source)
    scored._score_column = column
    return scored


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("lm_datamodules.")


def qualified_name(kind: type) -> str:
    # A spawned process knows the main script under another name.
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def _checked_range(bounds: object) -> tuple[float, float] | None:
    if bounds is None:
        return None
    match bounds:
        case [int() | float() as start, int() | float() as stop] if 0 <= start < stop <= 1:
            return None if (start, stop) == (0, 1) else (float(start), float(stop))
    raise ConfigError(
        f"fraction_range must be two rising numbers from 0 to 1, such as [0.9, 1.0], not {bounds!r}."
    )
