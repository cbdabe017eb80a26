"""Documents streamed from a data set on the Hugging Face Hub."""

import copy
import posixpath
import re
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lm_datamodules.errors import ConfigError, SourceError, list_some, printable
from lm_datamodules.files.memo import digest
from lm_datamodules.files.names import redact
from lm_datamodules.sources.formats.csv import TableSettings, checked_table
from lm_datamodules.sources.formats.parser import PARSER_VERSION
from lm_datamodules.sources.hub import pieces as hub_pieces
from lm_datamodules.sources.hub.client import HubFile
from lm_datamodules.sources.hub.layout import HubLayout, find_layout
from lm_datamodules.sources.hub.pieces import ParquetPiece, Piece
from lm_datamodules.sources.hub.pins import Pin
from lm_datamodules.sources.hub.subset import (
    DataFiles,
    HubSubset,
    checked_data_dir,
    checked_data_files,
    patterns_of,
)
from lm_datamodules.sources.parsed import ParsedSource
from lm_datamodules.sources.records import RecordReader
from lm_datamodules.sources.splits import held_out_names, mixed_splits


class HubSource(ParsedSource):
    """A data set on the Hugging Face Hub, streamed at one commit. No code from the repository is run.

    The first commit resolved is recorded in the cache, and used until `lightning prepare --refresh`.

    Args:
        repo: The data set's id, as "owner/name".
        config: Its configuration, or subset. Unset, it is the default one.
        split: The split to read.
        val_split: A split to validate on, instead of holding out part of `split`.
        test_split: A split to test on. `fraction_range` and `max_docs` apply to neither of these two.
        revision: A branch, a tag or a commit. Unset, it is "main".
        data_dir: Read this folder of the repository alone. Its splits are told from the files' names.
        data_files: The files to read, within `data_dir`: a path, a glob or a list of them, which make up the
            split "train", or a mapping of split names to those.
        columns: The names of the columns of CSV or TSV files that have no header.
        quoting: Whether double quotes in CSV or TSV files enclose fields, or are just text.
    """

    # Declared, so that `cache_state` can tell them from a subclass's own.
    repo: str
    config: str | None
    split: str
    val_split: str | None
    test_split: str | None
    revision: str | None
    data_dir: str | None
    data_files: DataFiles | None
    _pin: Pin
    _owns_pin: bool
    _layouts: dict[str, HubLayout]
    _table = TableSettings()
    # For a subclass that reads other files than the card names.
    _data_files: str | None = None

    def __init__(
        self,
        repo: str,
        *,
        config: str | None = None,
        split: str = "train",
        val_split: str | None = None,
        test_split: str | None = None,
        revision: str | None = None,
        data_dir: str | None = None,
        data_files: DataFiles | None = None,
        columns: list[str] | None = None,
        quoting: bool | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        if not isinstance(repo, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII):
            raise ConfigError(
                f'repo must be a Hub id with its owner, as in "owner/name", not {redact(repr(repo))}.'
            )
        for name, value in (("config", config), ("revision", revision)):
            if value is not None and (not isinstance(value, str) or not value):
                raise ConfigError(f"{name} must be a string that isn't empty, not {value!r}.")
        for name, value in (("split", split), ("val_split", val_split), ("test_split", test_split)):
            if value is None and name != "split":
                continue
            if not isinstance(value, str) or not re.fullmatch(r"[\w.-]+", value):
                raise ConfigError(
                    f"{name} must be the name of one split, not {value!r}. "
                    "For a part of a split, set fraction_range or max_docs."
                )
            if name != "split" and value == split:
                raise ConfigError(
                    f"{name} is {value!r}, the split that is trained on. Name another, or none."
                )
        self.repo = repo
        self.config = config
        self.split = split
        self.val_split = val_split
        self.test_split = test_split
        self.revision = revision
        self.data_dir = checked_data_dir(data_dir)
        self.data_files = checked_data_files(data_files)
        if self.data_files is not None:
            named = self.data_files if isinstance(self.data_files, dict) else ["train"]
            if lacking := [name for name in (split, val_split, test_split) if name and name not in named]:
                raise ConfigError(
                    f"data_files has no files for the split {lacking[0]!r}, only for {list_some(named)}. "
                    f'Give them by split, as in {{"{lacking[0]}": "data/{lacking[0]}-*"}}.'
                )
        self._table = checked_table(columns, quoting)
        self._pin = Pin(repo, revision or "main")
        self._owns_pin = True
        self._layouts = {}

    def attach(self, cache_dir: Path, refresh: bool = False) -> None:
        super().attach(cache_dir, refresh)
        # A validation split that refreshed for itself could end up on a later commit than its source.
        if self._owns_pin or self._pin.path is None:
            self._pin.attach(Path(cache_dir) / "inputs", refresh)
        self._layouts = {}

    def fingerprint(self) -> str:
        part = self._data_files or f"{self.config or ''}/{self.split}"
        if self.data_dir or self.data_files:
            part += f"/{digest([self.data_dir, patterns_of(self.data_files, self.split)])}"
        return f"hub:{self.repo}@{self._pin.commit()}/{part}"

    def contents(self) -> frozenset[str]:
        # Without the commit: two versions of a file are likely to share text.
        return frozenset(f"hub:{self.repo}/{path}" for path, _ in self._found_layout()["splits"][self.split])

    def pieces(self) -> list[Piece]:
        if "guessed" not in self._found_layout():
            # An early cache may name the wrong reader. Only reading, which needs the Hub anyway, looks again.
            subset = self._subset()
            self._layouts[subset.commit] = layout = find_layout(subset)
            self._memo.remember("hub-layout", subset.key, layout)
        return hub_pieces.pieces_of(self._subset(), self.split, self._found_layout(), self._table)

    def describe(self) -> str:
        version = (self._pin.known() or "")[:8] or self._pin.revision
        first, *more = patterns_of(self.data_files, self.split) or [""]
        place = posixpath.join(self.data_dir or "", first) + (f" and {len(more):,} more" if more else "")
        part = self._data_files or ", ".join(filter(None, (self.config, place, self.split)))
        return printable(f"{self.repo}@{version} ({part})")

    def own_split(self, split: Literal["val", "test"]) -> "HubSource | None":
        name = self.val_split if split == "val" else self.test_split
        if name is None:
            return None
        other = copy.copy(self)
        other.split = name
        other._owns_pin = False
        other.val_split = other.test_split = other.fraction_range = other.max_docs = None
        return other

    def branch(self) -> str:
        return f"{self.repo}@{self._pin.revision}"

    def pin(self) -> str:
        return self._pin.commit()

    def adopt(self, pin: Any) -> None:
        self._pin.adopt(pin)

    def _parsed(self, piece: Piece) -> RecordReader:
        return partial(piece.records, self._selection())

    def _own_settings(self) -> dict[str, Any]:
        return self._table.identity()

    def _layout(self) -> object:
        return [hub_pieces.PIECE_BYTES, PARSER_VERSION, *self._named_columns()]

    def _record_counts(self, pieces: list[RecordReader]) -> list[int]:
        """Parquet's footers have them, which spares `fraction_range` a download of everything."""
        parquet = [piece for piece in self.pieces() if isinstance(piece, ParquetPiece)]
        if not parquet or not self._reads_as_parsed:
            return super()._record_counts(pieces)
        rows: dict[HubFile, list[int]] = {}
        for piece in parquet:
            if piece.index == 0:
                rows[piece.file] = self._memo.get("row-groups", piece.file.content, piece.group_rows)
        return [sum(rows[piece.file][piece.groups(len(rows[piece.file]))]) for piece in parquet]

    def _subset(self) -> HubSubset:
        files = self.data_files or self._data_files
        return HubSubset(self.repo, self._pin.commit(), self.config, files, self.data_dir)

    def _unchecked_layout(self) -> HubLayout:
        subset = self._subset()
        if (commit := subset.commit) not in self._layouts:
            self._layouts[commit] = self._memo.get("hub-layout", subset.key, partial(find_layout, subset))
        return self._layouts[commit]

    def _found_layout(self) -> HubLayout:
        layout = self._unchecked_layout()
        # All three now, so that a wrong name doesn't wait until the training split is tokenized.
        for name in (self.split, self.val_split, self.test_split):
            if name is not None and name not in layout["splits"]:
                raise SourceError(
                    f"{self.repo} has no split {name!r} at {self._pin.commit()[:8]}. It has "
                    f"{list_some(layout['splits'])}. If it is newer, run `lightning prepare --refresh`."
                )
        self._check_files([path for path, _ in layout["splits"][self.split]], layout.get("guessed", False))
        return layout

    def _check_files(self, paths: list[str], is_guessed: bool) -> None:
        """Unless the card or a list names them, a split's files must not be several corpora or splits."""
        remedy = "To join them all, or to resume a run that did, give data_files a list of paths or globs"
        folders = sorted({posixpath.dirname(path) or "." for path in paths})
        if is_guessed and len(folders) > 1:
            raise SourceError(
                printable(
                    f"The card of {self.repo} doesn't say which files to read, so {len(folders):,} folders "
                    f"would be read as the one split {self.split!r}: {list_some(folders, 8)}. Choose one "
                    f"with data_dir. {remedy}: [{list_some(paths, 4)}]."
                )
            )
        given = self.data_files.get(self.split) if isinstance(self.data_files, dict) else self.data_files
        is_by_name = is_guessed or isinstance(given, str) or (self.data_dir and given is None)
        if is_by_name and (held_out := held_out_names(paths, is_trained=self.split == "train")):
            remedy = f"Give each split its own files in data_files. {remedy}."
            raise mixed_splits(self.describe(), paths, held_out, remedy)
