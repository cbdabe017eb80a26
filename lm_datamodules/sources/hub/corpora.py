"""Sources for the two presets whose rows on the Hub are not their documents."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Literal

from lm_datamodules.documents import Chat, Document, LongText, PieceReader, Remark
from lm_datamodules.errors import BadRecordError, SourceError
from lm_datamodules.sources.base import BaseSource, Source, for_training, parses_special_tokens
from lm_datamodules.sources.hub.layout import HubLayout
from lm_datamodules.sources.hub.source import HubSource
from lm_datamodules.sources.parsed import ParsedSource
from lm_datamodules.sources.records import Record, RecordReader, iterating

_TITLE = re.compile(r" ?= [^=].* = ?\n")
_BLANK_LINE = " \n"  # As in WikiText's own files. On the Hub it is an empty row.

Line = tuple[str, str, int]  # text, origin, line


class TinyShakespeareSource(HubSource):
    """The repository's `input.txt` as one document: the file that nanoGPT trains on."""

    _data_files = "input.txt"

    def _found_layout(self) -> HubLayout:
        return super()._found_layout() | {"options": {"sample_by": "document"}}


class WikiTextArticles(ParsedSource):
    """The articles in a source of WikiText's lines. One starts at ` = Title = ` between blank lines."""

    def __init__(self, lines: Source) -> None:
        super().__init__(
            on_error=lines.on_error, special_tokens="parse" if parses_special_tokens(lines) else "text"
        )
        self.lines = lines

    def attach(self, cache_dir: Path, refresh: bool = False) -> None:
        super().attach(cache_dir, refresh)
        self.lines.attach(cache_dir, refresh)

    def fingerprint(self) -> str:
        return self.lines.fingerprint()

    def identity(self) -> dict[str, Any]:
        return self.lines.identity() | {"regrouped": "wikitext articles"}

    def contents(self) -> frozenset[str]:
        return self.lines.contents()

    def describe(self) -> str:
        return self.lines.describe()

    def explain_empty(self) -> str:
        return self.lines.explain_empty()

    def own_split(self, split: Literal["val", "test"]) -> Source | None:
        lines = self.lines.own_split(split)
        return None if lines is None else WikiTextArticles(lines)

    def branch(self) -> str | None:
        return self.lines.branch()

    def pin(self) -> Any:
        return self.lines.pin()

    def adopt(self, pin: Any) -> None:
        self.lines.adopt(pin)

    def _for_training(self, held_out: Sequence[BaseSource]) -> Source:
        return WikiTextArticles(for_training(self.lines, held_out))

    def _parsed(self, piece: None) -> RecordReader:
        # One piece, because an article can run on into the next file.
        return partial(_articles, self.lines.readers())


def _articles(readers: list[PieceReader]) -> Iterator[Record]:
    article: list[Line] = []
    dropped: list[str] = []
    with iterating(_lines(readers, dropped)) as lines:
        for line, following in pairwise(chain(lines, [("", "", 0)])):
            while dropped:  # Passed on, so that they are counted.
                yield BadRecordError("a broken line", dropped.pop()), line[1], line[2]
            between_blanks = bool(article) and article[-1][0] == following[0] == _BLANK_LINE
            if between_blanks and _TITLE.fullmatch(line[0]):
                yield _joined(article)
                article = []
            if article or line[0] != _BLANK_LINE:
                article.append(line)
    if article:
        yield _joined(article)


def _joined(article: list[Line]) -> Record:
    while article[-1][0] == _BLANK_LINE:
        article.pop()
    return "".join(text for text, _, _ in article), article[0][1], article[0][2]


def _lines(readers: list[PieceReader], dropped: list[str]) -> Iterator[Line]:
    for reader in readers:
        with iterating(reader()) as items:
            expected = None
            for item in items:
                if isinstance(item, Remark):
                    continue
                if not isinstance(item, Document):
                    if item.reason != "empty":
                        dropped.append(item.reason)
                    expected = None
                    yield _BLANK_LINE, "", 0
                    continue
                content, origin, first = item
                if isinstance(content, Chat):
                    raise SourceError(f"{origin}, line {first}: WikiText is plain text, but this is a chat.")
                # A text file that is cut at lines or paragraphs drops its blank lines without a word.
                if expected is not None and first > expected:
                    yield _BLANK_LINE, "", 0
                blocks = content.blocks() if isinstance(content, LongText) else [content]
                for number, text in enumerate(_split_lines(blocks), first):
                    expected = number + 1
                    yield f"{text}\n" if text.strip() else _BLANK_LINE, origin, number


def _split_lines(blocks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        *complete, rest = (rest + block).split("\n")
        yield from complete
    if rest:
        yield rest
