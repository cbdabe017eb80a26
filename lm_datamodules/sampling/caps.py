"""What is left of the corpora that have a `max_passes`."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from lm_datamodules.ragged import Floats
from lm_datamodules.sampling.epoch import Draw
from lm_datamodules.sampling.passes import CorpusCursor, WindowLayout


class Caps:
    """A cursor for each capped corpus. It reads unshuffled, so that no count depends on the seed."""

    def __init__(self) -> None:
        self._cursors: dict[str, dict[Hashable, CorpusCursor]] = {}

    def copy(self) -> "Caps":
        made = Caps()
        for corpus, cursors in self._cursors.items():
            made._cursors[corpus] = {position: cursor.copy() for position, cursor in cursors.items()}
        return made

    def take(self, draws: Iterable[Draw]) -> None:
        for draw in draws:
            if draw.layout.max_passes:
                self._cursor(draw.layout).draw(draw.key, draw.layout, draw.rows)

    def passes_left(self, layouts: Sequence[WindowLayout]) -> dict[str, float]:
        return {each.corpus: self._rows_left(each) / each.windows for each in layouts if each.max_passes}

    def limits(self, layouts: Sequence[WindowLayout], asked: Floats) -> list[int | None]:
        """The most rows of each draw in an epoch. Names of one corpus share what it has left."""
        wanted = asked.cumsum(axis=0)[-1].tolist()
        together = Counter[str]()
        for layout, rows in zip(layouts, wanted, strict=True):
            together[layout.corpus] += rows
        return [
            int(self._rows_left(layout) * (rows and rows / together[layout.corpus]))
            if layout.max_passes
            else None
            for layout, rows in zip(layouts, wanted, strict=True)
        ]

    def _cursor(self, layout: WindowLayout) -> CorpusCursor:
        return self._cursors.setdefault(layout.corpus, {}).setdefault(layout.position, CorpusCursor())

    def _rows_left(self, layout: WindowLayout) -> int:
        assert layout.max_passes is not None
        own = self._cursor(layout)
        elsewhere = sum(each.passes for each in self._cursors[layout.corpus].values() if each is not own)
        return own.rows_until(layout.max_passes - elsewhere, layout)
