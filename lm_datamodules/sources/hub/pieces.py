"""The pieces of a Hub split, and their records.

The usual formats go through the same parsers as local files. `datasets`' own would turn the text "123"
into a number and "NA" into null, and lose the end of a cut-off archive.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, BinaryIO, cast

from lm_datamodules.errors import ConfigError, SourceError, printable
from lm_datamodules.files.names import format_by_name
from lm_datamodules.sources.formats.arrow import parquet_footer, parquet_records
from lm_datamodules.sources.formats.csv import TableSettings
from lm_datamodules.sources.formats.parser import Parser, Span
from lm_datamodules.sources.formats.text import END_OF_TEXT
from lm_datamodules.sources.hub.client import HubFile, explaining_failures
from lm_datamodules.sources.hub.layout import HubLayout, opened_builder
from lm_datamodules.sources.hub.subset import HubSubset
from lm_datamodules.sources.records import Record, Selection, iterating
from lm_datamodules.sources.tools import without_padding

# Part of the store format: a half-built store reuses its pieces by number.
PIECE_BYTES = 64 << 20

_TEXT_SPLITS = {"line": "lines", "paragraph": "paragraphs", "document": "file"}
_MAX_CSV_COLUMNS = 256
_NOT_DATA = re.compile(r"(^|/)(\.|__|(README|LICENSE)(\.\w+)?$)|/$", re.IGNORECASE)


@dataclass(frozen=True)
class ParquetPiece:
    """The `index`th of `count` runs of a file's row groups. Cutting so needs only the file's size."""

    file: HubFile
    index: int
    count: int

    def group_rows(self) -> list[int]:
        """The number of rows in each of the file's row groups."""
        footer = _footer(self.file)
        return [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]

    def groups(self, total: int) -> slice:
        # Rounded up, so that the first piece is never empty.
        return slice(-(-total * self.index // self.count), -(-total * (self.index + 1) // self.count))

    def records(self, selection: Selection) -> Iterator[Record]:
        file = self.file
        rows = self.group_rows()
        groups = self.groups(len(rows))
        row = 1 + sum(rows[: groups.start])
        yield from parquet_records(
            file.open_unbuffered(), file.origin, selection, groups.start, groups.stop, row, _footer(file)
        )


@lru_cache(maxsize=1)
def _footer(file: HubFile) -> Any:
    """Kept for the file's next piece. A file never changes within a commit."""
    return parquet_footer(file.open_unbuffered(), file.origin)


@dataclass(frozen=True)
class FilePiece:
    """A JSON, CSV, Arrow or text file, or a zip archive of them."""

    file: HubFile
    format: str
    options: dict[str, str]
    table: TableSettings

    def records(self, selection: Selection) -> Iterator[Record]:
        split = _TEXT_SPLITS[self.options.get("sample_by", "line")]
        field = self.options.get("field")
        encoding = self.options.get("encoding")
        parser = Parser(split, END_OF_TEXT, encoding, selection, self.table, finds_tables=field is None)
        is_zip = self.file.path.lower().endswith(".zip")
        with iterating(self._unzipped(parser) if is_zip else self._parsed(parser, self.file)) as records:
            yield from records if field is None else _within(field, records)

    def _parsed(self, parser: Parser, file: "HubFile | _Member") -> Iterator[Record]:
        is_jsonl = self.format == "json" and format_by_name(file.origin) == "jsonl"
        return parser.read([Span(file, "jsonl" if is_jsonl else self.format)])

    def _unzipped(self, parser: Parser) -> Iterator[Record]:
        with (
            explaining_failures(self.file.repo, self.file.commit, self.file.origin),
            self.file.open() as file,
            zipfile.ZipFile(file) as archive,
        ):
            for name in sorted(archive.namelist()):
                if not _NOT_DATA.search(name):
                    origin = printable(f"{self.file.origin}/{name}")
                    member = _Member(archive, name, origin, archive.getinfo(name).file_size, origin)
                    yield from self._parsed(parser, member)


@dataclass(frozen=True)
class _Member:
    archive: zipfile.ZipFile
    name: str
    origin: str
    size: int
    content: str
    seekable: bool = False

    def open(self) -> BinaryIO:
        return cast(io.BufferedReader, self.archive.open(self.name))


def _within(field: str, records: Iterator[Record]) -> Iterator[Record]:
    for value, origin, line in records:
        if not isinstance(value, dict) or not isinstance(value.get(field), list):
            raise SourceError(
                printable(
                    f"{origin}, line {line}: the card says that the records are a list under {field!r}, "
                )
                + "but no such list can be read. Choose another revision, or read the file with FileSource."
            )
        for row, record in enumerate(value[field], 1):
            yield record, origin, row


@dataclass(frozen=True)
class StreamedPiece:
    """A whole split that only `datasets` can read: WebDataset, say, or CSV with no header."""

    subset: HubSubset
    split: str
    format: str

    def records(self, selection: Selection) -> Iterator[Record]:
        options: dict[str, Any] = {}
        if self.format == "csv":
            # Keeps pandas from guessing types and nulls.
            options = {"converters": dict.fromkeys(range(_MAX_CSV_COLUMNS), str), "na_filter": False}
        origin = f"hf://datasets/{self.subset.repo}@{self.subset.commit[:8]}, split {self.split}"
        with opened_builder(self.subset, **options) as builder:
            stream = builder.as_streaming_dataset(self.split)
            if stream.column_names:
                stream = stream.select_columns(selection.needed_columns(stream.column_names))
            with iterating(stream) as records:
                for row, record in enumerate(records, 1):
                    yield without_padding(record), origin, row


Piece = ParquetPiece | FilePiece | StreamedPiece


def pieces_of(subset: HubSubset, split: str, layout: HubLayout, table: TableSettings) -> list[Piece]:
    kind = layout["format"]
    options = layout["options"]
    if table != TableSettings() and kind != "csv":
        raise ConfigError(f"columns and quoting apply to CSV and TSV files, but {subset.repo} holds {kind}.")
    files = [HubFile(subset.repo, subset.commit, path, size) for path, size in layout["splits"][split]]
    if kind == "parquet" and not options and not any(file.path.lower().endswith(".zip") for file in files):
        counts = [max(1, -(-file.size // PIECE_BYTES)) for file in files]
        return [
            ParquetPiece(file, index, count)
            for file, count in zip(files, counts, strict=True)
            for index in range(count)
        ]
    # The CSV parser finds the usual delimiters by itself.
    plain_csv = kind == "csv" and all(
        name == "encoding" or (name in ("sep", "delimiter") and value in (",", ";", "\t", "|"))
        for name, value in options.items()
    )
    if plain_csv or table != TableSettings() or kind in ("json", "text", "arrow"):
        return [FilePiece(file, kind, options, table) for file in files]
    return [StreamedPiece(subset, split, kind)]
