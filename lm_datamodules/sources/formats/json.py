"""JSON Lines, and JSON arrays read one element at a time."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain

import orjson

from lm_datamodules.errors import BadRecordError, SourceError
from lm_datamodules.sources.chats import opens_a_chat
from lm_datamodules.sources.formats import streams
from lm_datamodules.sources.records import Record

_SPACE = re.compile(r"[ \t\n]*")
_TOO_DEEP = "the record is nested about 1,000 levels deep or more, which is over the limit."
# A value cut off by the end of a block fails, or seems complete, within this many characters of it.
_LOOKAHEAD = 16


def json_layout(head: bytes, named: str) -> str:
    """Whether a file holds a value a line ("jsonl") or not ("json"). Extensions often get it wrong."""
    first, newline, rest = head.lstrip().partition(b"\n")
    if first.rstrip() in (b"[", b"{"):
        return "json"
    if first.startswith(b"["):
        is_chat = re.match(rb'\[\s*\{\s*"(role|from|content|value)"', first) is not None
        if not newline:
            return named if is_chat else "json"
        if isinstance(_parse_leniently(first), BadRecordError):
            return named if rest.lstrip().startswith(b"[") else "json"
        return "jsonl" if rest.strip() else named if is_chat else "json"
    continued = newline and first.rstrip().endswith((b",", b"[", b"{", b":"))
    return named if continued or not first.startswith((b"{", b'"')) else "jsonl"


def jsonl_records(blocks: Iterable[bytes], origin: str, first_line: int) -> Iterator[Record]:
    loads = orjson.loads
    for number, line in enumerate(streams.lines(blocks), first_line):
        if line is None:
            yield streams.too_large(), origin, number
            continue
        try:
            record = loads(line)
        except orjson.JSONDecodeError:
            # Files joined with cat have a BOM at each seam.
            if not (line := line.removeprefix(codecs.BOM_UTF8)).strip():
                continue
            record = _parse_leniently(line)
        yield record, origin, number


def _parse_leniently(line: bytes) -> object:
    """Python's own parser takes the NaN that its writer writes, and words its errors better."""
    try:
        return json.loads(line.decode())
    except UnicodeDecodeError as error:
        return streams.bad_utf8(line[error.start])
    except RecursionError:
        return BadRecordError(_TOO_DEEP, "nested too deeply")
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
    except ValueError as error:
        cause = str(error)
    return BadRecordError(f"broken JSON ({cause}). Each line must hold one whole record.", "broken JSON")


def json_records(blocks: Iterable[bytes], origin: str, find_chats: bool) -> Iterator[Record]:
    """The elements of top-level arrays, and any other top-level values.

    With `find_chats`, an array of messages is one record: its turns are not documents of their own.
    """
    scanner = _Scanner(blocks, origin)
    while char := scanner.next_char():
        if char != "[":
            yield scanner.record()
            continue
        elements = _elements(scanner)
        if (first := next(elements, None)) is None:
            continue
        if find_chats and opens_a_chat(first[0]):
            yield _as_one_record(first, elements)
        else:
            yield first
            yield from elements


def _elements(scanner: "_Scanner") -> Iterator[Record]:
    scanner.position += 1
    while scanner.next_char() != "]":
        yield scanner.record()
        if scanner.next_char() == ",":
            scanner.position += 1
        elif scanner.next_char() != "]":
            raise scanner.broken("broken or cut-off JSON (expected ',' or ']').", scanner.position)
    scanner.position += 1


def _as_one_record(first: Record, others: Iterator[Record]) -> Record:
    turns: list[object] = []
    size = 0
    broken = None
    for turn, origin, line in chain([first], others):
        if (size := size + len(str(turn))) > streams.MAX_RECORD_BYTES:
            raise SourceError(f"{origin}, line {first[2]}: {streams.too_large()}")
        if isinstance(turn, BadRecordError):
            broken = broken or (turn, origin, line)
        turns.append(turn)
    return broken or (turns, first[1], first[2])


class _Scanner:
    def __init__(self, blocks: Iterable[bytes], origin: str) -> None:
        self._texts = codecs.iterdecode(blocks, "utf-8", "surrogateescape")
        self._origin = origin
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._line = 1
        self._counted = 0
        self.position = 0

    def _line_at(self, position: int) -> int:
        self._line += self._buffer.count("\n", self._counted, position)
        self._counted = position
        return self._line

    def _read_more(self) -> bool:
        """Double what is unread, so that parsing a long record again and again stays linear."""
        texts = []
        wanted = len(self._buffer) - self.position
        for text in self._texts:
            texts.append(text)
            wanted -= len(text)
            if wanted <= 0:
                break
        if texts:
            self._line_at(self.position)
            self._buffer = "".join([self._buffer[self.position :], *texts])
            self.position = self._counted = 0
        return bool(texts)

    def next_char(self) -> str:
        while True:
            space = _SPACE.match(self._buffer, self.position)
            self.position = space.end() if space else self.position
            if self.position < len(self._buffer) or not self._read_more():
                return self._buffer[self.position : self.position + 1]

    def broken(self, cause: object, position: int) -> SourceError:
        return SourceError(
            f"{self._origin}, line {self._line_at(position)}: {cause} Repair the file: in a JSON array "
            "there is no telling where the next record starts, so it can't be skipped."
        )

    def record(self) -> Record:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self.position)
                if end < len(self._buffer) - _LOOKAHEAD or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                if len(self._buffer) - self.position > streams.MAX_RECORD_BYTES:
                    raise self.broken(streams.too_large(), self.position) from None
                at_end = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - _LOOKAHEAD
                if not (at_end and self._read_more()):
                    cause = f"broken or cut-off JSON ({error.msg.removesuffix(' at')})."
                    raise self.broken(cause, error.pos) from None
            except RecursionError:
                raise self.broken(_TOO_DEEP, self.position) from None
            except ValueError as error:
                raise self.broken(f"broken JSON ({error}).", self.position) from None
        start = self.position
        self.position = end
        if end - start > streams.MAX_RECORD_BYTES:
            raise self.broken(streams.too_large(), start)
        if not self._buffer.isascii() and (escaped := streams.ESCAPED_BYTE.search(self._buffer, start, end)):
            value = streams.bad_utf8(ord(escaped.group()) - 0xDC00)
            start = escaped.start()
        return value, self._origin, self._line_at(start)
