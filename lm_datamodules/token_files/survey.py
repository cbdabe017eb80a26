"""What the formats' writers share: a first pass over the tokens, and copying them a block at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.token_files.stream import TokenStream

BLOCK_TOKENS = 1 << 20


@dataclass(frozen=True)
class Vocabulary:
    """What the formats need to know of a tokenizer. `eos_id` is None if it has none."""

    name: str
    size: int
    eos_id: int | None


@dataclass(frozen=True)
class Surveyed:
    """A run of tokens and what a first pass over it found."""

    stream: TokenStream
    name: str
    vocabulary: Vocabulary
    largest: int
    masked: int
    # Borders between documents that have EOS on neither side.
    unmarked: int


def survey(stream: TokenStream, name: str, vocabulary: Vocabulary) -> Surveyed:
    largest = masked = unmarked = 0
    for start, stop in block_ranges(stream):
        ids = stream.read(start, min(stop + 1, stream.tokens))
        largest = max(largest, int(ids.max()))
        if (mask := stream.read_mask(start, stop)) is not None:
            masked += len(mask) - int(np.count_nonzero(mask))
        ends = block_ends(stream, start, stop)
        borders = ends[ends < stream.tokens] - start
        unmarked += int(np.sum((ids[borders - 1] != vocabulary.eos_id) & (ids[borders] != vocabulary.eos_id)))
    return Surveyed(stream, name, vocabulary, largest, masked, unmarked)


def block_ranges(stream: TokenStream) -> Iterator[tuple[int, int]]:
    for start in range(0, stream.tokens, BLOCK_TOKENS):
        yield start, min(start + BLOCK_TOKENS, stream.tokens)


def block_ends(stream: TokenStream, start: int, stop: int) -> NDArray[np.int64]:
    """The ends of non-empty documents in a block. The stream's own end closes the last document."""
    ends = stream.document_ends(start, stop)
    if stop == stream.tokens:
        ends = np.append(ends, stop)
    return ends[np.diff(ends, prepend=start) > 0]


@contextmanager
def create(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def copy_tokens(stream: TokenStream, file: BinaryIO, dtype: np.dtype[Any]) -> None:
    for start, stop in block_ranges(stream):
        file.write(stream.read(start, stop).astype(dtype, copy=False).data)
