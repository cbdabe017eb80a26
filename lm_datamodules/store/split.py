"""A split's tokens, and the interface that makes them from text, token files or one of our stores."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from lm_datamodules.files.memo import digest
from lm_datamodules.ragged import Ints
from lm_datamodules.settings import CorpusSettings
from lm_datamodules.sources.base import BaseSource
from lm_datamodules.store.folders import Cache
from lm_datamodules.store.parts import Holdout
from lm_datamodules.store.reader import Store
from lm_datamodules.store.row_file import ROWS_SUFFIX
from lm_datamodules.token_files.stream import TokenStream
from lm_datamodules.tokenization.base import Tokenizer

SplitName = Literal["train", "val", "test"]
_DECODED_RUN = 2**16
_DECODED_RUNS = 32
_GROUP_TOKENS = 2**22


@dataclass(frozen=True)
class Split:
    """A corpus's training, validation or test tokens.

    Attributes:
        stream: The tokens.
        identity: All that decides them, and their number. A resume compares it with the checkpoint's.
        description: The source, for messages.
        tokenizer: The tokenizer that they belong to.
        store: The store whose index describes them. None for token files, and for a store's held-out tail.
        is_outdated: An earlier release misread the source, and a checkpoint still needs those tokens.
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
        """The documents' borders, in blocks: the first one's start, then each one's end.

        The last document ends with the stream, even if that cuts it.
        """
        stream = self.stream
        start = 0
        groups = range(0, stream.tokens, _GROUP_TOKENS)
        by_group = (stream.document_ends(first, first + _GROUP_TOKENS) for first in groups)
        for ends in chain(self.store.ends() if self.store else by_group, [np.array([stream.tokens])]):
            inside = np.minimum(ends[: ends.searchsorted(stream.tokens) + 1], stream.tokens)
            if not len(inside):
                continue
            yield np.append(start, inside)
            start = int(inside[-1])
            if start == stream.tokens:
                return


@dataclass(frozen=True)
class SplitSpec:
    """What a source is wanted for: as which split of which corpus, and with how much of it held out.

    `checkpoint_stores` holds the keys of the stores that a checkpoint needs as they are.
    """

    split: SplitName
    val_fraction: float
    settings: CorpusSettings
    tokenizer: Tokenizer
    cache: Cache
    checkpoint_stores: frozenset[str] = frozenset()

    @property
    def holdout(self) -> Holdout:
        return Holdout(
            self.val_fraction, spread=bool(self.val_fraction) and self.settings.holdout == "spread"
        )


class SplitBuilder(Protocol):
    """Turns one source into splits. There is one for text, one for token files and one for a store."""

    @property
    def source(self) -> BaseSource: ...

    def prepare(self, spec: SplitSpec, executor: Executor | None, local_copy: bool) -> None:
        """Put into the cache what `open` needs. Without `local_copy`, nothing is downloaded."""

    def open(self, spec: SplitSpec) -> dict[SplitName, Split]:
        """The split that `spec` names, and the validation split if some is held out."""


def store_key(identity: dict[str, Any]) -> str:
    """The key of the store behind a split's `identity`."""
    return digest({name: value for name, value in identity.items() if name != "tokens"})
