"""Find validation and test documents that are also trained on, by the text hashes in the stores' indexes.

No text is read. Training hashes stream past a shard at a time, and a held-out set too large to hold is
taken in several passes, each with the hashes of one remainder. A long document that a holdout splits is
indexed by its two parts alone, so where a copy of it could go unseen, that is said.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.store.parts import LONG_DOCUMENT, VAL, Holdout
from lm_datamodules.store.reader import Store
from lm_datamodules.store.supply import Split

HASHES_AT_ONCE = 2**21
# A table of the held-out hashes' low bits spares nearly every training hash a binary search.
_SIEVE = 2**22
_SET_NAMES = {"val": "validation", "test": "test"}


@dataclass(frozen=True)
class Overlap:
    """`documents` of the `out_of` in `stage`'s `split` occur `copies` times in `trained_in`'s training data.

    `file` and `line` give the first of those copies.
    """

    stage: str
    split: str
    documents: int
    out_of: int
    trained_in: str
    copies: int
    file: str | None
    line: int | None

    def __str__(self) -> str:
        return (
            f"Stage '{self.stage}': {self.documents:,} of its {self.out_of:,} {_SET_NAMES[self.split]} "
            f"documents also occur verbatim in the training data of '{self.trained_in}' "
            f"({self.copies:,} time(s), first at {self.file}, line {self.line})."
        )


def find_overlaps(curriculum: OpenCurriculum) -> tuple[list[Overlap], list[str]]:
    """The overlaps, and a sentence for each part of the data that can't be compared."""
    drawn_on = {name for stage in curriculum.stages.values() if stage.seq_lens for name in stage.shares}
    indexed: dict[tuple[str, str], _Documents] = {}
    unchecked = []
    if not (curriculum.having("val") or curriculum.having("test")):
        return [], []
    for name, splits in curriculum.splits.items():
        for of, split in splits.items():
            if of == "train" and name not in drawn_on:
                continue
            label = f"Stage '{name}': its {_SET_NAMES.get(of, 'training')} data"
            if split.store is None:
                unchecked.append(f"{label} is ready-made tokens, which have no text to compare.")
                continue
            documents = indexed[name, of] = _Documents.of(split, split.store)
            if documents.ends_unread:
                unchecked.append(f"{label} ends within a long document, which has no hash to compare.")
    overlaps = []
    for (name, of_held_out), held_out in indexed.items():
        for (trained_in, of_trained), trained in indexed.items():
            if of_held_out == "train" or of_trained != "train":
                continue
            found, copies, first = _compare(held_out, trained)
            if not found and _tiny_text_may_leak(held_out.holdout, trained.holdout):
                found, copies, first = _compare(replace(held_out, whole=True), replace(trained, whole=True))
            if _long_text_may_leak(held_out, trained, indexed.get((name, "train"))):
                unchecked.append(
                    f"Stage '{name}': its {_SET_NAMES[of_held_out]} data and the training data of "
                    f"'{trained_in}' may share a document of over {LONG_DOCUMENT:,} characters, whose parts "
                    f"can't be compared: the holdouts took {held_out.holdout.fraction:g} and "
                    f"{trained.holdout.fraction:g} of its length."
                )
            if found:
                _, file, line = trained.store.document(first)
                overlaps.append(
                    Overlap(name, of_held_out, found, held_out.count, trained_in, copies, file, line)
                )
    return overlaps, unchecked


def documents_in_use(split: Split) -> int | None:
    """The documents that the split holds in whole or in part, or None for ready-made tokens."""
    if split.store is None:
        return None
    if split.stream.tokens == split.store.stream.tokens:
        return split.store.documents
    # A store given as the source also holds what is held out, or beyond `max_tokens`.
    return split.store.document_at(split.stream.tokens - 1).number + 1


