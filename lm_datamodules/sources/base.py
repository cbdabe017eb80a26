"""`Source`: its settings, and all that a subclass writes. `reading` has what the library does with one."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from lm_datamodules.errors import ConfigError
from lm_datamodules.sources.columns import checked_names
from lm_datamodules.sources.filters import Operand, checked_filters
from lm_datamodules.sources.reading import Readable


class Source(Readable):
    """Where a stage's documents come from.

    A subclass writes `fingerprint` and `read`, and `pieces` if it can be read in parallel.

    Args:
        text_column: The column that holds the text or the chat. Unset, it is the first of `messages`,
            `text`, `content`, `conversations` and `conversation` that isn't empty, in any letter case; or
            else a prompt and its answer under their usual names. Dots reach nested fields.
        prompt_columns: The columns that make up the user's turn, joined by blank lines.
        answer_column: The column that holds the answer to them.
        filters: Conditions that a record must all meet, such as `{"score": {"at_least": 3.0}}`. The
            operators are `equals`, `one_of`, `contains_any` (ignoring case), `at_least`, `at_most`,
            `above` and `below`.
        fraction_range: The part of the records to use, such as `(0.9, 1.0)`, counted before filtering.
            Neighbouring ranges tile exactly.
        max_docs: Use only the first so many documents, counted after filtering.
        on_error: Whether a broken record stops the run, or is skipped and counted.
        include_reasoning: Train on the `reasoning` of a chat's assistant turns.
        assistant_only: Leave all but a chat's assistant turns out of the loss.
        special_tokens: "parse" for text that is already rendered, in which a special token's spelling is that
            token. With "text", no record can put a special token into the data.
    """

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
        special_tokens: Literal["text", "parse"] = "text",
    ) -> None:
        for name, column in (("text_column", text_column), ("answer_column", answer_column)):
            if column is not None and (not isinstance(column, str) or not column):
                raise ConfigError(f"{name} must be the name of one column, not {column!r}.")
        if text_column and (prompt_columns or answer_column):
            raise ConfigError("Set either text_column, or prompt_columns and answer_column, not both.")
        if special_tokens not in ("text", "parse"):
            raise ConfigError(f'special_tokens must be "text" or "parse", not {special_tokens!r}.')
        if max_docs is not None and (type(max_docs) is not int or max_docs < 1):
            raise ConfigError(f"max_docs must be a whole number of at least 1, not {max_docs!r}.")
        if on_error not in ("raise", "skip"):
            raise ConfigError(f'on_error must be "raise" or "skip", not {on_error!r}.')
        for name, flag in (("include_reasoning", include_reasoning), ("assistant_only", assistant_only)):
            if not isinstance(flag, bool):
                raise ConfigError(f"{name} must be true or false, not {flag!r}.")
        self.text_column = text_column
        self.filters = checked_filters(filters)
        self.fraction_range = _checked_range(fraction_range)
        self.max_docs = max_docs
        self.on_error = on_error
        self.include_reasoning = include_reasoning
        self.assistant_only = assistant_only
        self._prompt_columns = checked_names("prompt_columns", prompt_columns)
        self._answer_column = answer_column
        self._parses_special_tokens = special_tokens == "parse"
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


def _checked_range(bounds: object) -> tuple[float, float] | None:
    if bounds is None:
        return None
    match bounds:
        case [int() | float() as start, int() | float() as stop] if 0 <= start < stop <= 1:
            return None if (start, stop) == (0, 1) else (float(start), float(stop))
    raise ConfigError(
        f"fraction_range must be two rising numbers from 0 to 1, such as [0.9, 1.0], not {bounds!r}."
    )
