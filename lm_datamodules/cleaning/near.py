"""Find held-out text that the training text quotes or nearly copies, by runs of 13 words.

The held-out sets' runs are hashed and sorted. The training text then streams past them, from its tokens, so
no source is read again: once to count each run, and once more to find the text to leave out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.cleaning.ngrams import RUN_WORDS, WordReader
from lm_datamodules.ragged import Ints, running_total
from lm_datamodules.store.build import progress_bar
from lm_datamodules.store.split import Split
from lm_datamodules.token_files.view import KeptSpans, cut_at_edges, joined_spans, kept_before, stacked

# A bitmap of the held-out hashes' top bits spares most runs a binary search. It has 2**this bits for each.
_FILTER_BITS = 4
# A run in more of a set's documents than this, or more often in training, is a stock phrase such as a system
# prompt, and doesn't count.
_MOST_REPEATS = 10


@dataclass
class HeldOutRuns:
    """A set's runs: the hash of each, its first token and its first word.

    Document i has `firsts[i]` of them before it.
    """

    split: Split
    bounds: Ints
    hashes: NDArray[np.uint64]
    tokens: Ints
    words: Ints
    firsts: Ints

    @classmethod
    def read(cls, split: Split, reader: WordReader) -> "HeldOutRuns":
        bounds = np.concatenate([[0], *(block[1:] for block in split.document_bounds())])
        hashes = []
        tokens = []
        is_within = []
        for block in reader.runs(split.stream):
            starts = block.tokens(np.arange(len(block.hashes) and len(block.hashes) + RUN_WORDS - 1))
            documents = bounds.searchsorted(starts, "right")
            count = len(block.hashes)
            within = documents[:count] == documents[RUN_WORDS - 1 :]
            hashes.append(block.hashes[within])
            tokens.append(starts[:count][within])
            is_within.append(within)
        every = np.concatenate(hashes)
        starts = np.concatenate(tokens)
        own = ~_is_stock(every, starts.searchsorted(bounds))
        words = np.flatnonzero(np.concatenate(is_within))
        return cls(split, bounds, every[own], starts[own], words[own], starts[own].searchsorted(bounds))

    def found_in_each(self, is_found: NDArray[np.bool_]) -> Ints:
        return np.diff(np.flatnonzero(is_found).searchsorted(self.firsts))

    def words_in_each(self, chosen: NDArray[np.bool_]) -> Ints:
        """How many of each document's words the chosen runs cover."""
        words = self.words[chosen]
        added = np.minimum(np.diff(words, prepend=-RUN_WORDS), RUN_WORDS)
        return np.diff(running_total(added)[np.flatnonzero(chosen).searchsorted(self.firsts)])

    def copied_runs(self, counts: Ints) -> NDArray[np.bool_]:
        """The runs that show a copy, from how often the training text has each.

        A frequent one is a stock phrase, unless hardly a word of its document is missing. That document has
        then been copied many times.
        """
        found = counts > 0
        in_all = self.words_in_each(np.ones_like(found))
        missing = in_all - self.words_in_each(found)
        is_all_found = (missing < RUN_WORDS) & (10 * missing <= in_all)
        return found & ((counts <= _MOST_REPEATS) | is_all_found.repeat(np.diff(self.firsts)))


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
    """Spans of the training text, and those of each held-out set's documents that have `leaked`.

    Attributes:
        documents: Those of which over half is held-out text.
        passages: What the others hold of a leaked document: one of which over half is in the training text.
    """

    documents: Ints
    passages: Ints
    leaked: list[Ints]


def near_copies(trained: Split, splits: Sequence[Split], label: str) -> NearCopies:
    reader = WordReader(trained.tokenizer)
    sets = [HeldOutRuns.read(split, reader) for split in splits]
    index = RunIndex(sets, reader)
    counts = np.zeros(len(index.hashes), np.int64)
    for hits in index.search(trained, label):
        np.add.at(counts, hits.numbers, 1)

    is_copied = np.zeros(len(counts), np.bool_)
    has_leaked = np.zeros_like(is_copied)
    leaked = []
    for held_out in sets:
        numbers = index.numbers_of(held_out)
        copied = held_out.copied_runs(counts[numbers])
        its_own = copied | (counts[numbers] == 0)
        chosen = 2 * held_out.words_in_each(copied) > held_out.words_in_each(its_own)
        is_copied[numbers[copied]] = True
        has_leaked[numbers[copied & chosen.repeat(np.diff(held_out.firsts))]] = True
        leaked.append(np.column_stack([held_out.bounds[:-1], held_out.bounds[1:]])[chosen])

    matched = []
    quoted = []
    margin = 0
    for hits in index.search(trained, label) if is_copied.any() else ():
        matched.append(joined_spans(hits.spans[is_copied[hits.numbers]]))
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
    return np.isin(hashes, distinct[counts > min(_MOST_REPEATS, max(2, len(signatures) // 2))])
