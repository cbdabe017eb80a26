"""One epoch: its shape, and which corpora give its rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lm_datamodules.sampling.mixing import Segments, SkippedRows
from lm_datamodules.sampling.passes import DrawKey, WindowLayout
from lm_datamodules.settings import StageSettings


@dataclass(frozen=True)
class Draw:
    """An epoch takes `rows` windows from one corpus. It was to take `planned` when it began."""

    key: DrawKey
    layout: WindowLayout
    rows: int
    planned: int


class Allocation(NamedTuple):
    """How many of an epoch's rows each corpus gives, and in `segments` which ones."""

    draws: tuple[Draw, ...]
    segments: Segments

    def spliced(self, row: int, rest: "Allocation") -> "Allocation":
        """The same first `row` rows, and then those of `rest`, which may have more corpora after ours."""
        if not row:
            return rest
        segments = self.segments.spliced(row, rest.segments.counts)
        planned = [draw.planned for draw in self.draws] + [0] * (len(rest.draws) - len(self.draws))
        draws = (
            Draw(draw.key, draw.layout, rows, before)
            for draw, rows, before in zip(rest.draws, segments.totals, planned, strict=True)
        )
        return Allocation(tuple(draws), segments)

    def cut(self, row: int) -> "Allocation":
        """Its first `row` rows."""
        nothing = tuple(replace(draw, rows=0, planned=0) for draw in self.draws)
        return self.spliced(row, Allocation(nothing, Segments(np.zeros(len(nothing)))))


@dataclass(frozen=True)
class EpochShape:
    """All of an epoch that a new mix leaves as it is. Steps are counted from this alone.

    The epochs after a stage's early end keep their numbers, and have no rows.

    Attributes:
        size: Its rows, skipped ones included.
        tokens_before: Those of the stage's earlier epochs, skipped ones included.
        full_rows: Its length if nothing is skipped or ended early.
    """

    index: int
    stage: StageSettings
    ends_stage: bool
    seq_len: int
    size: int
    tokens_before: int
    full_rows: int
    skipped: SkippedRows

    @property
    def rows(self) -> int:
        """Those that are served."""
        return self.size - self.skipped.total

    @property
    def tokens_after(self) -> int:
        return self.tokens_before + self.size * self.seq_len

    def size_before(self, row: int) -> int:
        """The rows before the one that is served as `row`, skipped ones included."""
        return int(self.skipped.with_skipped(row))

    def tokens_at(self, row: int) -> int:
        return self.tokens_before + self.size_before(row) * self.seq_len

    def row_length(self, row: int) -> int:
        """The length into which windows are cut in a step that starts at `row`."""
        lengths = self.stage.warmup_lengths
        number = self.tokens_at(row) * len(lengths) // (self.stage.warmup_tokens or 1)
        return lengths[number] if number < len(lengths) else self.seq_len


@dataclass(frozen=True)
class Epoch(EpochShape):
    """It has a draw for each of `stage.drawn`, and for what decisions have mixed in."""

    draws: tuple[Draw, ...]
    segments: Segments

    @property
    def drawn(self) -> list[str]:
        return [draw.key.corpus for draw in self.draws]

    def rows_by_corpus(self, start: int, stop: int) -> dict[str, int]:
        """How many of the rows from `start` to `stop` each corpus gives."""
        return dict(zip(self.drawn, self.skipped.counts(self.segments, start, stop), strict=True))
