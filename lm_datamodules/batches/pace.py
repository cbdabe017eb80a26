"""Keep a user's own schedule going without a jump when decisions move the end of a stage or of the run.

Where a decision changes the fraction of the steps still to come from x to y, later fractions are multiplied
by x / y. So the schedule goes on from the same point, and still ends with the last step.
"""

from lm_datamodules.decisions import Decision


class Pace:
    """It reads each decision of `log` once. The key None stands for the whole run."""

    def __init__(self, log: list[Decision]) -> None:
        self.log, self._read = log, 0
        self._factors: dict[str | None, float] = {}

    def catch_up(self) -> None:
        for each in self.log[self._read :]:
            if each.resized is None:
                continue
            done, first, stop, total, change = each.resized
            for key, start, end in ((None, 0, total), (each.stage, first, stop)):
                left = self._factors.get(key, 1) * (end - done) / max(1, end - start)
                if end + change > done:
                    self._factors[key] = left * (end + change - start) / (end + change - done)
        self._read = len(self.log)

    def step(self, step: int, steps: int | None, stage: str | None = None) -> float:
        if steps is None or stage not in self._factors:
            return step
        return max(0, steps - 1 - self._factors[stage] * (steps - 1 - step))
