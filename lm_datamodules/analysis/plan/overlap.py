"""Find validation and test documents that are also trained on, by the text hashes in the stores' indexes.

No text is read. Training hashes stream past a shard at a time, and a held-out set too large to hold is
taken in several passes, each with the hashes of one remainder. A long document that a holdout splits is
indexed by its two parts alone, so where a copy of it could go unseen, that is said.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.batches.corpora import OpenCorpora
from lm_datamodules.ragged import ranges
from lm_datamodules.store.checking import LONG_DOCUMENT
from lm_datamodules.store.folders import LocalFolder
from lm_datamodules.store.parts import VAL, Holdout
from lm_datamodules.store.reader import Store
from lm_datamodules.store.split import Split, SplitName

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


def find_overlaps(curriculum: OpenCorpora) -> tuple[list[Overlap], list[str]]:
    """The overlaps, and a sentence for each part of the data that can't be compared."""
    if not (curriculum.having("val") or curriculum.having("test")):
        return [], []
    held_out: dict[tuple[str, SplitName], _Documents] = {}
    trained: dict[str, _Documents] = {}
    unchecked = []
    for name, splits in curriculum.splits.items():
        for of, split in splits.items():
            if of == "train" and name not in curriculum.first_drawn_in:
                continue
            label = f"{curriculum.settings[name].label}: its {_SET_NAMES.get(of, 'training')} data"
            if split.store is None:
                unchecked.append(f"{label} is ready-made tokens, which have no text to compare.")
                continue
            documents = _Documents.of(split, split.store)
            if of == "train":
                trained[name] = documents
            else:
                held_out[name, of] = documents
            if documents.ends_unread:
                unchecked.append(f"{label} ends within a long document, which has no hash to compare.")

    matches = _compare(held_out.values(), trained.values())
    if any(each.holdout.tail for each in (*held_out.values(), *trained.values())):
        wholes = ([replace(each, whole=True) for each in side.values()] for side in (held_out, trained))
        for (one, other), of_wholes in _compare(*wholes).items():
            if _tiny_text_may_leak(one.holdout, other.holdout):
                matches.setdefault((replace(one, whole=False), replace(other, whole=False)), of_wholes)
    overlaps = []
    for (name, of), one in held_out.items() if matches else ():
        for trained_in, other in trained.items():
            if match := matches.get((one, other)):
                _, file, line = other.store.document(match.first)
                overlaps.append(
                    Overlap(name, of, match.found, one.count, trained_in, match.copies, file, line)
                )

    with_long = {name: each for name, each in trained.items() if each.may_have_long}
    for ((name, of), one), (trained_in, other) in product(held_out.items(), with_long.items()):
        if _long_text_may_leak(one, other, trained.get(name)):
            unchecked.append(
                f"{curriculum.settings[name].label}: its {_SET_NAMES[of]} data and the training data of "
                f"'{trained_in}' may share a document of over {LONG_DOCUMENT:,} characters, whose parts "
                f"can't be compared: the holdouts took {one.holdout.fraction:g} and "
                f"{other.holdout.fraction:g} of its length."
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

    store: Store = field(compare=False)
    folder: LocalFolder
    count: int
    whole: bool = False

    @classmethod
    def of(cls, split: Split, store: Store) -> "_Documents":
        return cls(store, store.folder, documents_in_use(split) or 0)

    @cached_property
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


@dataclass
class _Match:
    """`found` held-out documents are trained on, `copies` times in all, first as document `first`."""

    first: int
    found: int = 0
    copies: int = 0


def _compare(
    held_out: Iterable[_Documents], trained: Iterable[_Documents]
) -> dict[tuple[_Documents, _Documents], _Match]:
    """The pairs that share documents. Each side's hashes are read once a pass, whatever the other holds."""
    sets = list(dict.fromkeys(held_out))
    trained = list(dict.fromkeys(trained))
    matches: dict[tuple[_Documents, _Documents], _Match] = {}
    passes = -(-sum(each.count for each in sets) // HASHES_AT_ONCE)
    for remainder in range(passes):
        distinct = [_distinct(each, passes, remainder) for each in sets]
        hashes, counts = map(np.concatenate, zip(*distinct, strict=True))
        order = hashes.argsort()
        owners = np.arange(len(sets)).repeat([len(each) for each, _ in distinct])[order]
        hashes = hashes[order]
        counts = counts[order]
        sieve = np.zeros(_SIEVE, np.bool_)
        sieve[hashes % _SIEVE] = True
        for documents in trained:
            seen = np.empty(0, np.int64)
            start = 0
            for column in documents.hashes():
                candidates = np.flatnonzero(sieve[column % _SIEVE])
                firsts = hashes.searchsorted(column[candidates])
                equals = hashes.searchsorted(column[candidates], "right") - firsts
                entries = ranges(firsts, equals)
                numbers = start + candidates.repeat(equals)
                for owner, at, copies in zip(
                    *np.unique(owners[entries], return_index=True, return_counts=True), strict=True
                ):
                    match = matches.setdefault((sets[owner], documents), _Match(documents.count))
                    match.first = min(match.first, int(numbers[at]))
                    match.copies = match.copies + int(copies)
                seen = np.union1d(seen, entries)
                start = start + len(column)
            found = np.bincount(owners[seen], counts[seen])
            for owner in np.flatnonzero(found):
                matches[sets[owner], documents].found += int(found[owner])
    return matches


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
