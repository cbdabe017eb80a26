"""Check each document, give it to the training or the validation side, and cut long ones into parts.

Everything here follows from a document's text alone. The constants decide stored tokens, so they are part
of the store's format.
"""

import math
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import orjson
import xxhash

from lm_datamodules.documents import Chat, Document, LongText, PieceReader, Remark, Skipped
from lm_datamodules.errors import BadRecordError, SourceError, printable
from lm_datamodules.sources.formats.streams import count_newlines
from lm_datamodules.tokenization import Tokenizer, UnencodableText
from lm_datamodules.values import exact

LONG_DOCUMENT = 65_536
TRAIN, VAL = "train", "val"
# A remark on each of a piece's first documents, followed by the first special token that it spells, if any.
SAMPLED = Remark.MILD + "sampled "
_SAMPLED_DOCUMENTS = 100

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
    """A piece's documents, checked and hashed. A document's remarks come just before it."""
    documents = reader()
    remarks: list[Remark] = []
    control_tokens = _ControlTokens(tokenizer)
    try:
        for document in documents:
            if isinstance(document, Skipped):
                if isinstance(document, Remark):
                    remarks.append(document)
                else:
                    yield document
                continue
            try:
                checked = _check(document, tokenizer, remarks)
            except BadRecordError as error:
                if not skip_errors:
                    raise
                yield Skipped(error.reason)
            else:
                if control_tokens.left:
                    remarks += control_tokens.look_at(checked[0])
                if remarks:
                    yield from remarks
                yield checked
            remarks.clear()
    finally:
        if isinstance(documents, Generator):
            documents.close()  # Now, not at exit, where a half-read download can abort the interpreter.


class _ControlTokens:
    """Looks for text that is already rendered among a piece's first documents."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.left = 0 if tokenizer.parses_special_tokens else _SAMPLED_DOCUMENTS

    def look_at(self, content: str | LongText | Chat) -> list[Remark]:
        self.left -= 1
        if isinstance(content, Chat) and content.plain:
            content = "".join(content.texts())
        token = self._tokenizer.control_token_in(content) if isinstance(content, str) else None
        return [Remark(SAMPLED + printable(token or ""))]


def decide_holdout(
    readers: Iterable[PieceReader], tokenizer: Tokenizer, skip_errors: bool, fraction: float
) -> Holdout | None:
    """Read until both sides have a document, or fall back as for a tiny source. None if there is no text."""
    threshold = _threshold(fraction)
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
        for part in _cut(text, head, entry, tokenizer):
            yield TRAIN, part
        for part in _cut(text, length - text.taken, entry, tokenizer):
            yield VAL, part


def _threshold(fraction: float) -> int:
    return int(exact(fraction) * 2**64)


def _check(document: Document, tokenizer: Tokenizer, remarks: list[Remark]) -> Checked:
    content, origin, line = document
    if isinstance(content, str):
        data = _utf8(content, tokenizer, origin, line)
        return content, len(content), Entry(xxhash.xxh3_64_intdigest(data), len(data), origin, line)
    if isinstance(content, Chat):
        size = len(_utf8("".join(content.texts()), tokenizer, origin, line))
        labels = [message.role for message in content.messages]
        labels += [label or "" for details in content.details for label in (details.name, details.call_id)]
        labels += [call.id or "" for details in content.details for call in details.calls]
        _utf8("".join(labels), None, origin, line)
        try:
            remarks += tokenizer.check_chat(content)
        except BadRecordError as error:
            raise _located(error, error.reason, origin, line) from None
        return content, 0, Entry(xxhash.xxh3_64_intdigest(_hashed(content)), size, origin, line)
    running = xxhash.xxh3_64()
    length = 0
    size = 0
    block_line = line
    short = ""
    for block in content.blocks():
        data = _utf8(block, tokenizer, origin, block_line)
        running.update(data)
        length = length + len(block)
        size = size + len(data)
        block_line = block_line + count_newlines(data)
        short = short + block if length <= LONG_DOCUMENT else ""
    return short or content, length, Entry(running.intdigest(), size, origin, line)


def _hashed(chat: Chat) -> bytes:
    """Without the reasoning, so that including it moves no chat to the other side."""
    if chat.plain:
        return "".join(chat.texts()).encode()
    return orjson.dumps(
        [[*message[:2], *(call[:2] for call in details.calls)] for message, details in chat.turns()]
    )


def _utf8(text: str, tokenizer: Tokenizer | None, origin: str, line: int) -> bytes:
    try:
        data = text.encode()
        if tokenizer is not None:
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
    remedy = "Fix the record, or set the source's `on_error` to 'skip'."
    return BadRecordError(f"{origin}, line {line}{within}: {cause} {remedy}", reason)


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


def _cut(source: _Text, count: int, whole: Entry, tokenizer: Tokenizer) -> Iterator[Part]:
    """The next `count` characters as a document of their own, in parts. No parsed special token is cut."""
    longest = max(map(len, tokenizer.special_tokens), default=0) * tokenizer.parses_special_tokens
    running = xxhash.xxh3_64()
    size = 0
    first = True
    text = ""
    while count or text:
        more = min(count, LONG_DOCUMENT + 1 - len(text))
        text = text + source.take(more)
        count = count - more
        place = _cut_place(text) if len(text) > LONG_DOCUMENT else len(text)
        if longest:
            place = tokenizer.after_special_token(text + source.peek(longest), place)
            more = max(place - len(text), 0)
            text = text + source.take(more)
            count = max(count - more, 0)
        part = text[:place]
        text = text[place:]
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