@dataclass(frozen=True)
class _Documents:
    """The first `count` documents of a store. With `whole`, a tiny source's parts stand for its one text."""

    store: Store
    count: int
    whole: bool = False

    @classmethod
    def of(cls, split: Split, store: Store) -> "_Documents":
        return cls(store, documents_in_use(split) or 0)

    @property
    def holdout(self) -> Holdout:
        return Holdout(**self.store.manifest.holdout)

    @cached_property
    def ends_unread(self) -> bool:
        """Whether `max_tokens` stopped the reading before the last document's index row was written."""
        return sum(map(len, self._column("hash"))) < self.count

    @cached_property
    def largest(self) -> int:
        """The longest document's bytes, which are at least its characters."""
        return max((int(sizes.max(initial=0)) for sizes in self._column("bytes")), default=0)

    @property
    def may_have_long(self) -> bool:
        """Whether a training document may be a long one, or what the holdout left of one."""
        return self.ends_unread or self.largest >= int(LONG_DOCUMENT * (1 - self.holdout.fraction))

    def hashes(self) -> Iterator[NDArray[np.uint64]]:
        for column in self._column("hash"):
            yield np.full_like(column, self.holdout.lowest) if self.whole and self.holdout.tail else column

    def _column(self, name: str) -> Iterator[NDArray[np.uint64]]:
        left = self.count
        for column in self.store.columns(name):
            yield column[: max(0, left)]
            left -= len(column)


def _tiny_text_may_leak(held_out: Holdout, trained: Holdout) -> bool:
    """Whether one side is part of a tiny source's one text, which the other might hold more of."""
    if held_out.tail and trained.tail:
        return trained.fraction < held_out.fraction
    return held_out.tail or trained.tail


def _long_text_may_leak(held_out: _Documents, trained: _Documents, own: _Documents | None) -> bool:
    """Whether a long document could be on both sides under different hashes.

    `own` is the training data of `held_out`'s stage, if it is trained on.
    """
    fraction = held_out.holdout.fraction
    if not fraction:  # Held out whole, so only a copy that lost its end has another hash.
        return bool(trained.holdout.fraction) and held_out.largest > LONG_DOCUMENT and trained.may_have_long
    # Training that stops where the held-out end starts, or sooner, shares nothing with it.
    if trained.holdout.fraction >= fraction or held_out.largest < LONG_DOCUMENT * fraction:
        return False
    # The index doesn't tell an end from a short document, but an end's other part would be in `own`.
    if own is not None and _is_all_of_the_other_side(own, held_out) and not own.may_have_long:
        return False
    return trained.may_have_long


def _is_all_of_the_other_side(own: _Documents, held_out: _Documents) -> bool:
    manifest = own.store.manifest
    sibling = manifest.recipe | {"side": VAL} == held_out.store.manifest.recipe
    return sibling and manifest.complete and own.count == manifest.documents


def _compare(held_out: _Documents, trained: _Documents) -> tuple[int, int, int]:
    """How many held-out documents are trained on, how many times in all, and the first copy's number."""
    found, copies, first = 0, 0, trained.count
    passes = -(-held_out.count // HASHES_AT_ONCE)
    for remainder in range(passes):
        hashes, counts = _distinct(held_out, passes, remainder)
        if not hashes.size:
            continue
        sieve, seen, start = np.zeros(_SIEVE, np.bool_), np.zeros(len(hashes), np.bool_), 0
        sieve[hashes % _SIEVE] = True
        for column in trained.hashes():
            candidates = np.flatnonzero(sieve[column % _SIEVE])
            places = np.minimum(hashes.searchsorted(column[candidates]), len(hashes) - 1)
            equal = hashes[places] == column[candidates]
            if equal.any():
                seen[places[equal]] = True
                copies += int(equal.sum())
                first = min(first, start + int(candidates[equal][0]))
            start += len(column)
        found += int(counts[seen].sum())
    return found, copies, first


def _distinct(
    documents: _Documents, passes: int, remainder: int
) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """One pass's hashes in order, and how many documents have each."""
    parts = [
        np.unique(column[column % passes == remainder], return_counts=True) for column in documents.hashes()
    ]
    hashes, inverse = np.unique(np.concatenate([part[0] for part in parts]), return_inverse=True)
    counts = np.bincount(inverse, np.concatenate([part[1] for part in parts]))
    return hashes, counts.astype(np.int64)
