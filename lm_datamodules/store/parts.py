"""Check each document, give it to the training or the validation side, and cut long ones into parts.

Everything here follows from a document's text alone. The constants decide stored tokens, so they are part
of the store's format.
"""

import math
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import orjson
import xxhash

from lm_datamodules.documents import Chat, Document, LongText, PieceReader, Skipped
from lm_datamodules.errors import BadRecordError, SourceError
from lm_datamodules.sources.formats.streams import count_newlines
from lm_datamodules.tokenization import Tokenizer, UnencodableText
from lm_datamodules.values import exact

LONG_DOCUMENT = 65_536
TRAIN, VAL = "train", "val"

# Where tokenizers start a new word anyway, best first: at a lone space; between a word and a line's end or
# common punctuation; after any word. The last may part a letter from its accent, which is no word character.
_CUT_PLACES = (
    re.compile(r"(?<=\S) (?=\S)"),
    re.compile(r"(?<=[^\W_])[\s!-&(-/:-@\u3001\u3002\uff01\uff0c\uff1f]"),
    re.compile(r"(?<=[^\W_])[^\w']"),
)


class Entry(NamedTuple):
    """A document's row in the index."""

    hash: int
    size: int
    origin: str
    line: int


# Its content, whether it opens a document, and the document's entry if it closes one.
Part = tuple[str | Chat, bool, Entry | None]
# A checked document: its content, its length in characters (0 for a chat, which is never cut), its entry.
Checked = tuple[str | LongText | Chat, int, Entry]


@dataclass(frozen=True)
class Holdout:
    """The rule for one source. A tiny source holds out the text with hash `lowest`, or only its `tail`."""

    fraction: float
    lowest: int | None = None
    tail: bool = False


def checked_documents(
    reader: PieceReader, tokenizer: Tokenizer, skip_errors: bool
) -> Generator[Checked | Skipped]:
    documents = reader()
    try:
        for document in documents:
            if isinstance(document, Skipped):
                yield document
                continue
            try:
                checked = _check(document, tokenizer)
            except BadRecordError as error:
                if not skip_errors:
                    raise
                yield Skipped(error.reason)
            else:
                yield checked
    finally:
        if isinstance(documents, Generator):
            documents.close()  # Now, not at exit, where a half-read download can abort the interpreter.


def decide_holdout(
    readers: Iterable[PieceReader], tokenizer: Tokenizer, skip_errors: bool, fraction: float
) -> Holdout | None:
    """Read until both sides have a document, or fall back as for a tiny source. None if there is no text."""
    threshold, sides = _threshold(fraction), set()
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
                    return Holdout(fraction)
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
    return Holdout(fraction, lowest[2].hash, tail=not distinct)


def route(documents: Iterable[Checked | Skipped], holdout: Holdout) -> Iterator[tuple[str, Part] | Skipped]:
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
        for side, count in ((TRAIN, head), (VAL, length - head)):
            for part in _cut(text.take, count, entry):
                yield side, part


def _threshold(fraction: float) -> int:
    return int(exact(fraction) * 2**64)


def _check(document: Document, tokenizer: Tokenizer) -> Checked:
    content, origin, line = document
    if isinstance(content, str):
        data = _utf8(content, tokenizer, origin, line)
        return content, len(content), Entry(xxhash.xxh3_64_intdigest(data), len(data), origin, line)
    if isinstance(content, Chat):
        texts = [text for message in content.messages for text in message if text]
        size = len(_utf8("".join(texts), tokenizer, origin, line))
        size -= sum(len(message.role.encode()) for message in content.messages)
        try:
            tokenizer.check_chat(content)
        except BadRecordError as error:
            raise _located(error, error.reason, origin, line) from None
        turns = orjson.dumps([message[:2] for message in content.messages])
        # Without the reasoning, so that including it moves no chat to the other side.
        return content, 0, Entry(xxhash.xxh3_64_intdigest(turns), size, origin, line)
    running, length, size, block_line, short = xxhash.xxh3_64(), 0, 0, line, ""
    for block in content.blocks():
        data = _utf8(block, tokenizer, origin, block_line)
        running.update(data)
        length, size, block_line = length + len(block), size + len(data), block_line + count_newlines(data)
        short = short + block if length <= LONG_DOCUMENT else ""
    return short or content, length, Entry(running.intdigest(), size, origin, line)


def _utf8(text: str, tokenizer: Tokenizer, origin: str, line: int) -> bytes:
    try:
        data = text.encode()
        tokenizer.check(text)
    except UnicodeEncodeError as error:
        cause = f"the text has a lone surrogate, U+{ord(text[error.start]):04X}, which is not a character."
        raise _located(cause, "lone surrogate", origin, line, text.count("\n", 0, error.start)) from None
    except UnencodableText as error:
        raise _located(error, error.reason, origin, line, text.count("\n", 0, error.offset)) from None
    return data


def _located(cause: object, reason: str, origin: str, line: int, lines_in: int = 0) -> BadRecordError:
    # A record's newlines are not always its file's: in JSON they are escapes on one line.
    within = f" (line {lines_in + 1:,} of the text that starts there)" if lines_in else ""
    remedy = "" if "on_error" in str(cause) else " Fix the record, or set the source's `on_error` to 'skip'."
    return BadRecordError(f"{origin}, line {line}{within}: {cause}{remedy}", reason)


class _Text:
    """Hands out exactly as many characters as asked, however the blocks were cut."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._block, self._at = blocks, "", 0

    def take(self, count: int) -> str:
        taken = []
        while count:
            if self._at == len(self._block):
                block = next(self._blocks, None)
                if block is None:
                    raise SourceError("A long document changed while it was being read. Run again.")
                self._block, self._at = block, 0
            taken.append(self._block[self._at : self._at + count])
            self._at += len(taken[-1])
            count -= len(taken[-1])
        return "".join(taken)


def _cut(take: Callable[[int], str], count: int, whole: Entry) -> Iterator[Part]:
    """The next `count` characters as a document of their own, in parts."""
    running, size, first, text = xxhash.xxh3_64(), 0, True, ""
    while count or text:
        more = min(count, LONG_DOCUMENT + 1 - len(text))
        text, count = text + take(more), count - more
        place = _cut_place(text) if len(text) > LONG_DOCUMENT else len(text)
        part, text = text[:place], text[place:]
        data = part.encode()
        running.update(data)
        size += len(data)
        yield part, first, None if count or text else whole._replace(hash=running.intdigest(), size=size)
        first = False


def _cut_place(text: str) -> int:
    for pattern in _CUT_PLACES:
        if match := pattern.search(text, LONG_DOCUMENT * 3 // 4):
            return match.start()
    return LONG_DOCUMENT
