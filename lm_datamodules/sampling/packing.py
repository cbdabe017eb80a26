"""Best-fit packing: put whole documents into rows, longest first, each where it leaves the least room.

Documents of one length are placed together, so memory is a few integers for each document, and no object.
"""

from array import array
from bisect import bisect_left, insort
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.ragged import Ints, ranges


class PackingTable(Protocol):
    """A corpus's rows at one length, in the cache. `borders` are those of its bins, or of the whole text."""

    whole: bool
    borders: tuple[int, ...]

    @property
    def span_count(self) -> int: ...

    def __len__(self) -> int: ...

    def spans(self, rows: Ints) -> tuple[Ints, Ints, Ints]: ...

    def document_bounds(self) -> Ints: ...


@dataclass(frozen=True)
class PackedRows:
    """Row i holds the (start, stop) `pairs` from `firsts[i]` on. Later bins start at the rows `bins`."""

    pairs: Ints
    firsts: Ints
    bins: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def spans(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """How many spans each row has, their starts and their stops."""
        counts = self.firsts[rows + 1] - self.firsts[rows]
        starts, stops = self.pairs.take(ranges(self.firsts[rows], counts), axis=0).T
        return counts, starts, stops


def best_fit(bounds: Ints, seq_len: int, whole: bool = False) -> tuple[Ints, Ints]:
    """Pack the documents between neighbouring `bounds` into rows of `seq_len`.

    A document longer than a row first fills rows of its own. Each of those spans takes one more token as
    its last target, which is also where the next begins, so that no target is lost at the cut. With `whole`,
    such a document is left out.

    Returns:
        (start, stop) for each span, in row order, and the number of spans in each row.
    """
    sizes = np.diff(bounds)
    if whole:
        sizes[sizes > seq_len] = 0
    long = np.flatnonzero(sizes > seq_len)
    own_rows = (sizes[long] - 1) // seq_len
    filled = bounds[long].repeat(own_rows) + seq_len * ranges(np.zeros_like(long), own_rows)
    sizes[long] -= own_rows * seq_len
    sizes = sizes.astype(np.int32)
    sizes[sizes == 1] = 0  # A lone token has no target.
    rows = np.full(len(sizes), -1, np.int32)
    rows[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]] = _place(sizes, seq_len)
    order = rows.argsort(kind="stable")[np.count_nonzero(sizes == 0) :]
    counts = np.concatenate([np.ones_like(filled), np.bincount(rows[order])])
    del rows
    spans = np.empty((len(filled) + len(order), 2), np.int64)
    spans[: len(filled)] = filled[:, None] + [0, seq_len + 1]
    starts, stops = spans[len(filled) :].T
    stops[:] = bounds[1:][order]
    np.subtract(stops, sizes[order], out=starts)
    return spans, counts


def _place(sizes: NDArray[np.int32], seq_len: int) -> NDArray[np.int32]:
    """The row of each document that has a size, longest first."""
    placed, rows = array("i"), 0
    rooms: list[int] = []  # The distinct amounts of room left, ascending.
    stacks: dict[int, array[int]] = {}  # The rows with that much room. The last to get there is used first.

    def fill(chosen: "array[int]", room: int, size: int, each: int) -> None:
        placed.frombytes(np.frombuffer(chosen, np.int32).repeat(each).tobytes())
        if chosen and (room := room - size * each) > 1:
            if room not in stacks:
                insort(rooms, room)
            stacks.setdefault(room, array("i")).extend(chosen)

    distinct, counts = np.unique(sizes[sizes > 0], return_counts=True)
    for size, left in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            # The tightest row stays the tightest until it is full, so it takes all that fit.
            tightest = bisect_left(rooms, size)
            room = rooms[tightest] if tightest < len(rooms) else seq_len
            each = min(left, room // size)
            if room == seq_len:
                chosen = array("i", range(rows, rows + left // each))
                rows += len(chosen)
            else:
                chosen = stacks[room][-(left // each) :][::-1]
                del stacks[room][-len(chosen) :]
                if not stacks[room]:
                    del stacks[room], rooms[tightest]
            fill(chosen, room, size, each)
            left -= len(chosen) * each
    return np.frombuffer(placed, np.int32)
