"""Which row comes next.

The position moves only with the optimizer: a checkpoint in mid-accumulation holds the last step's weights,
and so must hold the last step's position.
"""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lm_datamodules.batches.run import Progress, Run, RunPlace
from lm_datamodules.trainer import internals


@dataclass
class Position:
    """The state after the last optimizer step. `row` counts the epoch's rows behind it."""

    epoch: int = 0
    row: int = 0
    epoch_done: bool = False
    step: int = 0
    total_batches: int = 0
    logged_steps: int = 0
    validation_due: bool = False

    @property
    def epochs_begun(self) -> int:
        return self.epoch + (self.row > 0)

    @property
    def place(self) -> RunPlace:
        return RunPlace(self.epoch, self.row, self.epoch_done)


class Cursor:
    """A position in a run, kept level with the Trainer's loop."""

    def __init__(self, run: Run, position: Position) -> None:
        self.run, self.position = run, position
        self._batches = 0  # Of this epoch, as the present batch size and process count make them.

    def first_row(self, epoch: int) -> int:
        """Where `epoch` starts: past its rows if all its batches are done."""
        if epoch != self.position.epoch:
            return 0
        return self.run.schedule[epoch].rows if self.position.epoch_done else self.position.row

    def progress(self) -> Progress:
        at = self.position
        return self.run.progress(at.epoch, self._batches, at.epoch_done, at.step)

    def enter_epoch(self) -> None:
        self.batching = self.run.batching(self.position.epoch, self.first_row(self.position.epoch))

    def refresh(self) -> None:
        """After a decision, which may have ended the epoch."""
        if self.position.epoch in self.run.schedule:
            self.enter_epoch()
            self._batches = self.batching.start
            self.position.epoch_done |= self._batches >= self.batching.stop

    def follow(self, trainer: Trainer) -> None:
        """Move past the batches that the Trainer has begun."""
        at = self.position
        self._batches = internals.batches_begun(trainer)
        at.row, at.epoch_done = self.batching.row_at(self._batches), self._batches >= self.batching.stop
        at.step, at.total_batches = trainer.global_step, internals.total_batches(trainer)
        at.logged_steps = internals.logged_steps(trainer) + 1
        # A stage that repeats ends where the Trainer stops it.
        progress = self.progress()
        ends_stage = progress.stage_ended or progress.step == progress.total_steps
        # Lightning counts on the epoch's full length, and would miss the end of a shortened one.
        shortened = at.epoch_done and self.batching.steps < self.batching.uncut.steps
        cut = shortened and internals.validates_this_epoch(trainer)
        at.validation_due = trainer.enable_validation and (
            ends_stage or cut or self.trainer_would_validate(trainer)
        )

    def trainer_would_validate(self, trainer: Trainer) -> bool:
        # Under manual optimization, a batch may take any number of steps.
        by_steps = (
            trainer.lightning_module.automatic_optimization and len(self.run.settings.accumulation) == 1
        )
        return internals.trainer_would_validate(trainer, self.batching.uncut.steps, by_steps)

    def roll_over(self, epoch: int) -> None:
        """To that epoch, or the next with rows. A stage that has none at all still gets its turn to end."""
        at, schedule = self.position, self.run.schedule
        while epoch in schedule and not schedule[epoch].rows:
            if schedule.by_stage[schedule[epoch].stage.name][0].index == epoch and not schedule.endless:
                break
            epoch += 1
        at.epoch, at.row, at.validation_due = epoch, 0, False
        at.epoch_done = epoch in schedule and not schedule[epoch].rows
        self._batches = 0

    def rewind(self, loops: dict[str, Any]) -> None:
        """Make a fit loop's state agree with the position."""
        run, at = self.run, self.position
        self._batches = epoch_batches = 0
        if at.epoch in run.schedule:
            self.enter_epoch()
            self._batches, epoch_batches = self.batching.start, self.batching.stop
            if self._batches == epoch_batches and not at.epoch_done:  # Too few rows left for a larger step.
                at.epoch_done = True
                at.validation_due |= run.schedule[at.epoch].ends_stage
        internals.rewind(
            loops,
            epoch=at.epoch,
            batch=self._batches,
            epoch_batches=epoch_batches,
            total_batches=at.total_batches,
            logged_steps=at.logged_steps,
            validation_due=at.validation_due,
        )
