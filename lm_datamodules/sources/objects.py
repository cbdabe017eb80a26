"""Documents from Python objects: iterables, and data sets of the `datasets` library."""

import gc
import os
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from lm_datamodules.errors import ConfigError, SourceError, printable
from lm_datamodules.files.memo import digest
from lm_datamodules.files.writing import writable_folder, writing_to
from lm_datamodules.sources.base import Source
from lm_datamodules.sources.formats.arrow_values import as_written
from lm_datamodules.sources.tools import without_padding

# Part of the store format: a half-built store reuses its pieces by number.
PIECE_ROWS = 50_000


def is_dataset(value: object, *kinds: str) -> bool:
    """Whether `value` is of one of these classes of `datasets`, which isn't imported to find out."""
    module = sys.modules.get("datasets")
    return isinstance(value, tuple(getattr(module, kind) for kind in kinds if hasattr(module, kind)))


class IterableSource(Source):
    """Texts, records or chats from Python.

    Args:
        texts: A list or any other iterable, or a function that returns one. A generator, even an endless
            one, is copied to disk as far as it is read, so that it can be read again.
        cache_key: Names the data in the cache. Change it whenever the data changes: nothing else will
            cause it to be read again.
    """

    def __init__(
        self, texts: Iterable[Any] | Callable[[], Iterable[Any]], *, cache_key: str, **settings: Any
    ) -> None:
        super().__init__(cache_key=cache_key, **settings)
        if isinstance(texts, str | bytes | Mapping | set | frozenset) or not (
            isinstance(texts, Iterable) or callable(texts)
        ):
            raise ConfigError(
                f"texts must give texts or records in a fixed order, which a {type(texts).__name__} doesn't."
            )
        if hasattr(texts, "columns") and hasattr(texts, "iloc"):
            raise ConfigError('A DataFrame yields its column names. Pass frame.to_dict("records") instead.')
        self.cache_key = cache_key
        self._texts = _Spool(texts) if isinstance(texts, Iterator) else texts

    def attach(self, cache_dir: Path, refresh: bool = False) -> None:
        super().attach(cache_dir, refresh)
        if isinstance(self._texts, _Spool):
            self._texts.folder = self._memo.folder

    def fingerprint(self) -> str:
        return digest(["iterable", self.cache_key])

    def _own_settings(self) -> dict[str, Any]:
        return {"cache_key": None}  # It is in the fingerprint.

    def read(self, piece: None) -> Iterable[Any]:
        return self._texts if isinstance(self._texts, Iterable) else self._texts()

    def describe(self) -> str:
        return printable(f"iterable {self.cache_key!r}")


