"""What is left of the corpora that have a `max_passes`."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from copy import deepcopy

from lm_datamodules.ragged import Floats
from lm_datamodules.sampling.epoch import Draw
from lm_datamodules.sampling.passes import Extent, Reading


class Caps:
    """Their positions are read unshuffled here, so no count depends on the order."""

    def __init__(self) -> None:
        self._readings: dict[str, dict[Hashable, Reading]] = {}

    def copy(self) -> "Caps":
        return deepcopy(self) if self._readings else Caps()

    def take(self, draws: Iterable[Draw]) -> None:
        for draw in draws:
            if draw.extent.max_passes:
                self._reading(draw.extent).draw(draw.stream, draw.extent, draw.rows)

    def passes_left(self, extents: Sequence[Extent]) -> dict[str, float]:
        return {each.corpus: self._rows_left(each) / each.windows for each in extents if each.max_passes}

    def limits(self, extents: Sequence[Extent], asked: Floats) -> list[int | None]:
        """The most rows of each draw in an epoch. Names of one corpus share what it has left."""
        wanted = asked.cumsum(axis=0)[-1].tolist()
        together = Counter[str]()
        for extent, rows in zip(extents, wanted, strict=True):
            together[extent.corpus] += rows
        return [
            int(self._rows_left(extent) * (rows and rows / together[extent.corpus]))
            if extent.max_passes
            else None
            for extent, rows in zip(extents, wanted, strict=True)
        ]

    def _reading(self, extent: Extent) -> Reading:
        return self._readings.setdefault(extent.corpus, {}).setdefault(extent.position, Reading())

    def _rows_left(self, extent: Extent) -> int:
        assert extent.max_passes is not None
        own = self._reading(extent)
        elsewhere = sum(each.passes for each in self._readings[extent.corpus].values() if each is not own)
        return own.rows_until(extent.max_passes - elsewhere, extent)
