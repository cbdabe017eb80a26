"""One interface to where a corpus's tokens come from: text, token files, or one of our own stores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lm_datamodules.errors import ConfigError
from lm_datamodules.files.memo import digest
from lm_datamodules.ragged import Ints
from lm_datamodules.settings import CorpusSettings
from lm_datamodules.store.folders import Cache
from lm_datamodules.store.reader import Store
from lm_datamodules.store.row_file import ROWS_SUFFIX
from lm_datamodules.token_files.stream import TokenStream
from lm_datamodules.tokenization.base import Tokenizer

SplitName = Literal["train", "val", "test"]
_DECODED_RUN, _DECODED_RUNS = 2**16, 32
_GROUP_TOKENS = 2**22


@dataclass(frozen=True)
class Split:
    """A corpus's training, validation or test tokens. `store` is None for ready-made token files.

    `is_outdated` if an earlier release read the source wrongly, and a checkpoint still needs those tokens.
    """

    stream: TokenStream
    identity: dict[str, Any]
    description: str
    tokenizer: Tokenizer
    store: Store | None = None
    is_outdated: bool = False

    @cached_property
    def tokens_per_byte(self) -> float:
        tokens = self.stream.tokens
        if self.store is not None and self.store.stream is self.stream:
            size = sum(int(sizes.sum()) for sizes in self.store.columns("bytes"))
        else:  # Ready-made tokens come with no text, so decode them: a large set in evenly spread runs.
            starts = range(0, tokens, max(_DECODED_RUN, -(-tokens // _DECODED_RUNS)))
            runs = [self.stream.read(start, start + _DECODED_RUN) for start in starts]
            special = list(self.tokenizer.special_tokens.values())
            size = sum(len(self.tokenizer.decode(run[~np.isin(run, special)]).encode()) for run in runs)
            tokens = sum(map(len, runs))
        return tokens / size if size else math.nan

    def table_path(self, cache: Cache, *key: object, after: Sequence[object] = ()) -> Path:
        """Where a table of its documents lies: in its store, if that is one of this cache."""
        in_cache = self.store is not None and self.store.folder.path.parent == cache.mirror.path
        folder = self.store.folder.path if self.store and in_cache else cache.tables.path
        # Without an index of their own, the tokenizer's EOS decides where documents end.
        marks = [self.tokenizer.fingerprint, self.stream.eos_id] if self.stream.needs_eos else []
        return folder / f"{digest([self.identity, *key, *marks, *after])}{ROWS_SUFFIX}"

    def document_bounds(self) -> Iterator[Ints]:
        """Some documents at a time: where the first starts, and where each ends. The last may be cut."""
        stream, start = self.stream, 0
        groups = range(0, stream.tokens, _GROUP_TOKENS)
        by_group = (stream.document_ends(first, first + _GROUP_TOKENS) for first in groups)
        for ends in chain(self.store.ends() if self.store else by_group, [np.array([stream.tokens])]):
            if len(ends := np.minimum(ends[: ends.searchsorted(stream.tokens) + 1], stream.tokens)):
                yield np.append(start, ends)
                if (start := int(ends[-1])) == stream.tokens:
                    return


@dataclass(frozen=True)
class Terms:
    """What a supply is used for: as which split of which corpus, and with how much of it held out.

    `kept` holds the keys of the stores that a checkpoint needs as they are.
    """

    split: SplitName
    val_fraction: float
    settings: CorpusSettings
    tokenizer: Tokenizer
    cache: Cache
    kept: frozenset[str] = frozenset()

    def opened(self, stream: TokenStream, recipe: dict[str, Any], about: str, store: Store | None) -> Split:
        return Split(stream, {**recipe, "tokens": stream.tokens}, about, self.tokenizer, store)


def store_key(identity: dict[str, Any]) -> str:
    """The key of the store behind a split's `identity`."""
    return digest({name: value for name, value in identity.items() if name != "tokens"})


class Supply(ABC):
    """The defaults are those of ready-made tokens."""

    @abstractmethod
    def prepare(self, terms: Terms, executor: Executor | None, local_copy: bool) -> None:
        """Put into the cache what `open` needs. Without `local_copy`, nothing is downloaded."""

    @abstractmethod
    def open(self, terms: Terms) -> dict[SplitName, Split]:
        """Its split, and the validation split if some is held out."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """All that decides its content."""

    @abstractmethod
    def contents(self) -> frozenset[str]:
        """Ids of the underlying data. Supplies that share one share text."""

    @property
    def is_whole(self) -> bool:
        """Whether all of `contents` is used."""
        return True

    def holdout_clash(self, other: "Supply") -> str | None:
        """Why a supply with some of the same contents would hold out other text, if it would."""
        if self.identity() == other.identity():
            return None
        return (
            "in part, and each holds out the end of its own token files, which the other may train on. "
            "Give both the same files, or a `val_source`."
        )

    def own_split(self, split: Literal["val", "test"]) -> "Supply | None":
        return None

    def branch(self) -> str | None:
        """The name of a moving version that `pin` fixes."""
        return None

    def pin(self) -> Any:
        """What other ranks must `adopt` to see the same data, as JSON."""
        return None

    def adopt(self, pin: Any) -> None:  # noqa: B027
        """Take on rank 0's `pin()`."""

    def training_texts(self, terms: Terms) -> Iterator[str]:
        raise ConfigError("its source is ready-made tokens, which have no text. Leave it out.")

    def training_scores(self, terms: Terms, split: Split, column: str) -> Iterator[float]:
        """The number in `column` for each of the split's documents, or NaN for a record that is skipped."""
        raise ConfigError(
            f"its source is ready-made tokens, which have no column {column!r}. Set `order_by` to `length` "
            "or `compression`, or give the records as the source."
        )
