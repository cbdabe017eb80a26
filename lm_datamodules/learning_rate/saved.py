"""A schedule's state in a checkpoint: how far each span has come, or else only the last rate."""

import math
from dataclasses import dataclass, replace
from typing import Any

from lm_datamodules.batches.plan import RunPlan
from lm_datamodules.learning_rate.curve import RateCurve, decayed_at
from lm_datamodules.learning_rate.rates import RatesState, Reached
from lm_datamodules.learning_rate.settings import ScheduleSettings
from lm_datamodules.learning_rate.spans import ScheduleSpan, spans_of


@dataclass(frozen=True)
class LastRate:
    """Of the first parameter group.

    Attributes:
        was_rising: Whether it is above the last one that the history has from before it.
        mid_step: Whether the checkpoint was saved within a step, and so has that step's rate.
        model: The `learning_rate`, `schedule` and `final_lr_fraction` then, if the module is one of ours.
    """

    rate: float
    was_rising: bool
    mid_step: bool
    model: dict[str, Any]


@dataclass(frozen=True)
class SavedRates:
    """With neither, the rates are those of a run that had this schedule from its start."""

    spans: RatesState | None = None
    last_rate: LastRate | None = None

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "SavedRates":
        last = saved.get("last_rate")
        return cls(saved.get("spans"), last and LastRate(**last))

    def to_dict(self) -> dict[str, Any]:
        return {"spans": self.spans, "last_rate": self.last_rate and vars(self.last_rate)}

    @property
    def learning_rate(self) -> float | None:
        return self.last_rate.model.get("learning_rate") if self.last_rate else None

    def for_plan(
        self, settings: ScheduleSettings, plan: RunPlan, step: int, peak: float | None
    ) -> RatesState:
        """`peak` is the one that the saved run had."""
        if self.spans is not None:
            return self.spans
        return {
            span.name: self._reached(span, step, peak).to_dict()
            for span in spans_of(settings, plan)
            if span.position(step) and span.name not in (settings.stage_schedules or ())
        }

    def _reached(self, span: ScheduleSpan, step: int, peak: float | None) -> Reached:
        position = span.position(step)
        curve = span.planned
        if self.last_rate is not None and peak and position > span.position(step - 1):
            curve = _through_last_rate(span, step, self.last_rate, peak)
        return Reached(span.settings.schedule, position, span.length, curve, curve)


def _through_last_rate(span: ScheduleSpan, step: int, last: LastRate, peak: float) -> RateCurve:
    """The planned curve, unless the run was on another."""
    planned = span.planned
    if last.model.get("schedule", span.settings.schedule) != span.settings.schedule:
        return planned
    floor = last.model.get("final_lr_fraction", span.settings.final_lr_fraction)
    then = replace(span.settings, final_lr_fraction=floor)
    fraction = last.rate / peak
    position = span.position(step)
    rate_at = span.position(step + last.mid_step)
    if fraction > 1 or math.isclose(fraction, planned.fraction(rate_at, then), abs_tol=1e-12):
        return planned
    if math.isclose(fraction, floor):
        return RateCurve(0.0, position, position, 0.0, 1.0)
    if planned.warmed(position) < 1 and last.was_rising:
        return RateCurve(rate_at / fraction, math.inf, math.inf)
    decayed = decayed_at(fraction, then)
    if position < rate_at < planned.decay_end:  # One step back along the line to the end.
        decayed = max(0.0, decayed - (1 - decayed) * (rate_at - position) / (planned.decay_end - rate_at))
    return RateCurve(0.0, position, position / decayed if decayed else math.inf, 0.0, decayed)
