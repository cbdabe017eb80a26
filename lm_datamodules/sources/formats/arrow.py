"""Parquet and Arrow IPC. A record's "line" is its row, from 1."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, BinaryIO

from lm_datamodules.errors import SourceError
from lm_datamodules.files.ahead import reading_ahead
from lm_datamodules.files.transfer import RangeReader
from lm_datamodules.sources.formats.arrow_values import as_written
from lm_datamodules.sources.formats.streams import bad_utf8
from lm_datamodules.sources.records import Record, Selection

_BATCH_ROWS = 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@contextmanager
def _reporting(origin: str, kind: str) -> Iterator[Any]:
    import pyarrow

    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise SourceError(
            f"{origin} is truncated, corrupt or not {kind} ({error}). Copy or download it again."
        ) from None


def _open_parquet(file: BinaryIO | RangeReader, footer: Any = None) -> Any:
    from pyarrow.parquet import ParquetFile

    # None of pyarrow's read-ahead threads: one that outlives a half-read file aborts the interpreter at exit.
    return ParquetFile(
        file, metadata=footer, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )


def unbuffered(file: BinaryIO | RangeReader) -> BinaryIO | RangeReader:
    """For a look at a few bytes. A remote file would read ahead: by 50 MiB on S3."""
    return RangeReader(file.fetch, file.size) if isinstance(file, RangeReader) else file


def parquet_footer(file: BinaryIO | RangeReader, origin: str) -> Any:
    with _reporting(origin, "Parquet"):
        return _open_parquet(unbuffered(file)).metadata


def parquet_cuts(file: BinaryIO, origin: str, piece_bytes: int) -> list[tuple[int, int]]:
    """(row group, row) at which each piece starts."""
    footer = parquet_footer(file, origin)
    cuts = [(0, 1)]
    size = 0
    row = 1
    for index in range(footer.num_row_groups):
        if size >= piece_bytes:
            cuts.append((index, row))
            size = 0
        size += footer.row_group(index).total_byte_size
        row += footer.row_group(index).num_rows
    return cuts


def parquet_records(
    file: BinaryIO | RangeReader,
    origin: str,
    selection: Selection,
    start: int = 0,
    stop: int | None = None,
    row: int = 1,
    footer: Any = None,
) -> Iterator[Record]:
    """The records of the row groups from `start` up to `stop`, the first of which is number `row`."""
    with _reporting(origin, "Parquet"):
        parquet = _open_parquet(unbuffered(file), footer)
        footer = parquet.metadata
        columns = selection.needed_columns(parquet.schema_arrow.names)
        groups = range(footer.num_row_groups)[start:stop]
        with _fetching(file, footer, groups, columns) as fetched:
            parquet = _open_parquet(fetched, footer)
            batches = (
                batch
                for group in groups
                for batch in parquet.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
            )
            yield from _rows(batches, origin, row)


def _fetching(
    file: BinaryIO | RangeReader, footer: Any, groups: range, columns: list[str]
) -> AbstractContextManager[BinaryIO | RangeReader]:
    """pyarrow asks for a megabyte at a time, so a remote file is told what is coming."""
    if not isinstance(file, RangeReader):
        return nullcontext(file)
    prefixes = tuple(f"{name}." for name in columns)  # A nested column has a chunk for each of its leaves.
    leaves = [n for n in range(footer.num_columns) if f"{footer.schema.column(n).path}.".startswith(prefixes)]
    filled = (group for group in map(footer.row_group, groups) if group.num_rows and leaves)
    chunks = [[_chunk_bytes(group.column(leaf), file.size) for leaf in leaves] for group in filled]
    # A budget is often met early in a file's first piece. A later piece is usually read to its end.
    first = chunks[0][-1].stop - chunks[0][0].start if chunks and not groups.start else None
    return reading_ahead(file, chain.from_iterable(chunks), first)


def _chunk_bytes(chunk: Any, file_size: int) -> range:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return range(max(start, 0), min(start + chunk.total_compressed_size, file_size))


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
        return as_written(batch)
    except UnicodeDecodeError as error:
        if batch.num_rows == 1:
            return [bad_utf8(error.object[error.start])]
        return [record for index in range(batch.num_rows) for record in _as_records(batch.slice(index, 1))]
