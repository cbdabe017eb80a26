"""Give each document to the training or the validation side, and cut long ones into parts.

Everything here follows from a document's text alone. The constants decide stored tokens, so they are part
of the store's format.

    short document   goes to one side, by its hash
    long, `spread`   t t t v t t t t t t v t t t      the t's are one document, and so is each v
    long, `tail`     t t t t t t t t t t t t v v
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import xxhash

from lm_datamodules.documents import Chat, LongText, PieceReader, Skipped
from lm_datamodules.errors import SourceError
from lm_datamodules.store.checking import LONG_DOCUMENT, Checked, Entry, checked_documents
from lm_datamodules.tokenization import Tokenizer
from lm_datamodules.values import exact

TRAIN, VAL = "train", "val"

# A long document has about this many held-out stretches, within these lengths in characters.
_STRETCHES = 8
_SHORTEST_STRETCH = 512
_LONGEST_STRETCH = 2**15
_LONGEST_WORD = 64  # How far a stretch's border moves on, to stand between words.

# Where tokenizers start a new word anyway, best first: at a lone space; between a word and a line's end or
# common punctuation; after any word. The last may part a letter from its accent, which is no word character.
_CUT_PLACES = (
    re.compile(r"(?<=\S) (?=\S)"),
    re.compile(r"(?<=[^\W_])[\s!-&(-/:-@\u3001\u3002\uff01\uff0c\uff1f]"),
    re.compile(r"(?<=[^\W_])[^\w']"),
)

# Its content, whether it opens a document, and the document's entry if it closes one.
Part = tuple[str | Chat, bool, Entry | None]


@dataclass(frozen=True)
class Holdout:
    """The rule for one source. Two sources under one rule put any text on the same side.

    Attributes:
        lowest: A source that is too small for `fraction` holds out the text with this hash.
        tail: Or it has that one text only, which is then cut as a long one is.
        spread: A long document gives stretches from all through it, and not its end. Its parts on both sides
            keep the hash of the whole, so that a copy of it is recognised under another rule.
    """

    fraction: float
    lowest: int | None = None
    tail: bool = False
    spread: bool = False

    @property
    def surely_whole(self) -> float:
        """A training document of up to so many bytes can't be what is left of a long one."""
        return 0 if self.tail else LONG_DOCUMENT * (1 - self.fraction) / 2

    @property
    def hides_hashes(self) -> bool:
        """Whether a long document's parts have hashes of their own, so that a copy of it goes unseen."""
        return self.fraction > 0 and not self.spread


def decide_holdout(
    readers: Iterable[PieceReader], tokenizer: Tokenizer, skip_errors: bool, wanted: Holdout
) -> Holdout | None:
    """Read until both sides have a document, or fall back as for a tiny source. None if there is no text."""
    threshold = _threshold(wanted.fraction)
    sides = set()
    lowest: Checked | None = None
    distinct = False
    for reader in readers:
        with closing(checked_documents(reader, tokenizer, skip_errors)) as documents:
            for checked in documents:
                if isinstance(checked, Skipped):
                    continue
                _, length, entry = checked
                sides.add(entry.hash < threshold)
                if len(sides) == 2 or length > LONG_DOCUMENT:
                    return wanted
                distinct |= lowest is not None and entry.hash != lowest[2].hash
                if lowest is None or entry.hash < lowest[2].hash:
                    lowest = checked
    if lowest is None:
        return None
    if not distinct and lowest[1] < 2:
        raise SourceError(
            f"{lowest[2].origin} holds one document, which can't be split for validation. "
            "Add documents, name a `val_source`, or set `val_fraction` to 0."
        )
    return replace(wanted, lowest=lowest[2].hash, tail=not distinct)


def route(
    documents: Iterable[Checked | Skipped], holdout: Holdout, tokenizer: Tokenizer
) -> Iterator[tuple[str, Part] | Skipped]:
    """Each part of each document, with its side."""
    threshold = _threshold(holdout.fraction) if holdout.lowest is None else 0
    for checked in documents:
        if isinstance(checked, Skipped):
            yield checked
            continue
        content, length, entry = checked
        if isinstance(content, Chat) or (
            isinstance(content, str) and length <= LONG_DOCUMENT and not holdout.tail
        ):
            yield (
                VAL if entry.hash < threshold or entry.hash == holdout.lowest else TRAIN,
                (content, True, entry),
            )
            continue
        head = max(1, length - math.ceil(length * exact(holdout.fraction)))
        text = _Text(content.blocks() if isinstance(content, LongText) else iter([content]))
        if holdout.spread:
            yield from _spread(text, length, length - head, entry, tokenizer)
            continue
        for part in _as_document(_cut(text, head, tokenizer), entry):
            yield TRAIN, part
        for part in _as_document(_cut(text, length - text.taken, tokenizer), entry):
            yield VAL, part


