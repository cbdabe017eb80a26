"""A schedule is two ramps from 0 to 1, the warm-up and the decay:

    rate / peak = min(warmed, floor + (1 - floor) * shape(decayed))

`shape` is a line for wsd, and half a cosine otherwise. When a run's length changes, both ramps go on from
the values that they have reached, so the rate makes no jump.
"""

import math
from typing import NamedTuple

from lm_datamodules.learning_rate.settings import ScheduleSettings


class RateCurve(NamedTuple):
    """Positions are steps or tokens. A step gets the rate of the position at which it ends.

    The decay runs from `decayed_before` to 1. With an infinite `decay_start` it never begins.
    """

    warmup_length: float
    decay_start: float
    decay_end: float
    warmup_start: float = 0.0
    decayed_before: float = 0.0

    def warmed(self, position: float) -> float:
        done = position - self.warmup_start
        return 1.0 if done >= self.warmup_length else done / self.warmup_length

    def decayed(self, position: float) -> float:
        if position <= self.decay_start:
            return self.decayed_before
        if position >= self.decay_end:
            return 1.0
        part = (position - self.decay_start) / (self.decay_end - self.decay_start)
        return self.decayed_before + (1 - self.decayed_before) * part

    def fraction(self, position: float, settings: ScheduleSettings) -> float:
        """Of the peak rate."""
        decayed = self.decayed(position)
        left = (1 + math.cos(math.pi * decayed)) / 2 if settings.schedule == "cosine" else 1 - decayed
        floor = settings.final_lr_fraction
        return min(self.warmed(position), floor + (1 - floor) * left)

    def through(
        self, position: float, warmed: float, decayed: float, length: float, settings: ScheduleSettings
    ) -> "RateCurve":
        """This curve, bent so that it has these values at `position`. Its stages end at `length`."""
        warmup_length = self.warmup_length if warmed < 1 else 0.0
        warmup_start = position - warmed * warmup_length
        start = self.decay_start
        if math.isfinite(start):
            if settings.schedule == "cosine":
                start = warmup_start + warmup_length
            if decayed or not position <= start < length:
                start = position
        # A decay whose stage has ended early goes on over the later stages.
        end = self.decay_end if self.decay_end > start else length
        return RateCurve(warmup_length, start, end, warmup_start, decayed)


def decayed_at(fraction: float, settings: ScheduleSettings) -> float:
    """How far the decay has come where the rate is this fraction of the peak."""
    floor = settings.final_lr_fraction
    left = min(1.0, max(0.0, (fraction - floor) / (1 - floor))) if floor < 1 else 1.0
    return math.acos(2 * left - 1) / math.pi if settings.schedule == "cosine" else 1 - left
