"""Find validation and test text that is quoted or nearly copied in the training text, by runs of 13 words.

The held-out sets' runs are hashed and sorted. Each training corpus then streams past them once, from its
tokens, so no source is read again and memory follows the held-out sets alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.analysis.leaks.ngrams import RUN_WORDS, WordReader
from lm_datamodules.analysis.leaks.result import Leak, LeakExample, TextPlace
from lm_datamodules.batches.plan import RunPlan
from lm_datamodules.files.memo import digest
from lm_datamodules.ragged import Ints
from lm_datamodules.store.build import progress_bar
from lm_datamodules.store.split import Split

# A bitmap of the held-out hashes' top bits spares most runs a binary search. It has 2**this bits for each.
_FILTER_BITS = 4
_EXAMPLE_TOKENS = 160
_EXAMPLE_CHARACTERS = 120


@dataclass
class _HeldOut:
    """A set's runs: the hash of each, and its first token. Document i has `firsts[i]` of them before it."""

    split: Split
    bounds: Ints
    hashes: NDArray[np.uint64]
    tokens: Ints
    firsts: Ints

    @classmethod
    def read(cls, split: Split, reader: WordReader) -> "_HeldOut":
        bounds = np.concatenate([[0], *(each[1:] for each in split.document_bounds())])
        hashes = []
        tokens = []
        for block in reader.runs(split.stream):
            starts = block.tokens(np.arange(len(block.hashes) and len(block.hashes) + RUN_WORDS - 1))
            documents = bounds.searchsorted(starts, "right")
            count = len(block.hashes)
            within = documents[:count] == documents[RUN_WORDS - 1 :]
            hashes.append(block.hashes[within])
            tokens.append(starts[:count][within])
        starts = np.concatenate(tokens)
        return cls(split, bounds, np.concatenate(hashes), starts, starts.searchsorted(bounds))


class _HashIndex:
    """The distinct hashes of all held-out runs."""

    def __init__(self, sets: list[_HeldOut]) -> None:
        hashes = np.concatenate([held_out.hashes for held_out in sets])
        hashes.sort()
        self.hashes = np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))
        bits = len(self.hashes).bit_length() + _FILTER_BITS
        self._shift = np.uint64(64 - bits)
        self._filter = np.zeros(2**bits // 8, np.uint8)
        np.bitwise_or.at(self._filter, *self._bits_of(self.hashes))

    def first_seen(self, split: Split, reader: WordReader, name: str) -> Ints:
        """For each hash, the token at which the split first has that run, or -1."""
        seen = np.full(len(self.hashes), -1)
        with progress_bar(f"Searching {name}", split.stream.tokens) as bar:
            for block in reader.runs(split.stream) if len(seen) else ():
                cells, bits = self._bits_of(block.hashes)
                runs = np.flatnonzero(self._filter.take(cells) & bits != 0)
                # A search for sorted keys stays in the CPU's cache.
                runs = runs[block.hashes[runs].argsort()]
                numbers = np.minimum(self.hashes.searchsorted(block.hashes[runs]), len(seen) - 1)
                new = (self.hashes[numbers] == block.hashes[runs]) & (seen[numbers] < 0)
                # As unsigned numbers, the least of -1 and a place is the place.
                np.minimum.at(seen.view(np.uint64), numbers[new], block.tokens(runs[new]).view(np.uint64))
                bar.update(block.first_token - bar.n)
        return seen

    def _bits_of(self, hashes: NDArray[np.uint64]) -> tuple[Ints, NDArray[Any]]:
        tops = (hashes >> self._shift).view(np.int64)
        return tops >> 3, np.uint8(1) << (tops.astype(np.uint8) & 7)


def find_leaks(run: RunPlan) -> list[Leak]:
    """One for each pair of a validation or test set and a corpus that is trained on."""
    reader = WordReader(run.corpora.tokenizer)
    splits = run.corpora.splits
    scored = {(name, of): split for name in splits for of, split in splits[name].items() if of != "train"}
    distinct = {digest(split.identity): split for split in scored.values()}
    sets = {key: _HeldOut.read(split, reader) for key, split in distinct.items()}
    if not sets:
        return []
    index = _HashIndex(list(sets.values()))
    leaks = []
    numbers = {key: _numbers_in(index.hashes, held_out.hashes) for key, held_out in sets.items()}
    for names in _trained_texts(run):
        trained = splits[names[0]]["train"]
        seen = index.first_seen(trained, reader, names[0])
        for (name, of), split in scored.items():
            key = digest(split.identity)
            leaks += [_leak(name, of, sets[key], alias, trained, seen[numbers[key]]) for alias in names]
    order: list[tuple[str, str]] = list(scored)
    return sorted(leaks, key=lambda leak: order.index((leak.corpus, leak.split)))


def _numbers_in(distinct: NDArray[np.uint64], hashes: NDArray[np.uint64]) -> Ints:
    order = hashes.argsort()
    numbers = np.empty(len(hashes), np.int64)
    numbers[order] = distinct.searchsorted(hashes[order])
    return numbers


def _trained_texts(run: RunPlan) -> Iterator[list[str]]:
    """The names of each training text that a stage or a decision draws on."""
    drawn = {name for stage in run.schedule.stages.values() for name in stage.names}
    alike: dict[str, list[str]] = {}
    for name in filter(drawn.__contains__, run.corpora.splits):
        alike.setdefault(digest(run.corpora.splits[name]["train"].identity), []).append(name)
    yield from alike.values()


def _leak(name: str, of: str, held_out: _HeldOut, trained_in: str, trained: Split, seen: Ints) -> Leak:
    """`seen` has the training token of each of the set's runs, or -1."""
    hits = np.flatnonzero(seen >= 0)
    runs = np.diff(held_out.firsts)
    found = np.diff(hits.searchsorted(held_out.firsts))
    leaked = np.flatnonzero(2 * found > runs)
    example = None
    if len(leaked):
        document = int(leaked[found[leaked].argmax()])
        own = hits[slice(*hits.searchsorted(held_out.firsts[document : document + 2]))]
        # The longest unbroken stretch is the copy. A stock phrase may have been seen elsewhere first.
        breaks = np.flatnonzero(np.diff(own, prepend=-2, append=-2) != 1)
        run = own[breaks[np.diff(breaks).argmax()]]
        token = int(held_out.tokens[run])
        stop = int(held_out.bounds[document + 1])
        text = trained.tokenizer.decode(held_out.split.stream.read(token, min(stop, token + _EXAMPLE_TOKENS)))
        example = LeakExample(
            text=" ".join(text.split())[:_EXAMPLE_CHARACTERS],
            runs=int(runs[document]),
            runs_found=int(found[document]),
            held_out=_place(held_out.split, token),
            trained=_place(trained, int(seen[run])),
        )
    too_short = int((runs == 0).sum())
    return Leak(
        *(name, of, trained_in, len(leaked), len(runs), len(leaked) / len(runs), too_short),
        *(len(seen), len(hits), example),
    )


def _place(split: Split, token: int) -> TextPlace:
    document, file, line = split.store.document_at(token) if split.store else (None, None, None)
    return TextPlace(document, file, line, token)