class _Spool:
    """Makes an iterator repeatable, by keeping what it has yielded in a private, nameless file."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.folder: Path | None = None
        self._items = items
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._file: BinaryIO | None = None
        self._size = 0
        self._finished = False
        self._failure: str | None = None

    def __reduce__(self) -> Any:
        raise TypeError(
            "An IterableSource over a generator can't be sent to another process. "
            "Pass the generator's function instead, uncalled."
        )

    def __iter__(self) -> Iterator[Any]:
        position = 0
        while True:
            with self._lock:
                if position == self._size and not self._extend():
                    return
                assert self._file is not None
                self._file.seek(position)
                item = pickle.load(self._file)
                position = self._file.tell()
            yield item

    def _extend(self) -> bool:
        if self._finished:
            return False
        if self._owner not in (None, os.getpid()):
            raise SourceError("A generator can't be read by two processes. Pass its function, uncalled.")
        if self._failure is not None:
            raise SourceError(f"The generator failed earlier ({self._failure}), so make a new source.")
        try:
            item = next(self._items)
            with writing_to(self.folder):
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=writable_folder(self.folder))  # noqa: SIM115
                    self._owner = os.getpid()
                    weakref.finalize(self, self._file.close)
                self._file.seek(self._size)
                pickle.dump(item, self._file)
                self._file.flush()
            self._size = self._file.tell()
        except StopIteration:
            self._finished = True
        except BaseException as error:
            # A generator that has raised looks finished, and would pass for a shorter corpus.
            self._failure = type(error).__name__
            raise
        return not self._finished


class DatasetSource(Source):
    """A `datasets.Dataset` or `datasets.IterableDataset`.

    Args:
        dataset: One split of a data set.
        cache_key: Names the data in the cache; change it whenever the data changes. Unset, a `Dataset`
            is known by its own fingerprint, and an `IterableDataset` by a hash of how it was defined.
    """

    def __init__(self, dataset: Any, *, cache_key: str | None = None, **settings: Any) -> None:
        super().__init__(cache_key=cache_key, **settings)
        if is_dataset(dataset, "DatasetDict", "IterableDatasetDict"):
            raise ConfigError(f"This data set has the splits {list(dataset)}. Pass one, as in dataset[NAME].")
        if not is_dataset(dataset, "Dataset", "IterableDataset"):
            raise ConfigError(
                f"dataset must be a datasets.Dataset or IterableDataset, not a {type(dataset).__name__}. "
                "For other iterables, use IterableSource."
            )
        self.dataset = dataset
        self.cache_key = cache_key
        self._fingerprint: str | None = None

    def fingerprint(self) -> str:
        # Kept across attach(): reading an IterableDataset can change what it pickles to.
        if self._fingerprint is None:
            self._fingerprint = digest(["dataset", self.cache_key or self._own_key()])
        return self._fingerprint

    def _own_key(self) -> object:
        from datasets.fingerprint import Hasher

        is_table = is_dataset(self.dataset, "Dataset")
        try:
            if is_table:
                transform = self.dataset.format["format_kwargs"].get("transform")
                return [self.dataset._fingerprint, transform and Hasher.hash(transform)]
            # Left out: a cache of open file systems, access tokens, and how far it has been read.
            passing = ("hffs_cache", "_token_per_repo_id", "_state_dict")
            state = {key: value for key, value in vars(self.dataset).items() if not key.endswith(passing)}
            return Hasher.hash([state, getattr(self.dataset, "_starting_state_dict", None)])
        except Exception as error:  # Pickling a user's function can raise anything.
            raise SourceError(
                f"This data set can't be hashed ({error}). Use DatasetSource(dataset, cache_key=...)."
            ) from error

    def pieces(self) -> list[int]:
        return list(range(0, len(self.dataset), PIECE_ROWS)) if is_dataset(self.dataset, "Dataset") else [0]

    def read(self, piece: int) -> Iterator[Mapping[str, Any]]:
        dataset = self.dataset
        if not is_dataset(dataset, "Dataset"):
            try:
                if "Json(" in repr(dataset.features):  # As Arrow, for the reason below.
                    for batch in dataset.with_format("arrow").iter(256):
                        yield from as_written(batch)
                else:
                    yield from map(without_padding, dataset.with_format(None))
            finally:
                # A half-read Parquet stream that lives until exit aborts the interpreter (arrow#45214).
                gc.collect()
            return
        is_custom = dataset.format["type"] == "custom"
        if not is_custom:
            # As Arrow, since `datasets` would decode the answer "1.50" in a column of JSON to a number.
            dataset = dataset.with_format("arrow", self._selection().needed_columns(dataset.column_names))
        stop = min(piece + PIECE_ROWS, len(dataset))
        for start in range(piece, stop, 256):
            batch = dataset[start : min(start + 256, stop)]
            if is_custom:
                yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
            else:
                yield from as_written(batch)

    def describe(self) -> str:
        name = self.cache_key or self.dataset.info.dataset_name
        return printable(type(self.dataset).__name__ + (f" {name!r}" if name else ""))

    def _own_settings(self) -> dict[str, Any]:
        return {"cache_key": None}  # It is in the fingerprint.

    def _layout(self) -> object:
        return PIECE_ROWS

    def _origin(self, piece: int) -> str:
        return self.describe()

    def _first_line(self, piece: int) -> int:
        return piece + 1
