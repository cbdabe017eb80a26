"""Find held-out text that the training text quotes or nearly copies, by runs of 13 words.

The held-out sets' runs are hashed and sorted. The training text then streams past them, from its tokens, so
no source is read again. A held-out document has leaked if over half of its runs are found.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.cleaning.ngrams import RUN_WORDS, WordReader
from lm_datamodules.ragged import Ints
from lm_datamodules.store.build import progress_bar
from lm_datamodules.store.split import Split
from lm_datamodules.token_files.view import KeptSpans, cut_at_edges, joined_spans, kept_before, stacked

# A bitmap of the held-out hashes' top bits spares most runs a binary search. It has 2**this bits for each.
_FILTER_BITS = 4
# A run in more of a set's documents than this is a stock phrase, such as a system prompt, and doesn't count.
_MOST_DOCUMENTS = 10


@dataclass
class HeldOutRuns:
    """A set's runs: the hash of each, and its first token. Document i has `firsts[i]` of them before it."""

    split: Split
    bounds: Ints
    hashes: NDArray[np.uint64]
    tokens: Ints
    firsts: Ints

    @classmethod
    def read(cls, split: Split, reader: WordReader) -> "HeldOutRuns":
        bounds = np.concatenate([[0], *(block[1:] for block in split.document_bounds())])
        hashes = []
        tokens = []
        for block in reader.runs(split.stream):
            starts = block.tokens(np.arange(len(block.hashes) and len(block.hashes) + RUN_WORDS - 1))
            documents = bounds.searchsorted(starts, "right")
            count = len(block.hashes)
            within = documents[:count] == documents[RUN_WORDS - 1 :]
            hashes.append(block.hashes[within])
            tokens.append(starts[:count][within])
        every = np.concatenate(hashes)
        starts = np.concatenate(tokens)
        own = ~_is_stock(every, starts.searchsorted(bounds))
        return cls(split, bounds, every[own], starts[own], starts[own].searchsorted(bounds))

    def found_in_each(self, is_found: NDArray[np.bool_]) -> Ints:
        return np.diff(np.flatnonzero(is_found).searchsorted(self.firsts))

    def leaked(self, is_found: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """For each document, from whether each run is found."""
        return 2 * self.found_in_each(is_found) > np.diff(self.firsts)


class Hits(NamedTuple):
    """Runs of the training text that an index has: their numbers there, and their spans of tokens."""

    numbers: Ints
    spans: Ints


class RunIndex:
    """The distinct hashes of all held-out runs."""

    def __init__(self, sets: Sequence[HeldOutRuns], reader: WordReader) -> None:
        hashes = np.concatenate([held_out.hashes for held_out in sets])
        hashes.sort()
        self.hashes = np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))
        self._reader = reader
        bits = len(self.hashes).bit_length() + _FILTER_BITS
        self._shift = np.uint64(64 - bits)
        self._filter = np.zeros(2**bits // 8, np.uint8)
        np.bitwise_or.at(self._filter, *self._bits_of(self.hashes))

    def numbers_of(self, held_out: HeldOutRuns) -> Ints:
        order = held_out.hashes.argsort()
        numbers = np.empty(len(order), np.int64)
        numbers[order] = self.hashes.searchsorted(held_out.hashes[order])
        return numbers

    def search(self, split: Split, label: str) -> Iterator[Hits]:
        with progress_bar(f"Searching {label}", split.stream.tokens) as bar:
            for block in self._reader.runs(split.stream) if len(self.hashes) else ():
                cells, bits = self._bits_of(block.hashes)
                runs = np.flatnonzero(self._filter.take(cells) & bits != 0)
                # A search for sorted keys stays in the CPU's cache.
                runs = runs[block.hashes[runs].argsort()]
                numbers = np.minimum(self.hashes.searchsorted(block.hashes[runs]), len(self.hashes) - 1)
                if (found := self.hashes[numbers] == block.hashes[runs]).any():
                    firsts = block.tokens(runs[found])
                    lasts = block.tokens(runs[found] + RUN_WORDS - 1)
                    yield Hits(numbers[found], np.column_stack([firsts, lasts + 1]))
                bar.update(block.first_token - bar.n)

    def _bits_of(self, hashes: NDArray[np.uint64]) -> tuple[Ints, NDArray[Any]]:
        tops = (hashes >> self._shift).view(np.int64)
        return tops >> 3, np.uint8(1) << (tops.astype(np.uint8) & 7)


class NearCopies(NamedTuple):
    """Spans of the training text, and those of each held-out set's documents that have leaked.

    Attributes:
        documents: Those of which over half is held-out text.
        passages: What the others hold of a leaked document.
    """

    documents: Ints
    passages: Ints
    leaked: list[Ints]


def near_copies(trained: Split, splits: Sequence[Split], label: str) -> NearCopies:
    reader = WordReader(trained.tokenizer)
    sets = [HeldOutRuns.read(split, reader) for split in splits]
    index = RunIndex(sets, reader)
    is_found = np.zeros(len(index.hashes), np.bool_)
    matched = []
    for hits in index.search(trained, label):
        is_found[hits.numbers] = True
        matched.append(joined_spans(hits.spans))

    has_leaked = np.zeros_like(is_found)
    leaked = []
    for held_out in sets:
        numbers = index.numbers_of(held_out)
        chosen = held_out.leaked(is_found[numbers])
        has_leaked[numbers[chosen.repeat(np.diff(held_out.firsts))]] = True
        leaked.append(np.column_stack([held_out.bounds[:-1], held_out.bounds[1:]])[chosen])

    quoted = []
    margin = 0
    for hits in index.search(trained, label) if has_leaked.any() else ():
        if len(spans := hits.spans[has_leaked[hits.numbers]]):
            quoted.append(joined_spans(spans))
            margin = margin or int(np.median(np.diff(spans)))
    documents, passages = _to_leave_out(trained, stacked(matched), joined_spans(stacked(quoted)), margin)
    return NearCopies(documents, passages, leaked)


def _to_leave_out(trained: Split, matched: Ints, quoted: Ints, margin: int) -> tuple[Ints, Ints]:
    """Documents and passages. A passage takes a `margin` of a run's length, where an edit hides the copy."""
    covered = KeptSpans.of(matched).pairs
    # A chat with a hole in it would teach broken turns.
    are_chats = trained.stream.masked or (trained.store is not None and trained.store.manifest.has_chats)
    documents = []
    passages = []
    for bounds in trained.document_bounds() if len(matched) else ():
        goes = 2 * np.diff(kept_before(covered, bounds)) > np.diff(bounds)
        inside = quoted[quoted[:, 1].searchsorted(bounds[0], "right") : quoted[:, 0].searchsorted(bounds[-1])]
        as_pairs = np.column_stack([bounds, bounds])
        _, starts, stops, _ = cut_at_edges(as_pairs, *inside.clip(bounds[0], bounds[-1]).T)
        owners = bounds[:-1].searchsorted(starts, "right") - 1
        goes[owners] |= are_chats
        documents.append(np.column_stack([bounds[:-1], bounds[1:]])[goes])
        # A document keeps its first and last token, which may be BOS and EOS.
        starts = np.maximum(starts - margin, bounds[owners] + 1)
        stops = np.minimum(stops + margin, bounds[owners + 1] - 1)
        passages.append(joined_spans(np.column_stack([starts, stops])[~goes[owners]]))
    return stacked(documents), stacked(passages)


def _is_stock(hashes: NDArray[np.uint64], firsts: Ints) -> NDArray[np.bool_]:
    """For each run. Documents with the same runs count as one."""
    sums = np.concatenate([np.zeros(1, np.uint64), hashes.cumsum()])
    signatures, documents = np.unique(np.diff(sums[firsts]), return_inverse=True)
    documents = documents.repeat(np.diff(firsts))
    order = np.lexsort([documents, hashes])
    ordered = hashes[order]
    is_new = np.ones(len(order), np.bool_)
    is_new[1:] = (ordered[1:] != ordered[:-1]) | (np.diff(documents[order]) != 0)
    distinct, counts = np.unique(ordered[is_new], return_counts=True)
    return np.isin(hashes, distinct[counts > min(_MOST_DOCUMENTS, max(2, len(signatures) // 2))])
