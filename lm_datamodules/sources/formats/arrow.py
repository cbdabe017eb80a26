"""Parquet and Arrow IPC. A record's "line" is its row, from 1."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from lm_datamodules.errors import SourceError, import_extra
from lm_datamodules.sources.formats.streams import bad_utf8
from lm_datamodules.sources.records import Record, Selection

_BATCH_ROWS = 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@contextmanager
def _reporting(origin: str, kind: str) -> Iterator[Any]:
    pyarrow = import_extra("pyarrow", "parquet", f"Reading {origin}")
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise SourceError(
            f"{origin} is truncated, corrupt or not {kind} ({error}). Copy or download it again."
        ) from None


def _open_parquet(file: BinaryIO) -> Any:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    # No read-ahead threads: one that outlives a half-read file aborts the interpreter at exit.
    return parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def parquet_cuts(file: BinaryIO, origin: str, piece_bytes: int) -> list[tuple[int, int]]:
    """(row group, row) at which each piece starts."""
    with _reporting(origin, "Parquet"):
        metadata = _open_parquet(file).metadata
        cuts, size, row = [(0, 1)], 0, 1
        for index in range(metadata.num_row_groups):
            if size >= piece_bytes:
                cuts.append((index, row))
                size = 0
            size += metadata.row_group(index).total_byte_size
            row += metadata.row_group(index).num_rows
        return cuts


def parquet_records(
    file: BinaryIO, origin: str, selection: Selection, start: int, stop: int | None, row: int
) -> Iterator[Record]:
    with _reporting(origin, "Parquet"):
        parquet = _open_parquet(file)
        columns = selection.needed_columns(parquet.schema_arrow.names)
        batches = (
            batch
            for group in range(parquet.num_row_groups)[start:stop]
            for batch in parquet.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
        )
        yield from _rows(batches, origin, row)


def arrow_records(file: BinaryIO, origin: str, selection: Selection) -> Iterator[Record]:
    with _reporting(origin, "Arrow") as pyarrow:
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        if file.read(6) == b"ARROW1":
            reader = pyarrow.ipc.open_file(file, options=options)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            # A stream cut between two batches would read as a shorter one.
            file.seek(-len(_END_OF_STREAM), os.SEEK_END)
            if file.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
                raise OSError("it has no end-of-stream mark")
            file.seek(0)
            batches = reader = pyarrow.ipc.open_stream(file, options=options)
        columns = selection.needed_columns(reader.schema.names)
        yield from _rows((_validated(batch.select(columns)) for batch in batches), origin, 1)


def _validated(batch: Any) -> Any:
    batch.validate()
    return batch


def _rows(batches: Iterable[Any], origin: str, row: int) -> Iterator[Record]:
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            for record in _as_records(batch.slice(start, _BATCH_ROWS)):
                yield record, origin, row
                row += 1


def _as_records(batch: Any) -> list[object]:
    try:
        return list(batch.to_pylist())
    except UnicodeDecodeError as error:
        if batch.num_rows == 1:
            return [bad_utf8(error.object[error.start])]
        return [record for index in range(batch.num_rows) for record in _as_records(batch.slice(index, 1))]
