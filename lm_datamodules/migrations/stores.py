"""Chooses between a store that an earlier release filled and a corrected one.

A store that was misread is never reused in silence:

- A new run gets a corrected store, under another key. The old one stays on disk.
- A run whose checkpoint was trained on it keeps it, with a warning, so that the resume is exact.

`store_check.py` finds out whether a store was misread.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from lm_datamodules.errors import LMDataWarning, SourceError, StoreError
from lm_datamodules.files.memo import Memo
from lm_datamodules.migrations.store_check import StoreChecker, is_current
from lm_datamodules.sources.base import Source
from lm_datamodules.store.build import Target, is_ready
from lm_datamodules.store.folders import Folder
from lm_datamodules.store.manifest import READER_VERSION, load_manifest
from lm_datamodules.store.parts import TRAIN
from lm_datamodules.store.piece import Encoder
from lm_datamodules.store.split import SplitSpec

logger = logging.getLogger("lm_datamodules")


class StoreChoice(NamedTuple):
    """The stores to use.

    Attributes:
        targets: The stores, by side.
        fault: What an earlier release got wrong in the stores under the usual keys, if anything.
        is_outdated: Whether `targets` are those stores all the same, because a checkpoint needs them.
    """

    targets: dict[str, Target]
    fault: str | None = None
    is_outdated: bool = False


class StoreMigration:
    """For one source. `usual` holds the stores that its settings name, by side."""

    def __init__(self, source: Source, encoder: Encoder, spec: SplitSpec, usual: dict[str, Target]) -> None:
        self._source = source
        self._spec = spec
        self._usual = usual
        self._checker = StoreChecker(source, encoder, spec.holdout, Memo(spec.cache.local / "inputs"))

    def stores_to_open(self) -> StoreChoice:
        return self._choose([self._spec.cache.mirror])

    @contextmanager
    def stores_to_build(self) -> Iterator[dict[str, Target]]:
        """Gives the stores that the block must build, and logs what the user should know of the choice."""
        cache = self._spec.cache
        choice = self._choose(list(dict.fromkeys([cache.stores, cache.mirror])))
        if choice.is_outdated:
            self._require_whole()
            self._warn_of_keeping(choice)
        elif choice.fault:
            self._warn_of_rebuilding(choice)
        yield choice.targets
        if not choice.is_outdated and self._usual[TRAIN].key in self._spec.checkpoint_stores:
            self._warn_if_checkpoints_store_is_gone(cache.stores / choice.targets[TRAIN].key)

    def _choose(self, roots: list[Folder]) -> StoreChoice:
        """Both sides go together, so that they hold out by one rule."""
        usual = self._usual
        keys = [target.key for target in usual.values()]
        corrected = {
            side: replace(target, recipe=target.recipe | READER_VERSION) for side, target in usual.items()
        }
        for root in roots:
            folders = {side: root / target.key for side, target in usual.items()}
            try:
                fault = self._checker.fault_in(folders, keys)
            except SourceError as error:
                self._warn_of_no_check(error)
                return StoreChoice(usual)
            if fault and self._spec.checkpoint_stores.isdisjoint(keys):
                return StoreChoice(corrected, fault)
            if fault:
                return StoreChoice(usual, fault, is_outdated=True)
        # A corrected store stays in use after the misread one has been removed.
        is_removed = load_manifest(roots[0] / usual[TRAIN].key) is None
        if is_removed and load_manifest(roots[0] / corrected[TRAIN].key):
            return StoreChoice(corrected)
        return StoreChoice(usual)

    def _require_whole(self) -> None:
        for target in self._usual.values():
            folder = self._spec.cache.stores / target.key
            if not is_ready(folder, target.need):
                raise StoreError(
                    f"The checkpoint was trained on {folder}, which is damaged or holds too few tokens. An "
                    "earlier release misread its source, so this one can't add to it. Restore it, or start a "
                    "new run from the checkpoint's weights with `--init_from`."
                )

    def _warn_of_keeping(self, choice: StoreChoice) -> None:
        logger.warning(
            "%s: going on with the tokens that the checkpoint was trained on, though an earlier release "
            "misread %s: %s. A new run gets corrected ones",
            *(self._spec.settings.label, self._source.describe(), choice.fault),
        )

    def _warn_of_rebuilding(self, choice: StoreChoice) -> None:
        stores = self._spec.cache.stores
        if load_manifest(stores / choice.targets[TRAIN].key) is None:
            logger.warning(
                "%s: tokenizing %s again, because an earlier release misread it: %s. The old store stays in "
                "%s, for the checkpoints that were trained on it",
                *(self._spec.settings.label, self._source.describe(), choice.fault),
                stores / self._usual[TRAIN].key,
            )

    def _warn_of_no_check(self, error: SourceError) -> None:
        warnings.warn(
            f"{self._spec.settings.label}: an earlier release stored {self._source.describe()}, and may "
            f"have misread it. Its tokens are used unchecked, since it can't be read now: {error}",
            LMDataWarning,
            stacklevel=1,
        )

    def _warn_if_checkpoints_store_is_gone(self, folder: Folder) -> None:
        manifest = load_manifest(folder)
        if manifest and is_current(manifest) and self._checker.might_have_differed(folder, manifest):
            logger.warning(
                "%s: the checkpoint was trained on an earlier release's store of %s, which is not in this "
                "cache. If that release misread it, the tokens or their loss masks differ from here on. For "
                "an exact resume, point `cache_dir` at the cache that the run used",
                *(self._spec.settings.label, self._source.describe()),
            )
