"""One epoch's rows: which corpora give them, in which segments, and which are skipped."""

from dataclasses import dataclass

from lm_datamodules.sampling.mixing import Gaps, Segments
from lm_datamodules.sampling.passes import Extent, Stream
from lm_datamodules.settings import StageSettings


@dataclass(frozen=True)
class Draw:
    """An epoch takes `rows` windows from `stream`. It was to take `planned` when it began."""

    stream: Stream
    extent: Extent
    rows: int
    planned: int


@dataclass(frozen=True)
class Epoch:
    """One epoch of a stage, with a draw for each of `stage.drawn`, and for what decisions have mixed in.

    `tokens_before` are the stage's, skipped ones included. `full_rows` is the epoch's length if nothing is
    skipped or ended early. The epochs after a stage's early end keep their numbers, and have no rows.
    """

    index: int
    stage: StageSettings
    ends_stage: bool
    seq_len: int
    draws: tuple[Draw, ...]
    segments: Segments
    tokens_before: int
    full_rows: int
    gaps: Gaps

    @property
    def rows(self) -> int:
        """Those that are served."""
        return self.segments.rows - self.gaps.total

    @property
    def drawn(self) -> list[str]:
        return [draw.stream.corpus for draw in self.draws]

    @property
    def tokens_after(self) -> int:
        return self.tokens_before + self.segments.rows * self.seq_len

    def tokens_at(self, row: int) -> int:
        return self.tokens_before + int(self.gaps.laid(row)) * self.seq_len

    def rows_by_corpus(self, start: int, stop: int) -> dict[str, int]:
        """How many of the rows from `start` to `stop` each corpus gives."""
        return dict(zip(self.drawn, self.gaps.counts(self.segments, start, stop), strict=True))

    def row_length(self, row: int) -> int:
        """The length into which windows are cut in a step that starts at `row`."""
        lengths = self.stage.warmup_lengths
        number = self.tokens_at(row) * len(lengths) // (self.stage.warmup_tokens or 1)
        return lengths[number] if number < len(lengths) else self.seq_len
