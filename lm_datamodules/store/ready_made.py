"""Tokens that are read in place: other tools' files, ids from Python, or a store given as a source."""

import math
import warnings
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from lm_datamodules.errors import ConfigError, LMDataWarning, StoreError
from lm_datamodules.sources.tokens import TokenSource
from lm_datamodules.store.folders import LocalFolder
from lm_datamodules.store.manifest import Need, load_manifest
from lm_datamodules.store.reader import Store
from lm_datamodules.store.supply import Split, SplitName, Supply, Terms
from lm_datamodules.token_files.stream import TokenStream
from lm_datamodules.values import exact


@dataclass(frozen=True)
class TokenSupply(Supply):
    source: TokenSource

    def prepare(self, terms: Terms, executor: Executor | None, local_copy: bool) -> None:
        if local_copy:
            self.source.token_files(terms.tokenizer.vocab_size)

    def open(self, terms: Terms) -> dict[SplitName, Split]:
        tokenizer = terms.tokenizer
        eos_id = tokenizer.eos_id if tokenizer.has_eos else None
        stream = TokenStream(self.source.token_files(tokenizer.vocab_size), eos_id)
        return _with_tail_held_out(terms, stream, self.identity(), self.source.describe(), None)

    def identity(self) -> dict[str, Any]:
        return self.source.identity()

    def contents(self) -> frozenset[str]:
        return self.source.contents()


@dataclass(frozen=True)
class StoreSupply(Supply):
    folder: LocalFolder

    def prepare(self, terms: Terms, executor: Executor | None, local_copy: bool) -> None:
        """It is ready as it lies."""

    def open(self, terms: Terms) -> dict[SplitName, Split]:
        folder, manifest = self.folder, load_manifest(self.folder)
        if manifest is None or not manifest.tokens or manifest.damaged(folder.sizes()):
            raise StoreError(f"The store in {folder} is damaged or empty. Copy it again, or rebuild it.")
        if manifest.recipe["tokenizer"] != terms.tokenizer.fingerprint:
            raise ConfigError(
                f"the store in {folder} was made with another tokenizer "
                f"({manifest.about.get('tokenizer') or 'a loaded object'}). Set `tokenizer` to that one."
            )
        # A held-out tail is the end of what is stored so far, so it moves if the store is extended.
        budget = terms.settings.max_tokens if terms.split == "train" and not terms.val_fraction else None
        if not manifest.complete and (budget is None or budget > manifest.tokens):
            warnings.warn(
                f"The store in {folder} holds only the first {manifest.tokens:,} tokens of its source.",
                LMDataWarning,
                stacklevel=1,
            )
        store = Store(folder, Need() if manifest.complete else Need(tokens=manifest.tokens))
        return _with_tail_held_out(terms, store.stream, store.manifest.recipe, str(folder), store)

    def identity(self) -> dict[str, Any]:
        return {"store": str(self.folder.path.resolve())}

    def contents(self) -> frozenset[str]:
        return frozenset(self.identity().values())


def _with_tail_held_out(
    terms: Terms, stream: TokenStream, source: dict[str, Any], about: str, store: Store | None
) -> dict[SplitName, Split]:
    parts = {terms.split: stream}
    if terms.split == "train":
        cut = stream.tokens - math.ceil(stream.tokens * exact(terms.val_fraction))
        parts = {"train": stream.part(0, min(cut, terms.settings.max_tokens or cut))}
        if terms.val_fraction:
            parts["val"] = stream.part(cut, stream.tokens)
    recipe = {"source": source, "val_fraction": terms.val_fraction}
    return {
        # The store's index counts from its own start, which a held-out tail doesn't share.
        name: terms.opened(part, recipe | {"side": name}, about, store if name == terms.split else None)
        for name, part in parts.items()
    }
