"""The articles that wikiextractor writes between `<doc ...>` and `</doc>`."""

import re
from collections.abc import Iterable, Iterator

from lm_datamodules.errors import SourceError
from lm_datamodules.sources.formats import streams
from lm_datamodules.sources.formats.text import text_records
from lm_datamodules.sources.records import Record

# A title's own quotes aren't escaped, so it comes last and runs to the line's end.
_OPENING = re.compile(rb'<doc id="([^"\n]*)"(?: revid="[^"\n]*")? url="([^\n]*?)" title="([^\n]*)">')
_BOM = b"\xef\xbb\xbf"  # Files joined with cat have one at each seam.


def is_wiki(head: bytes) -> bool:
    return _OPENING.match(head.lstrip()) is not None


def wiki_records(blocks: Iterable[bytes], origin: str, split: str, separator: str) -> Iterator[Record]:
    """Each article, or its parts if `split` or `separator` cut it, with its `id`, `url` and `title`."""
    for opening, body, line in _articles(blocks, origin):
        values = (value.decode(errors="replace") for value in opening.groups())
        columns = dict(zip(("id", "url", "title"), values, strict=True))
        parts = text_records(
            [body],
            lambda body=body: (block for block in [body]),  # type: ignore[misc]
            split=split,
            separator=separator,
            origin=origin,
            line=line + 1,
            at_start=False,
        )
        for text, _, start in parts:
            yield text if isinstance(text, Exception) else columns | {"text": text}, origin, start


def _articles(blocks: Iterable[bytes], origin: str) -> Iterator[tuple[re.Match[bytes], bytes, int]]:
    """Each article's opening tag, its text and the tag's line."""
    opening = None
    body = bytearray()
    start = 0
    for number, line in enumerate(streams.lines(blocks), 1):
        if line is None or len(body) > streams.MAX_RECORD_BYTES:
            raise SourceError(f"{origin}, line {number}: {streams.too_large()}")
        bare = line.removeprefix(_BOM).strip()
        tag = _OPENING.fullmatch(bare)
        if opening is None:
            if bare and not tag:
                raise _broken(origin, number, "this text is in no <doc>")
            opening = tag
            start = number
        elif tag:
            break
        elif bare == b"</doc>":
            yield opening, bytes(body), start
            opening = None
            body.clear()
        else:
            body += line
    if opening is not None:
        raise _broken(origin, start, "this <doc> is never closed")


def _broken(origin: str, line: int, cause: str) -> SourceError:
    return SourceError(
        f"{origin}, line {line}: the file starts as wikiextractor's do, but {cause}. Extract it again. To "
        'train on it as it is, with its tags, set split="file".'
    )
