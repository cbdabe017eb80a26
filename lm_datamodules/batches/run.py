"""A curriculum as it will be run: its epochs, its step count, and the checks that need both."""

import math
import warnings
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.batches.pace import Pace
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.errors import ConfigError, LMDataWarning
from lm_datamodules.sampling.batching import TrainingBatching
from lm_datamodules.sampling.schedule import Schedule


@dataclass(frozen=True)
class Progress:
    """Where training stands, in optimizer steps of the present batch size and process count.

    After a resume with other ones, `step` differs from the Trainer's `global_step`, and
    `step / total_steps` carries on from the same point. The totals are None for a run with no set end.

    A decision that shortens or lengthens the run moves the totals. `paced_step` is `step` for a schedule over
    `total_steps`: it goes on from the same fraction at such a decision, and still ends with the run.
    `paced_stage_step` is the same for `stage_steps`.
    """

    stage: str
    step: int
    total_steps: int | None
    stage_step: int
    stage_steps: int | None
    stage_ended: bool
    paced_step: float = field(default=0, compare=False, repr=False)
    paced_stage_step: float = field(default=0, compare=False, repr=False)


class RunPlace(NamedTuple):
    """The `row` rows of an epoch that are behind a run, and whether that is all that it gets of them."""

    epoch: int
    row: int
    epoch_done: bool


