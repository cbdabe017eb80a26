"""One corpus's sources as token streams: prepare them, then open them."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lm_datamodules.errors import ConfigError, SourceError, naming
from lm_datamodules.files.memo import Memo
from lm_datamodules.settings import CorpusSettings
from lm_datamodules.sources.convert import as_source
from lm_datamodules.sources.kinds import is_token_path
from lm_datamodules.sources.tokens import TokenFileSource, TokenSource
from lm_datamodules.store.folders import Cache, LocalFolder
from lm_datamodules.store.manifest import is_store
from lm_datamodules.store.ready_made import StoreSupply, TokenSupply
from lm_datamodules.store.supply import Split, SplitName, Supply, Terms
from lm_datamodules.store.text import TextSupply
from lm_datamodules.tokenization.base import Tokenizer

# A corpus's settings, and its sources by split.
Declared = tuple[CorpusSettings, dict[SplitName, Any]]


class CorpusSupplies:
    """`given` holds the corpus's `source`, `val_source` and `test_source` by split, where they are set."""

    def __init__(
        self,
        settings: CorpusSettings,
        given: dict[SplitName, Any],
        tokenizer: Tokenizer,
        cache: Cache,
        refresh: bool = False,
    ) -> None:
        self.settings, self._tokenizer, self._cache = settings, tokenizer, cache
        self.kept: frozenset[str] = frozenset()  # The keys of the stores that a checkpoint needs as they are.
        self.given = {split: _supply_of(value, cache, refresh) for split, value in given.items()}

    def pins(self) -> dict[SplitName, Any]:
        """What other ranks must adopt to see the same data."""
        with naming(self.settings):
            return {split: supply.pin() for split, supply in self.given.items()}

    def adopt(self, pins: dict[SplitName, Any]) -> None:
        for split in self.given.keys() & pins.keys():
            self.given[split].adopt(pins[split])

    @property
    def on_branches(self) -> list[tuple[str, Supply]]:
        """The supplies that read a branch of the Hub, each after its name."""
        return [(branch, supply) for supply in self.given.values() if (branch := supply.branch())]

    @property
    def val_fraction(self) -> float:
        """The fraction held out of `source`: none if there is a validation source."""
        return 0.0 if "val" in self._supplies else float(self.settings.val_fraction)

    def prepare(self, executor: Executor | None = None, local_copy: bool = True) -> None:
        for split, supply in self._supplies.items():
            supply.prepare(self._terms(split), executor, local_copy)

    def open(self) -> dict[SplitName, Split]:
        splits: dict[SplitName, Split] = {}
        for split, supply in self._supplies.items():
            splits |= supply.open(self._terms(split))
        for name, opened in splits.items():
            if opened.stream.tokens < 2:
                raise SourceError(
                    f"its {name} split has {opened.stream.tokens} token(s), too few to predict one. "
                    "Add data, raise `val_fraction` or `max_tokens`, or set `val_fraction` to 0."
                )
        return splits

    def training_texts(self) -> Iterator[str]:
        return self.given["train"].training_texts(self._terms("train"))

    def training_scores(self, split: Split, column: str) -> Iterator[float]:
        return self.given["train"].training_scores(self._terms("train"), split, column)

    @cached_property
    def _supplies(self) -> dict[SplitName, Supply]:
        """Those given, and the training source's own splits. Lazy, because a pin may still be adopted."""
        supplies = dict(self.given)
        split: Literal["val", "test"]
        for split in ("val", "test"):
            if (
                split not in supplies
                and "train" in supplies
                and (own := self.given["train"].own_split(split))
            ):
                supplies[split] = own
        return supplies

    def _terms(self, split: SplitName) -> Terms:
        fraction = self.val_fraction if split == "train" else 0.0
        return Terms(split, fraction, self.settings, self._tokenizer, self._cache, self.kept)


def checked_sources(source: object, val_source: object, test_source: object) -> dict[SplitName, Any]:
    """Those that are set, by split. It refuses, without I/O, what can't be a source."""
    given: dict[SplitName, Any] = {"train": source, "val": val_source, "test": test_source}
    for split, value in given.items():
        if value is not None and not isinstance(value, TokenSource):
            try:
                as_source(value)
            except ConfigError as error:
                setting = "source" if split == "train" else f"{split}_source"
                raise ConfigError(f"`{setting}`: {error}") from None
    return {split: value for split, value in given.items() if value is not None}


def _supply_of(value: Any, cache: Cache, refresh: bool) -> Supply:
    """A plain path may be text, token files or one of our stores: only its content tells."""
    if isinstance(value, str | os.PathLike):
        folder = LocalFolder(Path(value).expanduser().absolute())
        if os.path.isdir(folder.path) and is_store(folder):
            return StoreSupply(folder)
    if is_token_path(value, Memo(cache.local / "inputs", refresh)):
        value = TokenFileSource(value)
    if isinstance(value, TokenSource):
        value.attach(cache.local, refresh)
        return TokenSupply(value)
    source = as_source(value)
    source.attach(cache.local, refresh)
    return TextSupply(source, cache)
