"""CSV and TSV with a header row. Every value stays a string."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from lm_datamodules.errors import BadRecordError, SourceError, list_some
from lm_datamodules.sources.formats import streams
from lm_datamodules.sources.records import Record, Selection

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # Decoding never gives this, so a table of one column keeps its commas.
_MAX_TITLE_LINES = 20


def csv_records(blocks: Iterable[bytes], origin: str, selection: Selection) -> Iterator[Record]:
    # The limit is process-wide and 128 kB by default, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_RECORD_BYTES))
    lines = _decoded_lines(blocks, origin)
    top = list(islice(lines, _MAX_TITLE_LINES))
    skipped, delimiter = _find_header(top, selection)
    # A header like "id, text" shows that the space belongs to the delimiter, not to the value.
    padded = any(text.count(delimiter) == text.count(delimiter + " ") > 0 for text in top[skipped:][:1])
    header: list[str] = []
    for row, line in _rows(chain(top[skipped:], lines), delimiter, padded, origin, skipped + 1):
        if isinstance(row, BadRecordError):
            if not header:
                raise SourceError(f"{origin}, line {line}: in the header, {row}")
            yield row, origin, line
        elif not any(cell.strip() for cell in row) and (len(row) != 1 or len(header) != 1 or row[0]):
            continue
        elif not header:
            header = row
            if twice := [
                name for name in selection.needed_columns(header) if name and header.count(name) > 1
            ]:
                raise SourceError(f"{origin}, line {line}: two columns are called {twice[0]!r}. Rename one.")
        elif len(row) < len(header) or any(row[len(header) :]):
            problem = (
                f"the row has {len(row)} fields, but the header has {len(header)} ({list_some(header)}). "
                f"Put text that holds {delimiter!r} or a newline in double quotes."
            )
            yield BadRecordError(problem, "wrong number of fields"), origin, line
        elif row != header or len(header) == 1:  # Tables joined with cat repeat their header.
            yield dict(zip(header, row, strict=False)), origin, line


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
        best = max(splits, key=lambda key: (bool(selection.text_columns(splits[key])), len(splits[key])))
        cells = splits[best]
        found = index, best if len(cells) > 1 else _NO_DELIMITER
        if selection.text_columns(cells) and (fallback is None or len(cells) > 1):
            return found
        fallback = fallback or found
        # Only a title may be passed over: below a real header, a value might be called "text".
        if sum(bool(cell.strip()) for cell in cells) > 1 and not line.startswith("#"):
            break
    return fallback or (0, ",")


def _rows(
    lines: Iterator[str], delimiter: str, padded: bool, origin: str, line: int
) -> Iterator[tuple[list[str] | BadRecordError, int]]:
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield text
        taken.append("")

    reader = csv.reader(recorded(), delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        row: list[str] | BadRecordError | None
        try:
            row = next(reader, None)
        except csv.Error as error:
            problem = f"broken quoting ({error}). Put the field in double quotes, and double those in it."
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
        for offset, text in enumerate(taken):
            if not text.isascii() and (escaped := streams.ESCAPED_BYTE.search(text)):
                yield streams.bad_utf8(ord(escaped.group()) - 0xDC00), line + offset
                break
        else:
            yield row, line
        line += len(taken)
        taken.clear()
