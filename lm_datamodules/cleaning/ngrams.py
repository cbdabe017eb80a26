"""A hash of every run of 13 words in a token stream, with no Python step for a token or a word.

A word is a run of letters, marks and digits, in any letter case. In scripts that are written without spaces,
each character is one. Both hashes are polynomials, of a word's characters and of a run's words: with
s[i] the sum of x[j] * B**j over j < i, the items from a to b hash to (s[b] - s[a]) / B**a, wherever they lie.
"""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.ragged import Ints, ranges, running_total
from lm_datamodules.token_files.stream import TokenStream
from lm_datamodules.tokenization import Tokenizer

RUN_WORDS = 13

_BLOCK_TOKENS = 2**16  # Its arrays stay in the CPU's cache.
_ENDS_BLOCKS = 16  # Document ends are looked up for so many blocks at once.
_BASE = 0x9E3779B97F4A7C15
_LONGEST_CHARACTER = 4  # Bytes.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# A character's code is 0 between words, and else its lower case, with this bit if it is a word by itself.
_ALONE = 1 << 30
_UNKNOWN = 1 << 31


class WordRuns(NamedTuple):
    """Run i is words i to i + 12. `tokens` gives where those start in the stream."""

    hashes: NDArray[np.uint64]
    earlier: Ints  # The tokens of the words that came in the blocks before.
    word_starts: Ints
    token_starts: Ints
    first_token: int

    def tokens(self, words: Ints) -> Ints:
        own = words >= len(self.earlier)
        found = np.empty_like(words)
        found[~own] = self.earlier[words[~own]]
        starts = self.word_starts[words[own] - len(self.earlier)]
        found[own] = self.first_token + self.token_starts.searchsorted(starts, "right") - 1
        return found


