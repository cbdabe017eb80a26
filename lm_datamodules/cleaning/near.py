"""Find held-out text that the training text quotes or nearly copies, by runs of 13 words.

The held-out sets' runs are hashed and sorted. The training text then streams past them, from its tokens, so
no source is read again: once to count each run, and once more to find the text to leave out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.cleaning.ngrams import RUN_WORDS, WordReader, WordRuns
from lm_datamodules.ragged import Ints, running_total
from lm_datamodules.store.build import progress_bar
from lm_datamodules.store.split import Split
from lm_datamodules.token_files.view import KeptSpans, cut_at_edges, joined_spans, kept_before, stacked

# A bitmap of the held-out hashes' top bits spares most runs a binary search. It has 2**this bits for each.
_FILTER_BITS = 4
# A run in more of a set's documents than this, or more often in training, is a stock phrase such as a system
# prompt, and doesn't count.
_MOST_REPEATS = 10
_LONG_QUOTATION = 50  # Words in a row. That is a leak however long the document is.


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

    def has_long_stretch(self, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        runs = np.flatnonzero(chosen)
        later = _LONG_QUOTATION - RUN_WORDS
        starts = runs[:-later][self.words[runs[later:]] - self.words[runs[:-later]] == later]
        counts: Ints = np.diff(starts.searchsorted(self.firsts))
        return counts > 0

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
    """The `runs` of a block of the training text that an index has, and their `numbers` there."""

    block: WordRuns
    runs: Ints
    numbers: Ints

    def spans(self, chosen: NDArray[np.bool_], margin: int = 0) -> Ints:
        """From each chosen run's first word up to its last, with up to `margin` words more on each side."""
        runs = self.runs[chosen]
        last_word = len(self.block.hashes) + RUN_WORDS - 2
        starts = self.block.tokens(np.maximum(runs - margin, 0))
        stops = self.block.tokens(np.minimum(runs + RUN_WORDS - 1 + margin, last_word))
        return joined_spans(np.column_stack([starts, stops]))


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
                    yield Hits(block, runs[found], numbers[found])
                bar.update(block.first_token - bar.n)

    def _bits_of(self, hashes: NDArray[np.uint64]) -> tuple[Ints, NDArray[Any]]:
        tops = (hashes >> self._shift).view(np.int64)
        return tops >> 3, np.uint8(1) << (tops.astype(np.uint8) & 7)


class NearCopies(NamedTuple):
    """Spans of the training text, and those of each held-out set's documents that have `leaked`.

    Attributes:
        documents: Those of which over half is held-out text.
        passages: What the others hold of a leaked document: one of which the training text has over half, or
            a long stretch.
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
        chosen |= held_out.has_long_stretch(copied)
        is_copied[numbers[copied]] = True
        has_leaked[numbers[copied & chosen.repeat(np.diff(held_out.firsts))]] = True
        leaked.append(np.column_stack([held_out.bounds[:-1], held_out.bounds[1:]])[chosen])

    matched = []
    quoted = []
    padded = []
    for hits in index.search(trained, label) if is_copied.any() else ():
        matched.append(hits.spans(is_copied[hits.numbers]))
        quoted.append(hits.spans(has_leaked[hits.numbers]))
        # An edit near a passage's edge hides the words beyond it.
        padded.append(hits.spans(has_leaked[hits.numbers], margin=RUN_WORDS))
    documents, passages = _to_leave_out(trained, stacked(matched), stacked(quoted), stacked(padded))
    return NearCopies(documents, passages, leaked)


def _to_leave_out(trained: Split, matched: Ints, quoted: Ints, padded: Ints) -> tuple[Ints, Ints]:
    """The documents that are mostly `matched`, and the `padded` spans of the others that have a quotation."""
    matched_pairs = KeptSpans.of(matched).pairs
    quoted_pairs = KeptSpans.of(quoted).pairs
    padded = joined_spans(padded)
    # A chat with a hole in it would teach broken turns.
    are_chats = trained.stream.masked or (trained.store is not None and trained.store.manifest.has_chats)
    documents = []
    passages = []
    for bounds in trained.document_bounds() if len(matched) else ():
        has_quotation = np.diff(kept_before(quoted_pairs, bounds)) > 0
        goes = 2 * np.diff(kept_before(matched_pairs, bounds)) > np.diff(bounds)
        goes |= has_quotation & are_chats
        documents.append(np.column_stack([bounds[:-1], bounds[1:]])[goes])

        inside = padded[padded[:, 1].searchsorted(bounds[0], "right") : padded[:, 0].searchsorted(bounds[-1])]
        _, starts, stops, _ = cut_at_edges(
            np.column_stack([bounds, bounds]), *inside.clip(bounds[0], bounds[-1]).T
        )
        owners = bounds[:-1].searchsorted(starts, "right") - 1
        stops = np.minimum(stops, bounds[owners + 1] - 1)  # Its last token marks the document's end.
        is_quotation = kept_before(quoted_pairs, stops) > kept_before(quoted_pairs, starts)
        passages.append(np.column_stack([starts, stops])[is_quotation & ~goes[owners]])
    return stacked(documents), _after_any_bos(trained, stacked(passages))


def _after_any_bos(trained: Split, spans: Ints) -> Ints:
    special = set(trained.tokenizer.special_tokens.values())
    for span in spans:
        span[0] += int(trained.stream.read(span[0], span[0] + 1)[0]) in special
    return spans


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
