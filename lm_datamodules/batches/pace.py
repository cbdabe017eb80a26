"""Keep a learning-rate schedule going without a jump when decisions move the end of a stage or of the run.

Where a decision changes the fraction of the steps still to come from x to y, later fractions are multiplied
by x / y. So the schedule goes on from the same point, and still ends with the last step.
"""

from collections.abc import Callable

from lm_datamodules.decisions import Decision


class Pace:
    """It reads each decision of `log` once. The key None stands for the whole run.

    Attributes:
        unfinished: For each stage that ended early: what it had still to come, over what the run had.
    """

    def __init__(self, log: list[Decision]) -> None:
        self.log, self._read = log, 0
        self.unfinished: dict[str, float] = {}
        self._factors: dict[str | None, float] = {}
        self._shrunk: dict[str, float] = {}  # A stage's last step without its decisions, over that with them.

    def catch_up(self) -> None:
        for each in self.log[self._read :]:
            if each.resized is None:
                continue
            done, first, stop, total, change = each.resized
            left = {}
            for key, start, end in ((None, 0, total), (each.stage, first, stop)):
                left[key] = self._factors.get(key, 1) * (end - done) / max(1, end - start)
                if end + change > done:
                    self._factors[key] = left[key] * (end + change - start) / (end + change - done)
            if stop + change <= done and left[None]:
                self.unfinished[each.stage] = left[each.stage] / left[None]
            self._shrunk[each.stage] = self._shrunk.get(each.stage, 1) * stop / max(1, stop + change)
        self._read = len(self.log)

    def step(self, step: int, steps: int | None, stage: str | None = None) -> float:
        if steps is None or stage not in self._factors:
            return step
        return max(0, steps - 1 - self._factors[stage] * (steps - 1 - step))

    def gained(self, stages: list[str], stop_of: Callable[[str], int]) -> float:
        """The steps that decisions have added to these stages, at the present batch size."""
        return sum(
            stop_of(name) - max(1, stop_of(name)) * self._shrunk[name]
            for name in stages
            if name in self._shrunk
        )