def _threshold(fraction: float) -> int:
    return int(exact(fraction) * 2**64)


class _Text:
    """Hands out exactly as many characters as asked, however the blocks were cut."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self._block = ""
        self._at = 0
        self.taken = 0

    def peek(self, count: int) -> str:
        """Up to so many of the next characters."""
        while len(self._block) - self._at < count and (block := next(self._blocks, None)) is not None:
            self._block = self._block[self._at :] + block
            self._at = 0
        return self._block[self._at : self._at + count]

    def take(self, count: int) -> str:
        taken = []
        self.taken += count
        while count:
            if self._at == len(self._block):
                block = next(self._blocks, None)
                if block is None:
                    raise SourceError("A long document changed while it was being read. Run again.")
                self._block = block
                self._at = 0
            taken.append(self._block[self._at : self._at + count])
            self._at += len(taken[-1])
            count -= len(taken[-1])
        return "".join(taken)


def _spread(
    text: _Text, length: int, held_out: int, whole: Entry, tokenizer: Tokenizer
) -> Iterator[tuple[str, Part]]:
    """A stretch from the middle of each of some equal sections is held out."""
    count = min(max(2, held_out // _SHORTEST_STRETCH), max(_STRETCHES, held_out // _LONGEST_STRETCH + 1))
    count = min(count, held_out)
    trained = length - held_out
    slack = min(_LONGEST_WORD, min(held_out, trained) // (4 * count))
    waiting = None  # The last training part, which takes the entry.
    opens = True
    size = 0
    for number in range(count + 1):
        before = held_out * number // count
        start = min(length, max(1, trained * (2 * number + 1) // (2 * count)) + before)
        for part in _cut(text, start - text.taken, tokenizer, slack):
            if waiting is not None:
                yield TRAIN, (waiting, opens, None)
                opens = False
            waiting = part
            size += len(part.encode())
        wanted = min(held_out * (number + 1) // count - before, length - text.taken)
        stretch = "".join(_cut(text, wanted, tokenizer, slack))
        if stretch:
            yield VAL, (stretch, True, whole._replace(size=len(stretch.encode())))
    assert waiting is not None
    yield TRAIN, (waiting, opens, whole._replace(size=size))


def _as_document(parts: Iterator[str], whole: Entry) -> Iterator[Part]:
    """With a hash and a size of its own."""
    running = xxhash.xxh3_64()
    size = 0
    opens = True
    part = next(parts, None)
    while part is not None:
        data = part.encode()
        running.update(data)
        size += len(data)
        following = next(parts, None)
        yield part, opens, whole._replace(hash=running.intdigest(), size=size) if following is None else None
        part = following
        opens = False


def _cut(source: _Text, count: int, tokenizer: Tokenizer, slack: int = 0) -> Iterator[str]:
    """The next `count` characters in parts, and up to `slack` more to end a word.

    No parsed special token is cut.
    """
    longest = max(map(len, tokenizer.special_tokens), default=0) * tokenizer.parses_special_tokens
    text = ""
    while count > 0 or text:
        more = min(count, LONG_DOCUMENT + 1 - len(text))
        text = text + source.take(more)
        count = count - more
        if slack and more and not count:
            text = text + source.take(_to_next_word(text[-1] + source.peek(slack)))
        place = _cut_place(text) if len(text) > LONG_DOCUMENT else len(text)
        if longest:
            place = tokenizer.after_special_token(text + source.peek(longest), place)
            more = max(place - len(text), 0)
            text = text + source.take(more)
            count = max(count - more, 0)
        yield text[:place]
        text = text[place:]


def _to_next_word(text: str) -> int:
    """How many characters after the first one come before a place to cut, or 0 if there is none."""
    matches = (pattern.search(text, 1) for pattern in _CUT_PLACES)
    return next((match.start() - 1 for match in matches if match), 0)


def _cut_place(text: str) -> int:
    for pattern in _CUT_PLACES:
        if match := pattern.search(text, LONG_DOCUMENT * 3 // 4):
            return match.start()
    return LONG_DOCUMENT
