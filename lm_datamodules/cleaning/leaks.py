"""What one corpus shares with the held-out sets. It is worked out once, and kept beside its store."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from lm_datamodules.cleaning.exact import can_share, equal_documents, hashed_spans
from lm_datamodules.cleaning.near import NearCopies, near_copies
from lm_datamodules.files.memo import digest
from lm_datamodules.ragged import Ints
from lm_datamodules.store.folders import Cache
from lm_datamodules.store.row_file import Table
from lm_datamodules.store.split import SPLIT_NOUNS, Split, SplitName
from lm_datamodules.token_files.view import TokenView, stacked

SetName = tuple[str, SplitName]
# From a reason, in words, to the (start, stop) pairs of the training text that it is about.
ByReason = dict[str, Ints]

NEAR_COPIES = "near copies of held-out documents"
PASSAGES = "passages of held-out text"


class LeakTable(Table):
    """Its rows are spans: each set's copies, the near copies, the passages, and each set's leaked documents.

    Attributes:
        key: Stands for the sets and the kind of search.
    """

    noun = "table of leaks"

    def __init__(self, trained: Split, sets: Mapping[SetName, Split], near: bool, cache: Cache) -> None:
        self._trained = trained
        self._near = near
        self._sets = {name: split for name, split in sets.items() if near or can_share(trained, split)}
        self.key = digest([near, *(split.identity for split in self._sets.values())])
        super().__init__(trained.table_path(cache, "leaks", self.key, trained.tokenizer.fingerprint))

    def find(self, label: str) -> tuple[ByReason, dict[SetName, Ints]]:
        """The spans in the training text, and in each set."""
        if not self._sets:
            return {}, {}
        self._write((spans, np.array([len(spans)])) for spans in self._search(label))
        pairs, firsts = self._open()
        rows = [np.array(pairs[first:stop]) for first, stop in pairwise(firsts.tolist())]
        copies = [f"copies of {SPLIT_NOUNS[of]} documents of '{name}'" for name, of in self._sets]
        trained = zip([*copies, NEAR_COPIES, PASSAGES], rows, strict=False)
        held_out = zip(self._sets, rows[-len(self._sets) :], strict=True)
        return (
            {reason: spans for reason, spans in trained if len(spans)},
            {name: spans for name, spans in held_out if len(spans)},
        )

    def _search(self, label: str) -> Iterator[Ints]:
        trained = self._trained
        sets = list(self._sets.values())
        equal = equal_documents(trained, sets)
        settled = stacked([])
        for found in equal:
            # A document that is in two sets counts for the first.
            own = found.trained[~np.isin(found.trained[:, 0], settled[:, 0])]
            settled = stacked([settled, own])
            yield own

        if not self._near:
            settled = stacked([settled, hashed_spans(trained, sets)])
        rest = trained.without(settled)
        near = NearCopies(stacked([]), stacked([]), [stacked([])] * len(sets))
        if rest.stream.tokens:
            near = near_copies(rest, sets, label)
        for spans in (near.documents, near.passages):
            if len(settled) and isinstance(rest.stream, TokenView):
                spans = np.column_stack(
                    [rest.stream.in_base(spans[:, 0]), rest.stream.in_base(spans[:, 1] - 1) + 1]
                )
            yield spans
        for found, leaked in zip(equal, near.leaked, strict=True):
            yield np.unique(stacked([found.held_out, leaked]), axis=0)
