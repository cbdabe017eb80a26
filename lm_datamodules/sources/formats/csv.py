"""CSV and TSV. Every value stays a string."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from lm_datamodules.errors import BadRecordError, ConfigError, FormatError, SourceError, list_some, printable
from lm_datamodules.sources.chats import messages_in
from lm_datamodules.sources.columns import checked_names, plain_name
from lm_datamodules.sources.formats import streams
from lm_datamodules.sources.records import Record, Selection

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # Decoding never gives this, so a table of one column keeps its commas.
_MAX_TITLE_LINES = 20
_NOT_QUOTED = "If the file's quotes are just text, set quoting=False."


class TableSettings(NamedTuple):
    """`columns` stand in for a header. With `quoting` unset, a file that may not be quoted is refused."""

    columns: tuple[str, ...] | None = None
    quoting: bool | None = None

    @property
    def style(self) -> Any:
        return csv.QUOTE_NONE if self.quoting is False else csv.QUOTE_MINIMAL

    def identity(self) -> dict[str, Any]:
        named = {"columns": self.columns and list(self.columns), "unquoted": self.quoting is False}
        return {name: value for name, value in named.items() if value}


def checked_table(columns: object, quoting: object) -> TableSettings:
    if quoting is not None and not isinstance(quoting, bool):
        raise ConfigError(f"quoting must be true or false, not {quoting!r}.")
    return TableSettings(checked_names("columns", columns), quoting)


def csv_records(
    blocks: Iterable[bytes], origin: str, selection: Selection, table: TableSettings
) -> Iterator[Record]:
    # The limit is process-wide and 128 kB by default, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_RECORD_BYTES))
    lines = _decoded_lines(blocks, origin)
    top = list(islice(lines, _MAX_TITLE_LINES))
    skipped, delimiter = _find_columns(top, table) if table.columns else _find_header(top, selection)
    # A header like "id, text" shows that the space belongs to the delimiter, not to the value.
    padded = any(text.count(delimiter) == text.count(delimiter + " ") > 0 for text in top[skipped:][:1])
    header = list(table.columns or ())
    is_checked = bool(table.columns)
    rows = _rows(chain(top[skipped:], lines), delimiter, padded, table, header, origin, skipped + 1)
    for row, line in rows:
        if isinstance(row, BadRecordError):
            if not header:
                raise SourceError(f"{origin}, line {line}: in the header, {row}")
            yield row, origin, line
        elif not any(cell.strip() for cell in row) and (len(row) != 1 or len(header) != 1 or row[0]):
            continue
        elif not header:
            header += row
            if twice := [
                name for name in selection.needed_columns(header) if name and header.count(name) > 1
            ]:
                raise SourceError(f"{origin}, line {line}: two columns are called {twice[0]!r}. Rename one.")
        elif len(row) < len(header) or any(row[len(header) :]):
            if table.columns:
                cause = f"`columns` names {len(header)} ({list_some(header)})."
            else:
                cause = f"the header has {len(header)} ({list_some(header)})."
            problem = (
                f"the row has {len(row)} fields, but {cause} Put text that holds {delimiter!r} or a newline "
                f"in double quotes. {_NOT_QUOTED if table.quoting is None else ''}"
            )
            yield BadRecordError(problem.rstrip(), "wrong number of fields"), origin, line
        elif not _repeats(row, header, bool(table.columns)):
            if not is_checked:
                _check_header(header, row, selection, origin)
                is_checked = True
            yield dict(zip(header, row, strict=False)), origin, line
    if header and not is_checked:
        _check_header(header, [], selection, origin)


def _repeats(row: list[str], header: list[str], is_given: bool) -> bool:
    """Tables joined with cat repeat their header, and `columns` may spell one that the file has."""
    if len(header) == 1:
        return False
    return row == header or (is_given and list(map(plain_name, row)) == list(map(plain_name, header)))


def _check_header(header: list[str], first_row: list[str], selection: Selection, origin: str) -> None:
    """A first line that names no column of text, and reads like a record, is no header."""
    if selection.finds_text(header) or any(
        cell[:1] == "[" and messages_in(cell, "", False) for cell in first_row
    ):
        return
    if any(cell.strip().isdecimal() or len(cell.split()) > 2 for cell in header):
        raise FormatError(
            printable(f"{origin} seems to have no header: its first row is {list_some(header, 8)}. ")
            + "Name its columns with `columns`, as in [id, text]. If that row is the header, name the "
            "column to train on with text_column, or with prompt_columns and answer_column."
        )


def _decoded_lines(blocks: Iterable[bytes], origin: str) -> Iterator[str]:
    for number, line in enumerate(streams.lines(blocks), 1):
        if line is None:
            raise SourceError(f"{origin}, line {number}: {streams.too_large()}")
        yield line.decode("utf-8", "surrogateescape")


def _find_header(top: list[str], selection: Selection) -> tuple[int, str]:
    """How many lines come before the header, and the delimiter that it uses."""
    fallback = None
    for index, line in enumerate(top):
        if hint := re.fullmatch(r'"?sep=(.)"?\s*', line):  # Excel's way of naming the delimiter
            return index + 1, hint[1]
        if not line.strip(_DELIMITERS + ' "\n'):
            continue
        splits = {
            delimiter: next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            for delimiter in _DELIMITERS
        }
        best = max(splits, key=lambda key: (selection.finds_text(splits[key]), len(splits[key])))
        cells = splits[best]
        found = index, best if len(cells) > 1 else _NO_DELIMITER
        if selection.finds_text(cells) and (fallback is None or len(cells) > 1):
            return found
        fallback = fallback or found
        # Only a title may be passed over: below a real header, a value might be called "text".
        if sum(bool(cell.strip()) for cell in cells) > 1 and not line.startswith("#"):
            break
    return fallback or (0, ",")


def _find_columns(top: list[str], table: TableSettings) -> tuple[int, str]:
    """With no header, the delimiter is the one that gives most lines a field for each name."""
    if top and (hint := re.fullmatch(r'"?sep=(.)"?\s*', top[0])):
        return 1, hint[1]
    width = len(table.columns or ())

    def fitting(delimiter: str) -> tuple[int, int]:
        rows = list(csv.reader(top, delimiter=delimiter, quoting=table.style))
        return sum(len(row) == width for row in rows), sum(len(row) > 1 for row in rows)

    # Text has commas more often than tabs, so the rarer delimiter wins a tie.
    return 0, max("\t|;,", key=fitting) if width > 1 else _NO_DELIMITER


def _may_be_rows(lines: list[str], delimiter: str, fields: int) -> bool:
    """Whether the lines of one quoted record would each be a whole row, if the quotes were just text.

    A writer that quotes starts no field with a quote unless it ends it with one, so two stray quotes look
    the same. Commas are too common in text to tell by, unless each line also starts with a number.
    """
    rows = [text.rstrip("\n").split(delimiter) for text in lines if text.strip()]
    if len(rows) < 2 or fields < 2 or any(len(row) != fields for row in rows):
        return False
    return delimiter == "\t" or all(row[0].strip().isdecimal() for row in rows)


def _rows(
    lines: Iterator[str],
    delimiter: str,
    padded: bool,
    table: TableSettings,
    header: list[str],
    origin: str,
    line: int,
) -> Iterator[tuple[list[str] | BadRecordError, int]]:
    """Each row with its line. The caller fills in `header` when it comes."""
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield text
        taken.append("")

    reader = csv.reader(
        recorded(), delimiter=delimiter, skipinitialspace=padded, strict=True, quoting=table.style
    )
    while True:
        row: list[str] | BadRecordError | None
        try:
            row = next(reader, None)
        except csv.Error as error:
            problem = f"broken quoting ({error}). Put the field in double quotes, and double those in it. "
            problem += _NOT_QUOTED
            if "field limit" in str(error):
                problem = str(streams.too_large())
            if len(taken) > 1:
                raise SourceError(
                    f"{origin}, line {line}: {problem} There is no telling where the next record starts."
                ) from None
            # Many TSV writers never quote, so a quote that can't be CSV quoting is part of the text.
            row = (
                taken[0].rstrip("\n").split("\t") if delimiter == "\t" else BadRecordError(problem, "bad CSV")
            )
        if row is None:
            return
        if len(taken) > 1 and table.quoting is None and _may_be_rows(taken, delimiter, len(header)):
            raise FormatError(
                f"{origin}, lines {line} to {line + len(taken) - 1}: these are one row if double quotes "
                "enclose a field, and a row each if the quotes are just text. Set quoting=True for the "
                "first, or quoting=False for the second."
            )
        for offset, text in enumerate(taken):
            if not text.isascii() and (escaped := streams.ESCAPED_BYTE.search(text)):
                yield streams.bad_utf8(ord(escaped.group()) - 0xDC00), line + offset
                break
        else:
            yield row, line
        line += len(taken)
        taken.clear()
