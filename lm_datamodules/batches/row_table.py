"""The table that best-fit packing needs: which spans of a token stream make up each row."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from lm_datamodules.batches.order_table import OrderTable
from lm_datamodules.ragged import Ints
from lm_datamodules.sampling.packing import PackedRows, best_fit
from lm_datamodules.store.folders import Cache
from lm_datamodules.store.row_file import Table
from lm_datamodules.store.split import Split

# Documents are packed in groups of about this many tokens, to bound memory. It decides the rows.
_GROUP_TOKENS = 2**24


class RowTable(Table):
    """The rows of one split at one length. `build` writes them into the cache, once.

    With `whole`, the documents that are longer than a row are left out. With `ordered`, each bin is packed by
    itself, and the spans are those of the ordered text.
    """

    noun = "packing table"

    def __init__(
        self, split: Split, seq_len: int, cache: Cache, whole: bool = False, ordered: OrderTable | None = None
    ) -> None:
        self._text = ordered or split.stream
        self._seq_len = seq_len
        self.whole = whole
        self.borders = ordered.borders if ordered else (0, split.stream.tokens)
        marks = (["whole"] if whole else []) + ([ordered.checksum] if ordered else [])
        super().__init__(split.table_path(cache, seq_len, after=marks))

    def __len__(self) -> int:
        return len(self._open()[1]) - 1

    @property
    def span_count(self) -> int:
        return len(self._open()[0])

    @property
    def spans_per_row(self) -> int:
        return -(-self.span_count // max(1, len(self))) or 1

    def spans(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """How many spans each row has, their starts and their stops."""
        return PackedRows(*self._open()).spans(rows)

    def document_bounds(self) -> Ints:
        """Where the first document starts, and where each ends."""
        return np.unique(np.concatenate(list(self._bounds_by_group())))

    def padding(self) -> int:
        """The positions in all rows that hold no token."""
        spans = self._open()[0]
        return len(self) * self._seq_len - int(np.minimum(spans[:, 1] - spans[:, 0], self._seq_len).sum())

    def rows_before(self, border: int) -> int:
        """The rows of the bins that end by `border`."""
        spans, firsts = self._open()
        return bisect_left(range(len(self)), border, key=lambda row: spans[firsts[row], 0])

    def build(self) -> None:
        self._write(best_fit(bounds, self._seq_len, self.whole) for bounds in self._bounds_by_group())

    def _bounds_by_group(self) -> Iterator[Ints]:
        for start, stop in pairwise(self.borders):
            for group in range(start, stop, _GROUP_TOKENS):
                last = [stop] if group + _GROUP_TOKENS >= stop else []
                ends = self._text.document_ends(group, min(stop, group + _GROUP_TOKENS))
                bounds = np.concatenate([[start], ends, np.array(last, np.int64)])
                del ends
                yield bounds
                start = int(bounds[-1])
