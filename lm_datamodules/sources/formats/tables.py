"""The rows of a table that pandas wrote as one JSON object, as `to_json()` does by default."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from lm_datamodules.sources.records import Record

_ROW_NUMBER = re.compile(r"-?\d+")


def with_table_rows(records: Iterator[Record]) -> Iterator[Record]:
    """A file's records, or if its only record is a table, that table's rows. A row's line is its number."""
    first = list(islice(records, 2))
    if len(first) == 1 and (rows := _rows(first[0][0])) is not None:
        yield from ((row, first[0][1], number) for number, row in enumerate(rows, 1))
    else:
        yield from first
        yield from records


def _rows(table: Any) -> Iterable[object] | None:
    """By the `orient` that it was written with."""
    match table:
        case {"schema": {"fields": list()}, "data": list(rows)}:  # table
            return rows
        case {"columns": list(columns), "data": list(rows)} if table.keys() <= {"columns", "index", "data"}:
            if all(isinstance(row, list) and len(row) == len(columns) for row in rows):  # split
                return (dict(zip(map(str, columns), row, strict=True)) for row in rows)
        case dict() if table and all(isinstance(value, dict) and value for value in table.values()):
            inner = next(iter(table.values()))
            if any(value.keys() != inner.keys() for value in table.values()):
                return None
            if all(map(_ROW_NUMBER.fullmatch, inner)):  # columns
                return ({column: values[row] for column, values in table.items()} for row in inner)
            if all(map(_ROW_NUMBER.fullmatch, table)):  # index
                return list(table.values())
    return None