class Run:
    """It follows the curriculum's decisions."""

    def __init__(self, curriculum: OpenCurriculum, settings: RunSettings, quiet: bool = False) -> None:
        self.curriculum, self.settings = curriculum, settings
        self.max_epochs, self.max_steps = settings.max_epochs, settings.max_steps
        self._counted: tuple[Schedule, list[int]] | None = None
        self._pace = Pace(curriculum.decisions)
        self.steps_before(0)  # Refuses an epoch that is too short for a step.
        for note in () if quiet else (*self.schedule.notes, *curriculum.order.notes):
            warnings.warn(note, LMDataWarning, stacklevel=1)

    @property
    def schedule(self) -> Schedule:
        return self.curriculum.schedule

    @property
    def _starts(self) -> list[int]:
        """The steps before each epoch, up to the first of those that an endless stage repeats."""
        schedule = self.schedule
        if self._counted is None or self._counted[0] is not schedule:
            distinct = max(len(schedule.epochs), (max(self.settings.accumulation) + 1) * schedule.endless)
            steps = (self.batching(index).steps for index in range(distinct))
            self._counted = schedule, list(accumulate(steps, initial=0))
            self._token_starts: list[int] = []
        return self._counted[1]

    def batching(self, epoch: int, first_row: int = 0) -> TrainingBatching:
        return self.curriculum.batching(self.schedule[epoch], self.settings, first_row)

    def steps_before(self, epoch: int) -> int:
        return self._total_before(self._starts, epoch)

    def tokens_before(self, step: int) -> int:
        """The tokens of the first so many steps."""
        counted = len(self._starts) - 1
        if not self._token_starts:
            self._token_starts = list(accumulate(map(self._tokens_in, range(counted)), initial=0))
        epoch = self.epoch_of(step)
        within = self._tokens_in(epoch, step - self.steps_before(epoch))
        return self._total_before(self._token_starts, epoch) + within

    def _tokens_in(self, epoch: int, steps: int | None = None) -> int:
        batching = self.batching(epoch)
        batches = batching.stop if steps is None else min(batching.stop, steps * batching.accumulation)
        return batching.row_at(batches) * self.schedule[epoch].seq_len

    def _total_before(self, starts: list[int], epoch: int) -> int:
        if (beyond := epoch + 1 - len(starts)) <= 0 or not self.schedule.endless:
            return starts[min(epoch, len(starts) - 1)]
        return starts[-1] + beyond * (starts[-1] - starts[-2])

    def steps_at(self, place: RunPlace) -> int:
        first, stop = self.steps_before(place.epoch), self.steps_before(place.epoch + 1)
        if place.epoch_done or first == stop:
            return stop
        return min(stop, first + math.ceil(place.row / self.batching(place.epoch).step_rows))

    def span_of(self, stage: str) -> tuple[int, int | None]:
        """The steps before a stage, and at its end."""
        if self.schedule.endless:
            return 0, self.total_steps
        epochs = self.schedule.by_stage[stage]
        return self.steps_before(epochs[0].index), self.steps_before(epochs[-1].index + 1)

    @property
    def most_epochs(self) -> int:
        """All of them, or for an endless stage as many as int64 positions allow."""
        epochs = self.schedule.epochs
        return 2**62 // epochs[-1].rows if self.schedule.endless else len(epochs)

    def epoch_of(self, step: int) -> int:
        return bisect_right(range(self.most_epochs), step, key=self.steps_before) - 1

    @property
    def total_steps(self) -> int | None:
        """The curriculum's steps, even if the Trainer stops sooner: a resume must meet the same schedule."""
        return self.last_step if self.schedule.endless else self._starts[-1]

    @property
    def last_step(self) -> int | None:
        """The number of steps after which the run stops."""
        limits = [] if self.schedule.endless else [self._starts[-1]]
        limits += [self.max_steps] if self.max_steps >= 0 else []
        limits += [self.steps_before(self.max_epochs)] if self.max_epochs >= 0 else []
        return min(limits, default=None)

    def progress(self, epoch: int, batches: int, epoch_done: bool, global_step: int) -> Progress:
        if epoch not in self.schedule:
            epoch, epoch_done = len(self.schedule.epochs) - 1, True
        step = self.steps_before(epoch + 1)
        if not epoch_done:
            step = min(step - 1, self.steps_before(epoch) + batches // self.settings.accumulation_in(epoch))
        total = self.total_steps
        if self.schedule.endless and total == self.max_steps:
            step = global_step
        present = self.schedule.epochs[-1] if self.schedule.endless else self.schedule[epoch]
        name, (first, stop) = present.stage.name, self.span_of(present.stage.name)
        steps, ended = None if stop is None else stop - first, epoch_done and present.ends_stage
        paced = self.pace.step(step, total), self.pace.step(step - first, steps, name)
        return Progress(name, step, total, step - first, steps, ended, *paced)

    @property
    def pace(self) -> Pace:
        if self._pace.log is not self.curriculum.decisions:  # A resume has brought its own.
            self._pace = Pace(self.curriculum.decisions)
        self._pace.catch_up()
        return self._pace


def checked_run(curriculum: OpenCurriculum, settings: RunSettings) -> Run:
    """The run, or an error for settings that would fail in a later stage."""
    if not curriculum.schedule.epochs:
        raise ConfigError("Every stage has `epochs` 0, so there is nothing to train on. Raise one.")
    if settings.overfit_batches:
        raise ConfigError(
            "`overfit_batches` replaces the loader's sampler, which would break the curriculum's order. "
            "To overfit, give a stage a small `max_tokens`."
        )
    run = Run(curriculum, settings)
    if settings.limit_train_batches != 0:
        _check_epoch_lengths(run)
    epochs, total = len(run.schedule.epochs), run.total_steps or 0
    for flag, asked, has in (("max_epochs", run.max_epochs, epochs), ("max_steps", run.max_steps, total)):
        if asked > has and not run.schedule.endless:
            warnings.warn(
                f"The Trainer's `{flag}` is {asked}, but the curriculum ends after {has} "
                f"{flag.removeprefix('max_')}, and so does the run. Raise a stage's `epochs` to go on.",
                LMDataWarning,
                stacklevel=1,
            )
    return run


def _check_epoch_lengths(run: Run) -> None:
    interval = run.settings.batches_per_validation
    for epoch in run.schedule.epochs[: run.max_epochs if run.max_epochs >= 0 else None]:
        batches = run.batching(epoch.index).uncut.stop
        if batches == 0:
            raise ConfigError("`limit_train_batches` leaves it no batch. Raise the limit.").about(epoch.stage)
        if interval is not None and interval > batches:
            raise ConfigError(
                f"`val_check_interval` is {interval}, but its epoch has "
                f"{batches} batches. Lower it, or set `check_val_every_n_epoch` to null "
                "to count across epochs."
            ).about(epoch.stage)
