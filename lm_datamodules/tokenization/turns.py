"""Where each message lies in a rendered chat: from the end of its header through whatever ends its turn."""

import re
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from lm_datamodules.tokenization.template_input import MARK, THINKING_START, Excerpt
from lm_datamodules.tokenization.template_traits import THINK, TurnFormat

Span = tuple[int, int]


class Marks(NamedTuple):
    """Where each excerpt first opens and closes in the unmarked text, and the `{% generation %}` blocks."""

    opens: dict[int, int]
    closes: dict[int, int]
    blocks: list[Span]


def read_marks(marked: str, expected: str) -> Marks | None:
    """None if the marks have changed what the template wrote."""
    pieces = MARK.split(marked)
    if "".join(pieces[::3]) != expected:
        return None
    marks = Marks({}, {}, [])
    position = 0
    block_start = 0
    for text, number, side in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        position += len(text)
        if number != "-":
            (marks.opens if side == "(" else marks.closes).setdefault(int(number), position)
        elif side == "(":
            block_start = position
        else:
            marks.blocks.append((block_start, position))
    return marks


class TurnFinder:
    """Finds where each turn starts and ends in `text`, the rendered chat.

    `stop` matches white space and then one control token. `shown` holds, by turn, the start and end of each
    excerpt that the template kept.
    """

    def __init__(
        self, text: str, excerpts: list[Excerpt], marks: Marks, turn_format: TurnFormat, stop: re.Pattern[str]
    ) -> None:
        self._text = text
        self._turn_format = turn_format
        self._stop = stop
        self.shown: dict[int, list[tuple[int, int, Excerpt]]] = defaultdict(list)
        for number, excerpt in enumerate(excerpts):
            if number in marks.opens and number in marks.closes:
                self.shown[excerpt.turn].append((marks.opens[number], marks.closes[number], excerpt))
        for found in self.shown.values():
            found.sort()
        self._opens, self._closes = sorted(marks.opens.values()), sorted(marks.closes.values())

    def start(self, turn: int, is_assistant: bool) -> int:
        opens, _, excerpt = self.shown[turn][0]
        header = self._turn_format.header
        earlier = bisect_left(self._closes, opens)
        if is_assistant and header:
            found = self._text.rfind(header, self._closes[earlier - 1] if earlier else 0, opens)
            if found >= 0:
                return found + len(header)
        # Some templates write no header after a tool's result.
        openers = {"reasoning": (THINK + "\n", THINK, THINKING_START), "call": self._turn_format.call_openers}
        own = [opener + excerpt.before for opener in (*openers.get(excerpt.kind, ()), "")]
        return opens - next((len(opening) for opening in own if self._text.endswith(opening, 0, opens)), 0)

    def end(self, turn: int, is_assistant: bool) -> tuple[int, bool]:
        """Where the turn ends, and whether it ends in something at which generation could stop."""
        text = self._text
        turn_format = self._turn_format
        _, closes, excerpt = self.shown[turn][-1]
        later = bisect_left(self._opens, closes + 1)
        limit = self._opens[later] if later < len(self._opens) else len(text)
        closer = turn_format.closer
        if excerpt.kind == "call" and (closer := turn_format.call_closer):
            # Arguments follow the name, and may hold any text but a control token.
            search = text.find if self._stop.fullmatch(closer) else text.rfind
            found = search(closer, closes, limit)
        elif text.startswith(excerpt.after + closer, closes):
            found = closes + len(excerpt.after)
        else:
            found = text.find(closer, closes, limit) if is_assistant else -1
        end = closes if found < 0 else found + len(closer)
        is_closed = found >= 0 and not turn_format.is_open_ended and bool(closer.strip())
        if is_closed or (found >= 0 and self._stop.fullmatch(closer) and closer.isspace()):
            return end, True
        if (stop := self._stop.match(text, end)) and (is_assistant or not turn_format.is_open_ended):
            return stop.end(), True
        return end, False
