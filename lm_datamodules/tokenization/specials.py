"""Keeps the spellings of special tokens in a record's text apart from those that a template writes.

A template gives one string, in which neither origin shows. So the record's are swapped for placeholders
while it runs.
"""

import re
import uuid
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any

from lm_datamodules.tokenization.rendered import Parts, Place

# Digits survive a template's change of case, and no text holds this many by chance.
KEY = f"{uuid.uuid4().int:039d}"
_PLACEHOLDER = re.compile(rf"~{KEY}~(\d+)~")


class Specials:
    """A tokenizer's special tokens. If they are `parsed`, a record's text may spell them too."""

    def __init__(self, ids: Mapping[str, int], parsed: bool = False) -> None:
        self._ids = ids
        self._parsed = parsed
        self._spellings = sorted(ids, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, self._spellings)) or "(?!)")

    def hide(self, text: str) -> str:
        if self._parsed:
            return text
        return self.pattern.sub(lambda match: f"~{KEY}~{self._spellings.index(match[0])}~", text)

    def hide_within(self, value: Any) -> Any:
        """`hide`, for every string of a JSON value."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide_within(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.hide_within, value))
        return self.hide(value) if isinstance(value, str) else value

    def split(self, text: str, positions: Iterable[int] = ()) -> tuple[Parts, list[Place]]:
        """`text` as parts, with what was hidden put back; and where in them each of `positions` is."""
        parts: Parts = []
        starts, stops = [0], []
        for match in self.pattern.finditer(text):
            parts += [self._reveal(text[starts[-1] : match.start()]), self._ids[match[0]]]
            stops.append(match.start())
            starts.append(match.end())
        parts.append(self._reveal(text[starts[-1] :]))
        stops.append(len(text))
        places = []
        for position in positions:
            run = bisect_right(starts, position) - 1
            places.append(Place(run, len(self._reveal(text[starts[run] : min(position, stops[run])]))))
        return parts, places

    def _reveal(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self._spellings[int(match[1])], text) if KEY in text else text
