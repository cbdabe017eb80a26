"""Share documents out among bins of about equal tokens, by their scores, without sorting them all.

A document's key is its score, and then a hash of its place, so that equal scores are spread evenly over their
bins and the source's order plays no part. The keys of the documents that hold every so-manyth token cut all
keys into cells, and a bin is a run of cells. So the order between bins is exact, and memory is one sample.

    keys     1 2 2 3 5 5 6 8 9
    cells    1 2 2|3 5|5 6|8 9      each starts at a sampled key
    bins     0 0 0 0 0|1 1 1 1      a cell goes where its middle token falls
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.ragged import Floats, Ints, running_total
from lm_datamodules.sampling.permutation import GOLDEN_GAMMA

# Checkpoints record positions in these bins, so the constants never change.
_SAMPLED_TOKENS = 2**18


class Scored(NamedTuple):
    """Some documents: where each starts in its stream, its tokens and its score."""

    starts: Ints
    sizes: Ints
    scores: Floats

    def keys(self) -> NDArray[np.complex128]:
        """NumPy sorts complex numbers by their real parts first."""
        return self.scores + 1j * (self.starts.astype(np.uint64) * np.uint64(GOLDEN_GAMMA) >> np.uint64(11))


class Bins:
    """`count` bins, lowest scores first, with so many `tokens` and `documents` each. Some may be empty.

    `blocks()` gives the documents of a stream of `stream_tokens`, and is called twice.
    """

    def __init__(self, blocks: Callable[[], Iterable[Scored]], stream_tokens: int, count: int) -> None:
        apart = max(1, stream_tokens // _SAMPLED_TOKENS)
        sampled = [block.keys()[-block.starts % apart < block.sizes] for block in blocks()]
        cuts = np.unique(np.concatenate([[complex(-np.inf)], *sampled]))
        tokens, documents = np.zeros((2, len(cuts)), np.int64)
        for block in blocks():
            order = (keys := block.keys()).argsort()  # A search for sorted keys stays in the CPU's cache.
            cells = cuts.searchsorted(keys[order], "right") - 1
            np.add.at(tokens, cells, block.sizes[order])
            np.add.at(documents, cells, 1)
        before = running_total(tokens)
        middles = (before[:-1] + before[1:]) / 2
        borders = middles.searchsorted(before[-1] * np.arange(count + 1) / count)
        borders[-1] = len(cuts)
        self._lowest = np.append(cuts, np.inf)[borders[1:-1]]
        self.tokens: Ints = np.diff(before[borders])
        self.documents: Ints = np.diff(running_total(documents)[borders])

    def of(self, block: Scored) -> Ints:
        """Each document's bin."""
        return np.searchsorted(self._lowest, block.keys(), "right")
