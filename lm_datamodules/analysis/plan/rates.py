"""The learning rate at each stage's start, peak and end."""

from bisect import bisect_left
from collections.abc import Iterator

from lm_datamodules.analysis.plan.result import PlannedRate
from lm_datamodules.analysis.plan.run import Followed
from lm_datamodules.batches.plan import RunPlan
from lm_datamodules.learning_rate.rates import Rates
from lm_datamodules.learning_rate.settings import ScheduleSettings

# A schedule's settings, and its peak if that is known.
GivenSchedule = tuple[ScheduleSettings, float | None]


def planned_rates(run: RunPlan, followed: Followed, given: GivenSchedule | None) -> Iterator[PlannedRate]:
    """Of the steps that are still to come. It refuses what `fit` would."""
    if given is None or run.last_step is None:
        return
    settings, peak = given
    done = run.steps_at(followed.place)
    saved = followed.rates.for_plan(settings, run, done, followed.rates.learning_rate)
    rates = Rates(settings, run, done, saved)
    for stage in run.schedule.stages:
        first, stop = run.span_of(stage)
        if steps := range(max(first, done), min(stop or 0, run.last_step)):
            yield _of_stage(rates, stage, steps, peak)


def _of_stage(rates: Rates, stage: str, steps: range, main_peak: float | None) -> PlannedRate:
    peak = rates.at(stage, steps[0]).peak or main_peak

    def rate(step: int) -> float:
        return rates.at(stage, step).fraction * (1 if peak is None else peak)

    # The rate rises, and then never rises again.
    top = steps[bisect_left(steps[:-1], True, key=lambda step: rate(step + 1) <= rate(step))]
    return PlannedRate(stage, steps[0], len(steps), rate(steps[0]), rate(top), rate(steps[-1]), peak is None)
