"""Keeps a run's position level with the Trainer's loop, in both directions."""

from typing import Any

from lightning.pytorch import Trainer

from lm_datamodules.batches.position import Progress
from lm_datamodules.batches.state import RunState
from lm_datamodules.trainer.internals import loop


class Cursor:
    """`batching` cuts the present epoch into batches, from `enter_epoch` on."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self._batches = 0  # Of this epoch, as the present batch size and process count make them.

    def first_row(self, epoch: int) -> int:
        """Where `epoch` starts: past its rows if all its batches are done."""
        at = self.state.position
        if epoch != at.epoch:
            return 0
        return self.state.plan.schedule.shape(epoch).rows if at.epoch_done else at.row

    def loader_start(self, trainer: Trainer) -> tuple[int, int]:
        """The epoch that the Trainer's next loader serves, and its first row."""
        schedule = self.state.plan.schedule
        # `estimated_stepping_batches` asks for a loader before a checkpoint's counters are restored.
        epoch = max(trainer.current_epoch, self.state.position.epoch)
        if epoch in schedule:
            return epoch, self.first_row(epoch)
        # A finished run was resumed: Lightning asks for a loader, then stops.
        return max((shape.index for shape in schedule.epochs if shape.rows), default=0), 0

    def progress(self) -> Progress:
        at = self.state.position
        return self.state.plan.progress(at.epoch, self._batches, at.epoch_done, at.step)

    @property
    def is_in_plan(self) -> bool:
        """Not after the last epoch, nor in the one that StochasticWeightAveraging adds."""
        return self.state.position.epoch in self.state.plan.schedule

    def enter_epoch(self) -> None:
        epoch = self.state.position.epoch
        self.batching = self.state.plan.batching(epoch, self.first_row(epoch))

    def refresh(self) -> None:
        """After a decision, which may have ended the epoch."""
        if self.is_in_plan:
            self.enter_epoch()
            self._batches = self.batching.start
            self.state.position.epoch_done |= self._batches >= self.batching.stop

    def follow(self, trainer: Trainer) -> None:
        """Move past the batches that the Trainer has begun."""
        at = self.state.position
        self._batches = loop.batches_begun(trainer)
        at.row = self.batching.row_at(self._batches)
        at.epoch_done = self._batches >= self.batching.stop
        at.step = trainer.global_step
        at.total_batches = loop.total_batches(trainer)
        at.logged_steps = loop.logged_steps(trainer) + 1
        # A stage that repeats ends where the Trainer stops it.
        progress = self.progress()
        ends_stage = progress.stage_ended or progress.step == progress.total_steps
        # Lightning counts on the epoch's full length, and would miss the end of a shortened one.
        shortened = at.epoch_done and self.batching.steps < self.batching.uncut.steps
        cut = shortened and loop.validates_this_epoch(trainer)
        at.validation_due = trainer.enable_validation and (
            ends_stage or cut or self.trainer_would_validate(trainer)
        )

    def trainer_would_validate(self, trainer: Trainer) -> bool:
        # Under manual optimization, a batch may take any number of steps.
        is_automatic = trainer.lightning_module.automatic_optimization
        by_steps = is_automatic and len(self.state.plan.settings.accumulation) == 1
        return loop.trainer_would_validate(trainer, self.batching.uncut.steps, by_steps)

    def roll_over(self, epoch: int) -> None:
        """To that epoch, or the next with rows. A stage that has none at all still gets its turn to end."""
        schedule = self.state.plan.schedule
        while epoch in schedule and not schedule.shape(epoch).rows:
            is_first = schedule.stages[schedule.shape(epoch).stage.name].epochs[0].index == epoch
            if is_first and not schedule.endless:
                break
            epoch += 1
        at = self.state.position
        at.epoch = epoch
        at.row = 0
        at.epoch_done = epoch in schedule and not schedule.shape(epoch).rows
        at.validation_due = False
        self._batches = 0

    def rewind(self, loops: dict[str, Any]) -> None:
        """Make a fit loop's state agree with the position."""
        at = self.state.position
        self._batches = epoch_batches = 0
        if self.is_in_plan:
            self.enter_epoch()
            self._batches = self.batching.start
            epoch_batches = self.batching.stop
            if self._batches == epoch_batches and not at.epoch_done:  # Too few rows left for a larger step.
                at.epoch_done = True
                at.validation_due |= self.state.plan.schedule.shape(at.epoch).ends_stage
        loop.rewind(
            loops,
            epoch=at.epoch,
            batch=self._batches,
            epoch_batches=epoch_batches,
            total_batches=at.total_batches,
            logged_steps=at.logged_steps,
            validation_due=at.validation_due,
        )
