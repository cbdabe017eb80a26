"""A curriculum as it will be run: its epochs, its step count, and the checks that need both."""

import warnings
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.errors import ConfigError, LMDataWarning
from lm_datamodules.sampling.batching import TrainingBatching


@dataclass(frozen=True)
class Progress:
    """Where training stands, in optimizer steps of the present batch size and process count.

    After a resume with other ones, `step` differs from the Trainer's `global_step`, and
    `step / total_steps` carries on from the same point. The totals are None for a run with no set end.
    """

    stage: str
    step: int
    total_steps: int | None
    stage_step: int
    stage_steps: int | None
    stage_ended: bool


class Run:
    def __init__(self, curriculum: OpenCurriculum, settings: RunSettings) -> None:
        self.curriculum, self.schedule, self.settings = curriculum, curriculum.schedule, settings
        self.max_epochs, self.max_steps = settings.max_epochs, settings.max_steps
        # An endless stage's epochs are all alike once accumulation has stopped changing.
        self._distinct = (
            max(settings.accumulation) + 1 if self.schedule.endless else len(self.schedule.epochs)
        )
        self._steps = [self.batching(index).steps for index in range(self._distinct)]
        self._starts = list(accumulate(self._steps, initial=0))
        for note in (*self.schedule.notes, *curriculum.order.notes):
            warnings.warn(note, LMDataWarning, stacklevel=1)

    def batching(self, epoch: int, first_row: int = 0) -> TrainingBatching:
        return self.curriculum.batching(self.schedule[epoch], self.settings, first_row)

    def steps_before(self, epoch: int) -> int:
        if epoch <= self._distinct or not self.schedule.endless:
            return self._starts[min(epoch, self._distinct)]
        return self._starts[-1] + (epoch - self._distinct) * self._steps[-1]

    @property
    def most_epochs(self) -> int:
        """All of them, or for an endless stage as many as int64 positions allow."""
        return 2**62 // self.schedule[0].rows if self.schedule.endless else len(self.schedule.epochs)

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
        if self.schedule.endless:
            step = global_step if total == self.max_steps else step
            return Progress(self.schedule.epochs[0].stage.name, step, total, step, total, False)
        present = self.schedule[epoch]
        epochs = self.schedule.by_stage[present.stage.name]
        first, stop = self._starts[epochs[0].index], self._starts[epochs[-1].index + 1]
        ended = epoch_done and present.ends_stage
        return Progress(present.stage.name, step, total, step - first, stop - first, ended)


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
        batches = run.batching(epoch.index).stop
        if batches == 0:
            raise ConfigError(
                f"Stage '{epoch.stage.name}': `limit_train_batches` leaves it no batch. Raise the limit."
            )
        if interval is not None and interval > batches:
            raise ConfigError(
                f"Stage '{epoch.stage.name}': `val_check_interval` is {interval}, but its epoch has "
                f"{batches} batches. Lower it, or set `check_val_every_n_epoch` to null "
                "to count across epochs."
            )
