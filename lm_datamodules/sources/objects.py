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
from lm_datamodules.sources.hashing import Hasher
from lm_datamodules.sources.tools import without_padding

# Part of the store format: a half-built store reuses its pieces by number.
PIECE_ROWS = 50_000
_HASHED_ROWS = 256
_INNER_STEP = ("_ex_iterable", "ex_iterable")


def is_dataset(value: object, *kinds: str) -> bool:
    """Whether `value` is of one of these classes of `datasets`, which isn't imported to find out."""
    module = sys.modules.get("datasets")
    return isinstance(value, tuple(getattr(module, kind) for kind in kinds if hasattr(module, kind)))


class IterableSource(Source):
    """Texts, records or chats from Python.

    Args:
        texts: A list or any other iterable, or a function that returns one. A generator, even an endless
            one, is copied to disk as far as it is read, so that it can be read again.
        cache_key: Names the data in the cache. A list or an array is known by its content, and needs none.
            Anything else does: change it whenever the data changes.
    """

    cache_key: str | None
    _texts: Any
    _content: str | None = None

    def __init__(
        self,
        texts: Iterable[Any] | Callable[[], Iterable[Any]],
        *,
        cache_key: str | None = None,
        **settings: Any,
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
        if cache_key is None and not self._is_list:
            raise ConfigError(
                f"The cache can't tell when the texts of a {type(texts).__name__} change. Give it a "
                'cache_key, such as "notes-v1", and change that whenever they do. A list needs none.'
            )

    def attach(self, cache_dir: Path, refresh: bool = False) -> None:
        super().attach(cache_dir, refresh)
        if isinstance(self._texts, _Spool):
            self._texts.folder = self._memo.folder
        if self._is_list:  # It may have been edited.
            self._content = None
        self._content_hash()

    def fingerprint(self) -> str:
        return digest(["iterable", self.cache_key or self._content_hash()])

    def contents(self) -> frozenset[str]:
        return frozenset(f"{name} {self._content_hash()}" for name in super().contents())

    def read(self, piece: None) -> Iterable[Any]:
        texts: Iterable[Any] = self._texts if isinstance(self._texts, Iterable) else self._texts()
        return texts

    def describe(self) -> str:
        if self.cache_key is None:
            return f"a list of {len(self._texts):,}"
        return printable(f"iterable {self.cache_key!r}")

    def _own_settings(self) -> dict[str, Any]:
        return {"cache_key": None, "content": self._content_hash()}  # The key is in the fingerprint.

    @property
    def _is_list(self) -> bool:
        return isinstance(self._texts, list | tuple) or hasattr(self._texts, "__array__")

    def _content_hash(self) -> str | None:
        """Of a list's items, or a function's code. An iterator shows neither without being used up."""
        if self._content is None and not isinstance(self._texts, _Spool):
            hasher = Hasher("IterableSource", is_keyed=self.cache_key is not None)
            self._content = (
                hasher.of_value(list(self._texts)) if self._is_list else hasher.of_code(self._texts)
            )
        return self._content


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
            is known by its own fingerprint, and an `IterableDataset` by a hash of how it was defined. One
            that comes from a generator needs a key.
    """

    dataset: Any
    cache_key: str | None
    _fingerprint: str | None = None
    _content: list[str] | None = None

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
        if cache_key is None and any(map(_is_generator, _steps(dataset))):
            raise ConfigError(
                "This data set comes from a generator, so the cache can't tell when its text changes. Give "
                'it as DatasetSource(dataset, cache_key="v1"), and change the key whenever the text does.'
            )

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            self._fingerprint = digest(["dataset", self.cache_key or definition_hash(self.dataset)])
        return self._fingerprint

    def pieces(self) -> list[int]:
        return list(range(0, len(self.dataset), PIECE_ROWS)) if is_dataset(self.dataset, "Dataset") else [0]

    def read(self, piece: int) -> Iterator[Mapping[str, Any]]:
        dataset = self.dataset
        if not is_dataset(dataset, "Dataset"):
            try:
                if "Json(" in repr(dataset.features):  # As Arrow, for the reason below.
                    for batch in _copied(dataset).with_format("arrow").iter(256):
                        yield from as_written(batch)
                else:
                    yield from map(without_padding, _copied(dataset).with_format(None))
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
        return {"cache_key": None, "content": self._content_hashes()}  # The key is in the fingerprint.

    def _content_hashes(self) -> list[str]:
        """Of some rows and of the user's functions, since `datasets` knows an importable one only by name."""
        if self._content is None:
            dataset = self.dataset
            hasher = Hasher("The data set", is_keyed=True)
            if is_dataset(dataset, "Dataset"):
                rows = list(range(0, len(dataset), len(dataset) // _HASHED_ROWS + 1))
                self._content = [
                    hasher.of_value([len(dataset), dataset.with_format("arrow")[rows].to_pylist()])
                ]
                functions = [dataset.format["format_kwargs"].get("transform")]
            else:
                self._content = []
                functions = list(map(_function_of, _steps(dataset)))
            self._content += map(hasher.of_code, filter(None, functions))
        return self._content

    def _layout(self) -> object:
        return PIECE_ROWS

    def _origin(self, piece: int) -> str:
        return self.describe()

    def _first_line(self, piece: int) -> int:
        return piece + 1


def definition_hash(dataset: Any) -> object:
    """What `datasets` knows a data set by."""
    from datasets import fingerprint

    try:
        if is_dataset(dataset, "Dataset"):
            transform = dataset.format["format_kwargs"].get("transform")
            return [dataset._fingerprint, transform and fingerprint.Hasher.hash(transform)]
        # Left out: a cache of open file systems, access tokens, and how far it has been read.
        passing = ("hffs_cache", "_token_per_repo_id", "_state_dict")
        state = {key: value for key, value in vars(dataset).items() if not key.endswith(passing)}
        return fingerprint.Hasher.hash([state, getattr(dataset, "_starting_state_dict", None)])
    except Exception as error:  # Pickling a user's function can raise anything.
        raise SourceError(
            f"This data set can't be hashed ({error}). Use DatasetSource(dataset, cache_key=...)."
        ) from error


def _steps(value: Any) -> Iterator[Any]:
    """All that an `IterableDataset` is made of: each `map`, `filter` and so on, down to its readers."""
    inner = [getattr(value, name, None) for name in _INNER_STEP]
    for step in filter(None, [*inner, *getattr(value, "ex_iterables", ())]):
        yield step
        yield from _steps(step)


def _copied(value: Any) -> Any:
    """An `IterableDataset` to read. Its steps note how far they have got, which would change its hash."""
    twin = object.__new__(type(value))  # `copy` would share the data set's own attributes.
    vars(twin).update(vars(value))
    for name in vars(value).keys() & _INNER_STEP:
        setattr(twin, name, _copied(getattr(value, name)))
    if hasattr(value, "ex_iterables"):
        twin.ex_iterables = list(map(_copied, value.ex_iterables))
    return twin


def _builder_config(step: Any) -> Any:
    builder = getattr(getattr(step, "generate_examples_fn", None), "__self__", None)
    return getattr(builder, "config", None)


def _is_generator(step: Any) -> bool:
    return hasattr(_builder_config(step), "generator")


def _function_of(step: Any) -> object:
    return _builder_config(step).generator if _is_generator(step) else getattr(step, "function", None)
