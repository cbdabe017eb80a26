"""`Progress.paced_step`, which keeps a user's own schedule from jumping when decisions move the run's end.

Where a decision changes the fraction of the steps still to come from x to y, later fractions are multiplied
by x / y. So the schedule goes on from the same point, and still ends with the last step.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lm_datamodules.decisions import Decision


@dataclass(frozen=True)
class Pace:
    """Those factors by stage, and under None for the whole run."""

    factors: Mapping[str | None, float] = field(default_factory=dict)

    def after(self, decision: Decision) -> "Pace":
        if decision.resized is None:
            return self
        done, first, stop, total, change = decision.resized
        factors = dict(self.factors)
        for key, start, end in ((None, 0, total), (decision.stage, first, stop)):
            left = factors.get(key, 1) * (end - done) / max(1, end - start)
            if end + change > done:
                factors[key] = left * (end + change - start) / (end + change - done)
        return Pace(factors)

    def step(self, step: int, steps: int | None, stage: str | None = None) -> float:
        if steps is None or stage not in self.factors:
            return step
        return max(0, steps - 1 - self.factors[stage] * (steps - 1 - step))
