"""How many of the tokens that a run draws from a corpus are repeats, and whether they come too early.

No row is listed. Each pass is reduced to the fraction of it that is served, and shuffled passes are taken to
be independent, so that the text left unread is the product of what each leaves unread.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from lm_datamodules.analysis.plan.result import PlannedEpochs
from lm_datamodules.batches.plan import RunPlan
from lm_datamodules.sampling.epoch import Draw

# A change of row length skips a little text, so this much of a pass counts as all of it.
_WHOLE = 0.99
# Later passes of an endless stage add next to no new text.
_MOST_PASSES = 64


@dataclass
class _ServedPass:
    """`fraction` of the pass's rows are served. All of them cover `text` tokens, `overlap` times each."""

    shuffled: bool
    text: int = 0
    overlap: float = 1
    fraction: float = 0


class Coverage:
    """What a run serves of each pass over one corpus."""

    def __init__(self, run: RunPlan) -> None:
        self._corpora = run.corpora
        self._position = run.order.position_of
        self._passes: dict[tuple[Hashable, int], _ServedPass] = {}
        # By position, with the rows that an epoch drops or skips: the position moves past those too.
        self._passes_read: dict[Hashable, float] = defaultdict(float)

    def serve(self, draw: Draw, pass_number: int, rows: int) -> None:
        layout = draw.layout
        windows = self._corpora.windows(draw.key)
        served = self._passes.setdefault((self._position(draw), pass_number), _ServedPass(layout.shuffle))
        text = (layout.windows - 1) * min(windows.stride, windows.seq_len) + windows.seq_len
        served.text = max(served.text, text)
        served.overlap = max(1, windows.seq_len / windows.stride)
        served.fraction = min(1, served.fraction + rows / layout.windows)

    def advance(self, draw: Draw, rows: int) -> None:
        self._passes_read[self._position(draw)] += rows / draw.layout.windows

    def unique_tokens(self, drawn: int) -> tuple[int, bool]:
        """How many of the `drawn` tokens come for the first time, and whether that is only an estimate."""
        passes = list(self._passes.values())
        if not passes:
            return 0, False
        if len(passes) == 1 and passes[0].overlap == 1:
            return drawn, False
        largest = max(served.fraction for served in passes)
        if not passes[0].shuffled or largest == 1:
            return min(drawn, max(round(served.text * served.fraction) for served in passes)), largest < 1
        unread = math.prod((1 - served.fraction) ** served.overlap for served in passes)
        return min(drawn, round(self._text * (1 - unread))), True

    def repeats_early(self, drawn: int, cut_short: bool) -> bool:
        """Whether text comes twice while a pass still has some to serve.

        The measure is a pass's rows, and not the source: packing leaves text out and adds padding.
        `cut_short` says that a pass was abandoned, so that the start of the next proves nothing.
        """
        unique, estimated = self.unique_tokens(drawn)
        if not estimated or unique == drawn or unique >= _WHOLE * self._text:
            return False
        began_another = any(pass_number for _, pass_number in self._passes)
        read_a_pass = began_another or max(self._passes_read.values()) >= _WHOLE
        return cut_short or not read_a_pass

    @property
    def _text(self) -> int:
        return max(served.text for served in self._passes.values())


def coverage_by_corpus(run: RunPlan, epochs: list[PlannedEpochs]) -> dict[str, Coverage]:
    """Each corpus's is empty if the run never ends."""
    coverage: dict[str, Coverage] = defaultdict(lambda: Coverage(run))
    if any(planned.count is None for planned in epochs):
        return coverage
    if run.schedule.endless:
        (draw,) = run.schedule[len(run.schedule.epochs) - 1].draws
        _cover_endless(coverage[draw.layout.corpus], draw, epochs)
        return coverage
    for planned in epochs:
        for index in range(planned.first_epoch, planned.first_epoch + (planned.count or 0)):
            for read in run.order[index].reads:
                draw = run.schedule[index].draws[read.numbers[0]]
                covered = coverage[draw.layout.corpus]
                left = sum(planned.mix[number].rows for number in read.numbers)
                covered.advance(draw, left if planned.cut_short else sum(piece.rows for piece in read.slices))
                for piece in read.slices:
                    rows = min(left, piece.rows)
                    left -= rows
                    if rows:
                        covered.serve(draw, piece.serial, min(rows, piece.layout.windows))
                    if rows > piece.layout.windows:
                        covered.serve(draw, piece.serial + 1, rows - piece.layout.windows)
    return coverage


def _cover_endless(coverage: Coverage, draw: Draw, epochs: list[PlannedEpochs]) -> None:
    """The rows that each epoch drops are taken to be spread evenly over the passes."""
    if not epochs:
        return
    served = sum(planned.rows * (planned.count or 0) for planned in epochs)
    earlier_epochs = sum(planned.count or 0 for planned in epochs) - 1
    read = max(served, earlier_epochs * draw.rows + epochs[-1].rows)
    coverage.advance(draw, read if epochs[-1].cut_short else (earlier_epochs + 1) * draw.rows)
    pass_rows = draw.layout.windows
    for pass_number, start in enumerate(range(0, min(read, _MOST_PASSES * pass_rows), pass_rows)):
        coverage.serve(draw, pass_number, min(pass_rows, read - start) * served // read)
