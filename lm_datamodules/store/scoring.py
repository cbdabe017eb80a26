"""Run a scorer over a split's documents. That may take days, so each score goes into a journal at once.

The journal has a pair for each document: where it ends, and its score. Jobs that share a cache write a
document's pair at the same offset, so they need no lock.
"""

import logging
import math
import struct
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise, tee
from pathlib import Path
from typing import Any, BinaryIO, SupportsFloat

import numpy as np

from lm_datamodules.errors import ConfigError
from lm_datamodules.files.writing import writing_to
from lm_datamodules.ragged import Ints
from lm_datamodules.scorer import Scorer, TokenizedDocument
from lm_datamodules.store.build import progress_bar
from lm_datamodules.store.split import Split

_PAIR = struct.Struct("<qd")
_NO_MORE = object()

logger = logging.getLogger("lm_datamodules")


def open_journal(path: Path) -> BinaryIO:
    """Unbuffered, so that a killed process loses nothing."""
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return path.open("r+b", buffering=0)


def complete_journal(journal: BinaryIO, split: Split, scorer: Scorer, label: str) -> None:
    """Score the documents that it lacks."""
    done, tokens = _scored_so_far(journal, split)
    if tokens == split.stream.tokens:
        return
    if done:
        logger.info("Scoring %s goes on after %s documents", label, f"{done:,}")
    journal.seek(done * _PAIR.size)
    every = (span for bounds in split.document_bounds() for span in pairwise(bounds.tolist()))
    asked, answered = tee(islice(every, done, None))
    documents = (_document(split, start, stop) for start, stop in asked if start < stop)
    name = type(scorer).__name__
    with progress_bar(f"Scoring {label}", split.stream.tokens - tokens) as bar:
        scores = scorer.score(documents, split.tokenizer)
        if not isinstance(scores, Iterable):
            raise ConfigError(f"{name}.score() gave {scores!r:.60}. Yield a number for each document.")
        scores = iter(scores)
        for number, (start, stop) in enumerate(answered, start=done + 1):
            score = next(scores, _NO_MORE) if start < stop else 0.0
            if score is _NO_MORE:
                raise _out_of_step(journal, name, "fewer")
            pair = _PAIR.pack(stop, _checked(score, name, number))
            with writing_to(Path(journal.name).parent):
                journal.write(pair)
            bar.update(stop - start)
    if next(scores, _NO_MORE) is not _NO_MORE:
        raise _out_of_step(journal, name, "more")


def journal_pairs(journal: BinaryIO, split: Split) -> Iterator[Ints]:
    """Its pairs in blocks, with the scores as bits, up to the first that is missing or damaged."""
    journal.seek(0)
    for bounds in split.document_bounds():
        ends = bounds[1:]
        data = journal.read(len(ends) * _PAIR.size)
        pairs = np.frombuffer(data, "<i8", len(data) // _PAIR.size * 2).reshape(-1, 2)
        is_whole = np.logical_and.accumulate(pairs[:, 0] == ends[: len(pairs)])
        yield pairs[is_whole]
        if is_whole.sum() < len(ends):
            return


def _scored_so_far(journal: BinaryIO, split: Split) -> tuple[int, int]:
    """The documents, and their tokens."""
    documents = 0
    tokens = 0
    for pairs in journal_pairs(journal, split):
        documents += len(pairs)
        tokens = int(pairs[:, 0].max(initial=tokens))
    return documents, tokens


def _document(split: Split, start: int, stop: int) -> TokenizedDocument:
    ids = split.stream.read(start, stop).astype(np.int64)
    mask = split.stream.read_mask(start, stop)
    return TokenizedDocument(ids, np.ones(len(ids), np.bool_) if mask is None else mask.astype(np.bool_))


def _out_of_step(journal: BinaryIO, scorer: str, amount: str) -> ConfigError:
    journal.truncate(0)  # Its scores may be those of other documents.
    return ConfigError(f"{scorer}.score() gave {amount} scores than there are documents. Yield one for each.")


def _checked(score: Any, scorer: str, number: int) -> float:
    is_one_number = isinstance(score, SupportsFloat) and not getattr(score, "ndim", 0)
    if is_one_number and math.isfinite(score):
        return float(score)
    raise ConfigError(
        f"{scorer} gave {score!r:.60} for training document {number:,}. Give a finite number for each."
    )
