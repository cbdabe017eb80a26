"""One position for a packed corpus, whose rows hold other documents at every row length.

Where the length changes in the middle of a pass, the documents that the pass hasn't read are packed again at
the new length, in memory. The pass ends with those rows, and the next one reads the length's own table.
"""

from copy import copy
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from lm_datamodules.errors import ConfigError
from lm_datamodules.ragged import Ints, running_total
from lm_datamodules.sampling.packing import PackedRows, PackingTable, best_fit
from lm_datamodules.sampling.passes import (
    ChooseChunk,
    CorpusCursor,
    DrawKey,
    PassSlice,
    WindowLayout,
    one_length,
)
from lm_datamodules.sampling.permutation import shuffle_key
from lm_datamodules.sampling.sweeps import Outlook, Sweeps

# Packing takes about 80 bytes for each at its peak.
MOST_REPACKED_SPANS = 2**25


@dataclass(frozen=True)
class _OpenPass:
    """The first `read` rows of a pass over `rows`, in the order of the slice `first`.

    `texts` are the (start, stop) that `rows` were packed from, or None for all of the corpus's documents.
    """

    seq_len: int
    rows: PackingTable | PackedRows
    texts: tuple[Ints, Ints] | None = None
    first: PassSlice | None = None
    read: int = 0
    # Every decision in the next epoch asks for the same again.
    _repacked: dict[int, "_OpenPass"] = field(default_factory=dict, init=False)

    def after(self, slices: list[PassSlice]) -> "_OpenPass":
        if not slices:
            return self
        first = replace(self.first or slices[0], of=slices[-1].of)  # Its sweeps reach furthest.
        return replace(self, first=first, read=self.read + sum(piece.rows for piece in slices))

    def sweeps_in(self, repacked: "_OpenPass") -> Sweeps | None:
        """Those that go on from its own in the rows that it was repacked into."""
        assert isinstance(repacked.rows, PackedRows)
        if self.first is None or self.first.of.sweeps is None:
            return None
        return self.first.of.sweeps.recut(self.read, np.diff([0, *repacked.rows.bins, len(repacked.rows)]))

    def repacked(self, layout: WindowLayout, seq_len: int) -> "_OpenPass":
        """What it hasn't read, as rows of another length."""
        assert layout.table is not None
        if seq_len not in self._repacked:
            texts = self._unread(layout)
            self._repacked[seq_len] = _OpenPass(seq_len, _pack(*texts, seq_len, layout.table), texts)
        return self._repacked[seq_len]

    def _unread(self, layout: WindowLayout) -> tuple[Ints, Ints]:
        starts, stops = self.texts or _documents(layout)
        if self.first is None:
            return starts, stops
        places = replace(self.first, rows=self.read, span=self.read).places(np.arange(self.read))
        _, read_starts, read_stops = self.rows.spans(places)
        # As ranges of targets, since the pieces of a long document share a token.
        firsts = np.sort(np.concatenate([starts + 1, read_stops]))
        ends = np.sort(np.concatenate([stops, read_starts + 1]))
        return firsts[firsts < ends] - 1, ends[firsts < ends]


class PackedCursor:
    """Stands in for a `CorpusCursor`. It gives the same rows for as long as each pass has one length."""

    cut_short = None

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._tables = CorpusCursor(seed)  # Through passes over whole tables.
        self._rest: CorpusCursor | None = None  # Through repacked rows, while there are some.
        self._open: _OpenPass | None = None

    def copy(self) -> "PackedCursor":
        made = copy(self)
        made._tables = self._tables.copy()
        made._rest = self._rest and self._rest.copy()
        return made

    def draw(
        self,
        key: DrawKey,
        layout: WindowLayout,
        rows: int,
        choose: ChooseChunk,
        planned: int,
        outlook: Outlook | None,
    ) -> list[PassSlice]:
        """The next `rows` rows. A packed row is never cut from a chunk, so none has to be planned for."""
        if rows and self._open is not None and self._open.seq_len != key.seq_len:
            repacked = self._open.repacked(layout, key.seq_len)
            sweeps = self._open.sweeps_in(repacked)
            self._open = repacked
            self._tables.end_pass()
            self._rest = CorpusCursor(
                shuffle_key(self._seed, self._tables.finished, len(repacked.rows)), sweeps
            )
        slices = self._draw_repacked(key, layout, rows, outlook) if rows and self._rest is not None else []
        done = sum(piece.rows for piece in slices)
        if done < rows:
            slices += self._draw_from_table(key, layout, rows - done, outlook and outlook.after(done))
        return slices

    def _draw_repacked(
        self, key: DrawKey, layout: WindowLayout, rows: int, outlook: Outlook | None
    ) -> list[PassSlice]:
        assert self._open is not None and self._rest is not None
        repacked = self._open.rows
        assert isinstance(repacked, PackedRows)
        own = replace(layout, windows=len(repacked), size=len(repacked), bins=repacked.bins)
        slices = self._rest.draw(
            key, own, min(rows, len(repacked) - self._open.read), one_length, outlook=outlook
        )
        self._open = self._open.after(slices)
        left = len(repacked) - self._open.read
        if not left:
            self._open = self._rest = None
        number = self._tables.finished - 1
        return [replace(piece, serial=number, repacked=repacked, offset=layout.windows) for piece in slices]

    def _draw_from_table(
        self, key: DrawKey, layout: WindowLayout, rows: int, outlook: Outlook | None
    ) -> list[PassSlice]:
        assert layout.table is not None
        finished = self._tables.finished
        slices = self._tables.draw(key, layout, rows, one_length, outlook=outlook)
        if self._open is None or self._tables.finished > finished:
            self._open = _OpenPass(key.seq_len, layout.table)
        self._open = self._open.after([piece for piece in slices if piece.serial == self._tables.finished])
        if not self._open.read:
            self._open = None
        return slices


def _documents(layout: WindowLayout) -> tuple[Ints, Ints]:
    assert layout.table is not None
    if layout.table.span_count > MOST_REPACKED_SPANS:
        raise ConfigError(
            f"'{layout.corpus}' is packed at two row lengths within one pass, which works for up to "
            f"{MOST_REPACKED_SPANS:,} documents or pieces of them, and it has {layout.table.span_count:,}. "
            "Give each length a corpus of its own, or use packing='concat'."
        )
    bounds = layout.table.document_bounds()
    return bounds[:-1], bounds[1:]


def _pack(starts: Ints, stops: Ints, seq_len: int, table: PackingTable) -> PackedRows:
    """Each bin of an ordered corpus by itself, as its table does."""
    bounds = running_total(stops - starts)  # As if the texts lay end to end.
    by_bin = [
        best_fit(bounds[first : stop + 1], seq_len, table.whole)
        for first, stop in pairwise(starts.searchsorted(table.borders).tolist())
    ]
    spans = np.concatenate([spans for spans, _ in by_bin])
    texts = bounds.searchsorted(spans[:, 0], "right") - 1
    spans += (starts[texts] - bounds[texts])[:, None]
    counts = [counts for _, counts in by_bin]
    bins = running_total(np.array(list(map(len, counts))))[1:-1]
    return PackedRows(spans, running_total(np.concatenate(counts)), tuple(bins.tolist()))
