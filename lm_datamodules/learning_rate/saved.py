"""A schedule's state in a checkpoint. Up to format 3 there is none, and it follows from the last rate."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from lm_datamodules.batches.run import Run
from lm_datamodules.learning_rate.curve import RateCurve, decayed_at
from lm_datamodules.learning_rate.rates import RatesState, Reached
from lm_datamodules.learning_rate.settings import ScheduleSettings
from lm_datamodules.learning_rate.spans import ScheduleSpan, spans_of

RATES_KEY = "lm_schedule"


@dataclass(frozen=True)
class SavedRates:
    """What a checkpoint says about its schedule.

    Attributes:
        last_rate: Of the first parameter group, in the last step.
        was_rising: Whether that is above the last rate that the history has from before it.
        mid_step: Whether the checkpoint was saved within a step, and so has that one's rate.
        model: The hyperparameters, if they are those of one of our modules.
    """

    state: RatesState | None
    last_rate: float | None = None
    was_rising: bool = False
    mid_step: bool = False
    model: dict[str, Any] | None = None

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> Self:
        optimizers = checkpoint.get("optimizer_states") or [{}]
        groups = optimizers[0].get("param_groups") or [{}]
        model = checkpoint.get("hyper_parameters") if "lm_models" in checkpoint else None
        rate = groups[0].get("lr")
        ours = checkpoint.get("lm_datamodules", {})
        points = ours.get("history", {}).get("training", ())
        earlier = [point[-1] for point in points if point[0] < checkpoint["global_step"]]
        was_rising = rate is not None and all(each < rate for each in earlier[-1:])
        return cls(
            checkpoint.get(RATES_KEY), rate, was_rising, ours.get("random", {}).get("mid_step", False), model
        )

    def for_run(self, settings: ScheduleSettings, run: Run, step: int, peak: float | None) -> RatesState:
        """`peak` is the one that the saved run had."""
        if self.state is not None:
            return self.state
        return {
            span.name: self._reached(span, step, peak).to_dict()
            for span in spans_of(settings, run)
            if span.position(step) and span.name not in (settings.stage_schedules or ())
        }

    def _reached(self, span: ScheduleSpan, step: int, peak: float | None) -> Reached:
        position, planned = span.position(step), span.planned
        as_planned = Reached(span.settings.schedule, position, span.length, planned, planned)
        model = self.model or {}
        then = replace(
            span.settings, final_lr_fraction=model.get("final_lr_fraction", span.settings.final_lr_fraction)
        )
        is_other_shape = model.get("schedule", then.schedule) != then.schedule
        if self.last_rate is None or not peak or is_other_shape or position == span.position(step - 1):
            return as_planned
        fraction = self.last_rate / peak
        rate_at = span.position(step + self.mid_step)
        if fraction > 1 or math.isclose(fraction, planned.fraction(rate_at, then), abs_tol=1e-12):
            return as_planned
        at_floor = math.isclose(fraction, then.final_lr_fraction)
        if planned.warmed(position) < 1 and self.was_rising and not at_floor:
            curve = RateCurve(rate_at / fraction, math.inf, math.inf)
        else:
            decayed = 1.0 if at_floor else decayed_at(fraction, then)
            if position < rate_at < planned.decay_end:  # One step back along the line to the end.
                decayed = max(
                    0.0, decayed - (1 - decayed) * (rate_at - position) / (planned.decay_end - rate_at)
                )
            curve = RateCurve(0.0, position, position / decayed if decayed else math.inf, 0.0, decayed)
        return Reached(then.schedule, position, span.length, curve, curve)
