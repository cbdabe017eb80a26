"""Which stages share a schedule, and the curve that a new run would get over them."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from lm_datamodules.batches.plan import RunPlan
from lm_datamodules.errors import ConfigError, did_you_mean, nearest
from lm_datamodules.learning_rate.curve import RateCurve
from lm_datamodules.learning_rate.settings import ScheduleSettings

MAIN = ""  # No stage can have this name.
_DECAY_FRACTION = 0.7


class ScheduleSpan:
    """The stages of one schedule, laid end to end. A position counts their steps or tokens alone.

    Attributes:
        name: `MAIN`, or the stage that has a schedule to itself.
        peak: The stage's own `learning_rate`, if it has one.
        steps: How many the stages have. Infinite, as `length` is, for a run with no set end.
    """

    def __init__(
        self,
        name: str,
        stages: list[str],
        settings: ScheduleSettings,
        plan: RunPlan,
        peak: float | None = None,
    ) -> None:
        self.name = name
        self.stages = stages
        self.settings = settings
        self.peak = peak
        self._run_plan = plan
        bounds = [plan.span_of(stage) for stage in stages]
        self._firsts = [first for first, _ in bounds]
        self._stops = [math.inf if stop is None else stop for _, stop in bounds]
        pairs = list(zip(self._firsts, self._stops, strict=True))
        self._starts = list(accumulate((self._size(*pair) for pair in pairs), initial=0.0))
        self.steps = sum(stop - first for first, stop in pairs)
        self.length = self._starts[-1]
        self.repeats = plan.schedule.endless
        self.cools_down = plan.schedule.stages[stages[-1]].cools_down
        self.planned = self._plan()

    def position(self, step: float) -> float:
        """After so many steps of the whole run."""
        number = max(0, bisect_right(self._firsts, step) - 1)
        first, stop = self._firsts[number], self._stops[number]
        return self._starts[number] + self._size(first, min(max(step, first), stop))

    def steps_before(self, step: float) -> float:
        """How many of the run's first so many steps are its own."""
        pairs = zip(self._firsts, self._stops, strict=True)
        return sum(min(max(step, first), stop) - first for first, stop in pairs)

    def _size(self, first: int, stop: float) -> float:
        if self.settings.schedule_by == "steps" or math.isinf(stop):
            return stop - first
        return self._run_plan.tokens_before(int(stop)) - self._run_plan.tokens_before(first)

    def _plan(self) -> RateCurve:
        settings = self.settings
        length = settings.schedule_steps or self.length
        if math.isinf(length):
            raise ConfigError(
                "The learning-rate schedule needs the run's length. Set the Trainer's `max_steps` or "
                "`max_epochs`, the stage's `epochs`, or `schedule_steps`."
            )
        if settings.decay_stage is not None:
            return self._plan_around(settings.decay_stage)
        warmup = self._warmup(length)
        if self.cools_down:
            length = min(length, self.length)
        has_one_step = (settings.schedule_steps or self.steps) <= 1  # It gets the peak, and not a rate of 0.
        if settings.schedule == "cosine":
            return RateCurve(warmup, math.inf if has_one_step else warmup, length)
        part = _DECAY_FRACTION if settings.decay_fraction is None else settings.decay_fraction
        if not part or (has_one_step and not settings.final_lr_fraction):
            return RateCurve(warmup, math.inf, length)
        return self._after_warmup(warmup, (1 - part) * length, length)

    def _plan_around(self, decay_stage: str) -> RateCurve:
        """Nothing before a decay stage depends on its length, so that one checkpoint can start several."""
        names = list(self._run_plan.stages)
        earlier = len(set(self.stages) & set(names[: names.index(decay_stage)]))
        start = self._starts[earlier]
        if decay_stage not in self.stages:  # It has no epochs.
            return RateCurve(self._warmup(start), math.inf, self.length)
        return self._after_warmup(self._warmup(start), start, self._starts[earlier + 1])

    def _after_warmup(self, warmup: float, decay_start: float, decay_end: float) -> RateCurve:
        """The decay waits for `warmup_steps`, or the rate would never reach its peak."""
        return RateCurve(warmup, max(decay_start, warmup if self.settings.warmup_steps else 0), decay_end)

    def _warmup(self, length: float) -> float:
        left = self.settings.warmup_steps
        if left is None:
            return self.settings.warmup_fraction * length
        if self.settings.schedule_by == "steps":
            return left
        tokens = 0.0
        for first, stop in zip(self._firsts, self._stops, strict=True):
            steps = int(min(left, stop - first))
            tokens += self._size(first, first + steps)
            left -= steps
        return tokens + left * self.length / max(1, self.steps)


def spans_of(settings: ScheduleSettings, plan: RunPlan) -> Iterator[ScheduleSpan]:
    own = settings.stage_schedules or {}
    _check_names(settings, list(plan.stages))
    main = []
    for name in plan.schedule.stages:
        if name in own:
            yield ScheduleSpan(name, [name], settings.of_stage(name), plan, own[name].get("learning_rate"))
        elif settings.rewarm:
            yield ScheduleSpan(name, [name], settings, plan)
        else:
            main.append(name)
    if main:
        yield ScheduleSpan(MAIN, main, settings, plan)


def _check_names(settings: ScheduleSettings, stages: list[str]) -> None:
    named = [("`stage_schedules` names", name) for name in settings.stage_schedules or ()]
    for setting, name in [("`decay_stage` is", settings.decay_stage), *named]:
        if name is not None and name not in stages:
            meant = did_you_mean(nearest(str(name), stages))
            raise ConfigError(f"{setting} {name!r}, but the stages are {', '.join(stages)}.{meant}")