class WordReader:
    """Learns the spelling of each token, and the code of each character, when it first meets them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spellings = bytearray(b" ")
        self._starts = np.zeros(tokenizer.vocab_size, np.int64)
        self._sizes = np.full(tokenizer.vocab_size, -1)
        self._sizes[list(tokenizer.special_tokens.values())] = 1
        self._codes = np.full(2**21, _UNKNOWN, np.uint32)
        self._ascii = bytes(_code_of(byte) if byte < 128 else 0 for byte in range(256))

    def runs(self, stream: TokenStream) -> Iterator[WordRuns]:
        """Each run once, in order. A document's end closes a word, and runs go on across it."""
        words = np.empty(0, np.uint64)
        tokens = np.empty(0, np.int64)
        first = taken = ends_until = 0
        while first < stream.tokens:
            stop = min(stream.tokens, first + _BLOCK_TOKENS)
            text, token_starts = self._text(stream.read(first, stop))
            text[:taken] = ord(" ")
            if stop > ends_until:
                ends = stream.document_ends(first, ends_until := first + _ENDS_BLOCKS * _BLOCK_TOKENS)
            breaks = token_starts[ends[slice(*ends.searchsorted([first, stop]))] - first]
            hashes, starts = self._words(text, breaks)
            # The last word, or a character after it, may go on in the next block, which starts with it.
            last = starts.searchsorted(len(text) - _LONGEST_CHARACTER, "right") - 1
            again = int(token_starts.searchsorted(starts[last], "right")) - 1 if last >= 0 else 0
            if stop < stream.tokens and again:
                taken = starts[last] - token_starts[again]
                hashes = hashes[:last]
            else:
                taken = 0
                again = stop - first
            words = np.concatenate([words, hashes])
            block = WordRuns(_run_hashes(words), tokens, starts, token_starts, first)
            yield block
            kept = np.arange(max(0, len(words) - RUN_WORDS + 1), len(words))
            words = words[kept]
            tokens = block.tokens(kept)
            first = first + again

    def _text(self, ids: NDArray[Any]) -> tuple[NDArray[np.uint8], Ints]:
        """Their bytes, with a space for a special token, and where each one's start."""
        ids = ids.astype(np.int64)
        if ids.min() < 0 or ids.max() >= len(self._sizes):
            self._tokenizer.decode(ids)  # It raises, and names the id.
        if (sizes := self._sizes.take(ids)).min() < 0:
            for id_ in np.unique(ids[sizes < 0]).tolist():
                spelling = self._tokenizer.token_bytes(id_)
                self._starts[id_] = len(self._spellings)
                self._sizes[id_] = len(spelling)
                self._spellings += spelling
            sizes = self._sizes.take(ids)
        spellings = np.frombuffer(self._spellings, np.uint8)
        starts = self._starts.take(ids)
        if sizes.min() == sizes.max() == 1:
            return spellings.take(starts), np.arange(len(ids) + 1)
        return spellings.take(ranges(starts, sizes)), running_total(sizes)

    def _words(self, text: NDArray[np.uint8], breaks: Ints) -> tuple[NDArray[np.uint64], Ints]:
        """Each word's hash and first byte. No word goes on across one of `breaks`."""
        letters = np.frombuffer(text.tobytes().translate(self._ascii), np.uint8)
        codes = letters.astype(np.uint32)
        in_word = letters != 0
        follows = np.zeros(len(text) + 1, np.bool_)  # Whether the byte would carry a word on.
        follows[1:] = in_word
        if len(leads := np.flatnonzero(text >= 0xC0)):
            found, ends = self._characters(text, leads)
            codes[leads] = found
            in_word[leads] = found != 0
            follows[ends] = (found != 0) & (found < _ALONE)
            follows[leads[found >= _ALONE]] = False
        follows[breaks] = False
        starts = np.flatnonzero(in_word > follows[:-1])
        powers, inverses = _powers(len(text).bit_length(), np.uint32)
        codes *= powers[: len(codes)]
        sums = np.add.reduceat(codes, starts, dtype=np.uint32)
        hashes = (sums * inverses.take(starts)).astype(np.uint64) * np.uint64(_BASE)
        return hashes ^ (hashes >> np.uint64(29)), starts

    def _characters(self, text: NDArray[np.uint8], leads: Ints) -> tuple[NDArray[np.uint32], Ints]:
        """The codes of the UTF-8 characters that start at `leads`, and where they end."""
        first = text.take(leads).astype(np.int32)
        sizes = 2 + (first >= 0xE0).astype(np.int32) + (first >= 0xF0)
        points = first & (0x7F >> sizes)
        for offset in range(1, _LONGEST_CHARACTER):
            points = points << 6 | text.take(leads + offset, mode="clip") & 0x3F
        points >>= 6 * (_LONGEST_CHARACTER - sizes)
        for point in np.unique(points[self._codes.take(points) == _UNKNOWN]).tolist():
            self._codes[point] = _code_of(point)
        return self._codes.take(points), np.minimum(leads + sizes, len(text))


def _code_of(point: int) -> int:
    if point > 0x10FFFF or unicodedata.category(character := chr(point))[0] not in "LMN":
        return 0
    return ord(character.casefold()[0]) | _ALONE * unicodedata.name(character, "").startswith(_UNSPACED)


def _run_hashes(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    powers, inverses = _powers(len(words).bit_length(), np.uint64)
    sums = np.zeros(len(words) + 1, np.uint64)
    count = max(0, len(words) - RUN_WORDS + 1)
    np.cumsum(words * powers[: len(words)], out=sums[1:])
    hashes: NDArray[np.uint64] = (sums[RUN_WORDS:] - sums[:count]) * inverses[:count]
    return hashes


@lru_cache(maxsize=8)
def _powers(bits: int, dtype: type) -> list[NDArray[Any]]:
    """The first 2**bits powers of the base and of its inverse, which wrap around."""
    bases = (_BASE, pow(_BASE, -1, 2**64))
    return [np.full(2**bits, base, np.uint64).cumprod().astype(dtype) for base in bases]
