"""The one callback that the DataModule adds. It passes Lightning's hooks on to the position, the history and
the generators, and puts all three in checkpoints.

It goes first among the callbacks, so that it has moved before any other saves a checkpoint.
"""

import logging
import math
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from lm_datamodules.batches.identity import Identity, identity_of
from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.batches.resuming import resume
from lm_datamodules.batches.run import Progress, checked_run
from lm_datamodules.batches.sets import validation_sets
from lm_datamodules.decisions import LATEST_FORMAT, format_for
from lm_datamodules.errors import ConfigError, ResumeError
from lm_datamodules.files.names import is_url
from lm_datamodules.history import History
from lm_datamodules.metrics import CurriculumMetrics
from lm_datamodules.trainer import internals
from lm_datamodules.trainer.atomic import save_atomically
from lm_datamodules.trainer.checkpoints import CHECKPOINT_KEY
from lm_datamodules.trainer.chronicle import Baselines, Chronicle
from lm_datamodules.trainer.folders import RunFolders
from lm_datamodules.trainer.generators import Generators
from lm_datamodules.trainer.pilot import Pilot
from lm_datamodules.trainer.position import Cursor, Position
from lm_datamodules.trainer.ranks import all_failed_alike
from lm_datamodules.trainer.settings import check_accumulation, rates_of, scheduler_in, settings_of
from lm_datamodules.trainer.step_loss import StepLoss

logger = logging.getLogger("lm_datamodules")


class CurriculumCallback(Callback):
    curriculum: OpenCurriculum
    cursor: Cursor  # From the first fit on.
    pilot: Pilot
    step_loss: StepLoss

    def __init__(self) -> None:
        self.chronicle, self._generators = Chronicle(History()), Generators()
        self._epoch_limit = internals.EpochLimit()
        self.control: internals.LoopControl | None = None
        self.folders: RunFolders | None = None  # Of the present call of the Trainer.
        self._fit_folders: list[str] = []
        self._folder: Path | None = None
        self._restoring = False  # From the start of a fit until all of its checkpoint is in place.
        self._to_resume: Identity | None = None  # What the run had seen, where this fit goes on from it.
        self._saved_metrics: dict[str, Tensor] = {}
        self._rate: float | Tensor = math.nan  # Of the last step.
        # The checkpoint being scored: its history, its step, and the data that it was scored on.
        self._scored: tuple[History, int, Identity] | None = None

    @classmethod
    def of(cls, trainer: Trainer, curriculum: OpenCurriculum) -> "CurriculumCallback":
        """The Trainer's own, which is added if need be, and moved to the front."""
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        own = next((each for each in callbacks if isinstance(each, cls)), None) or cls()
        callbacks[:] = [own, *(each for each in callbacks if each is not own)]
        own.curriculum = curriculum
        internals.complete_timed_validation(trainer)
        return own

    @classmethod
    def in_trainer(cls, trainer: Trainer) -> "CurriculumCallback":
        return next(each for each in trainer.callbacks if isinstance(each, cls))  # type: ignore[attr-defined]

    def begin_fit(self, trainer: Trainer, epochs: int | None) -> None:
        """Plan the run, and have the Trainer reload its loaders each epoch and stop after `epochs`."""
        self._restoring = True
        run = checked_run(self.curriculum, settings_of(trainer, self._epoch_limit.given(trainer), epochs))
        position = Position()
        if hasattr(self, "cursor"):  # A second fit with this Trainer is a resume without a file.
            position = self.cursor.position
            self._to_resume = identity_of(self.cursor.run.curriculum, position.epochs_begun)
        self.cursor, self._scored, self._started = Cursor(run, position), None, time.time()
        self.pilot = Pilot(trainer, self.cursor, self.chronicle, self._generators)
        self.step_loss = StepLoss(trainer, self.cursor)
        self._epoch_limit.lower(trainer, epochs)
        trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def baselines(self) -> Baselines:
        """What forgetting is measured from: the checkpoint being scored, else this Trainer's own fit."""
        scored = self._scored
        if scored is None and hasattr(self, "cursor"):
            at, trained = self.cursor.position, self.cursor.run.curriculum
            if trained is self.curriculum:
                return Baselines.of(self.chronicle.history, at.step, trained)
            scored = self.chronicle.history, at.step, identity_of(trained, at.epochs_begun)
        history, step, identity = scored or (History(), 0, {})
        return Baselines.of(history, step, self.curriculum).comparable(identity, self.curriculum)

    @property
    def stopped_together(self) -> bool:
        """Whether SIGTERM stopped every rank before the same batch."""
        return self.control is not None and self.control.stopped_together

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert self.folders is not None
        save_atomically(trainer.strategy)
        self.folders.settle(self._fit_folders)
        if stage == TrainerFn.FITTING:
            folder, self._fit_folders = self.folders.records, self.folders.used
            self._folder = Path(folder) if folder and not is_url(folder) else None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        saved = checkpoint.get(CHECKPOINT_KEY)
        fitting = trainer.state.fn == TrainerFn.FITTING
        if saved is None:
            if fitting:
                raise ResumeError(
                    "This checkpoint holds no data position, so resuming would repeat or skip batches. It "
                    "wasn't trained with these DataModules: start a new run from its weights, with `fit "
                    "--init_from`."
                )
            self._scored = History(), 0, {}
            return
        if saved["format"] > LATEST_FORMAT:
            raise ResumeError(
                f"This checkpoint's data position has format {saved['format']}, and this release reads up to "
                f"format {LATEST_FORMAT}. Upgrade lm-datamodules."
            )
        if missing := [key for key in ("position", "identity", "history") if key not in saved]:
            raise ResumeError(
                f"This checkpoint's data position has format {saved['format']}, but no {missing[0]!r}. It is "
                "damaged: take another."
            )
        history = History.from_dict(saved["history"])
        if not fitting:
            self._scored = history, saved["position"]["step"], saved["identity"]
            return
        if self.folders is not None:
            self.folders.leave_files_to_the_parent(checkpoint)
        self.cursor.position = Position(**saved["position"])
        self.chronicle = self.pilot.chronicle = Chronicle(history, self.cursor.position.row)
        self._generators.load(saved["random"])
        self._to_resume, self._saved_metrics = saved["identity"], saved["metrics"]
        self._rewind(checkpoint["loops"]["fit_loop"])
        self._stop_with_the_run(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not hasattr(self, "cursor"):
            return
        cursor = self.cursor
        if trainer.interrupted and self._generators.in_step:
            self._follow(trainer)  # The exception may have come between a step and the batch's end.
        self.chronicle.catch_up(cursor)
        self.pilot.just_saved = trainer.state.status == TrainerStatus.RUNNING and not self._generators.in_step
        checkpoint[CHECKPOINT_KEY] = {
            "format": format_for(cursor.run.curriculum.decisions),
            "started": self._started,  # Tells the newest fit's checkpoints from others, whatever a copy does.
            "folders": self._fit_folders,
            "position": asdict(cursor.position),
            "identity": identity_of(cursor.run.curriculum, cursor.position.epochs_begun),
            "commits": cursor.run.curriculum.commits,
            "history": self.chronicle.for_checkpoint(),
            "metrics": {key: value.cpu() for key, value in trainer.callback_metrics.items()},
            # After an exception, the other ranks may never answer.
            "random": self._generators.state(trainer, not trainer.interrupted or self.stopped_together),
        }

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        position = self.cursor.position
        if trainer.ckpt_path is None and (trainer.global_step or position.step):
            if trainer.global_step != position.step:
                raise ResumeError("This Trainer has already trained on other data. Make a new Trainer.")
            internals.rewind_live(trainer, self._rewind)
            self._stop_with_the_run(trainer)
        internals.forget_loaders(trainer)
        self.control = internals.LoopControl(trainer, self.pilot)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning doesn't start a resumed epoch again.
        self._enter_epoch(trainer)
        self.chronicle.history.sets = validation_sets(self.curriculum)
        self.pilot.begin()
        self._restoring = False
        if self.cursor.position.row:
            _restart_weight_averaging(trainer, pl_module)
        # EarlyStopping and ModelCheckpoint may still have to act on the last validation.
        trainer.callback_metrics.update(self._saved_metrics)
        self._saved_metrics = {}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._generators.restore_once(trainer)
        if trainer.current_epoch != self.cursor.position.epoch:  # The module cut the last epoch short.
            self._roll_over(trainer.current_epoch)
        self._enter_epoch(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        assert self.control is not None
        if not self.control.training_began and scheduler_in(trainer.callbacks):  # type: ignore[attr-defined]
            # It acts when an epoch starts, which a resumed one doesn't.
            trainer.accumulate_grad_batches = self.cursor.batching.accumulation
        self.control.training_began, self.pilot.just_saved = True, False
        self.cursor.position.validation_due = False
        if not internals.only_updates_statistics(trainer):
            check_accumulation(trainer, self.cursor.batching.accumulation)
            self._generators.begin_batch(trainer)
            self.pilot.log_shares(pl_module)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        # Once more, since other callbacks' `on_train_batch_start` comes after ours.
        check_accumulation(trainer, self.cursor.batching.accumulation)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if internals.only_updates_statistics(trainer):
            return
        loss = None
        if trainer.global_step != self.cursor.position.step:
            loss = self._log_loss(trainer, outputs.get("loss") if isinstance(outputs, dict) else None)
        self._follow(trainer, batch_idx + 1 == self.cursor.batching.stop, loss)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._rate = optimizer.param_groups[0].get("lr", math.nan)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _reset_metrics(pl_module)
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._generators.restore_once(trainer)
            self.chronicle.catch_up(self.cursor)
            self.pilot.just_saved = False

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _reset_metrics(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self.cursor.position.validation_due = False
            self.pilot.follow_rules()
            self.chronicle.write(self._folder)
            assert self.control is not None
            self.control.note_validation()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.pilot.just_saved = False
        self._generators.restore_once(trainer)
        if self.cursor.position.epoch_done:  # Lightning also ends the epoch when `max_steps` interrupts it.
            self._roll_over(self.cursor.position.epoch + 1)
            self.pilot.between_epochs = True
            self._stop_with_the_run(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.chronicle.catch_up(self.cursor)
        self.chronicle.write(self._folder)
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            _save_final_weights(trainer)
            _say_if_unfinished(trainer, self.cursor.progress())

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        is_refused = False
        if self.control is not None:
            self.control.release()
            is_refused = isinstance(exception, ConfigError) and not self.control.training_began
            if isinstance(exception, SIGTERMException):  # Lightning's has no code, which means success.
                exception.code = self.control.exit_code
        if self._restoring or is_refused:  # A half-restored or refused state would pass for the run's latest.
            _skip_saving(trainer)
        self._restoring = False
        if trainer.world_size > 1 and not self.stopped_together:
            together = all_failed_alike(trainer.global_step)
            # A sharded model can't be gathered from the middle of a step.
            whole = isinstance(trainer.strategy, DDPStrategy) and not isinstance(
                trainer.strategy, DeepSpeedStrategy
            )
            if not (together and whole):
                _skip_saving(trainer)
                logger.warning(
                    "Rank %d stops without a checkpoint, on %s", trainer.global_rank, type(exception).__name__
                )
            if not together:
                internals.abandon_other_ranks(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.control is not None:
            self.control.release()

    def _rewind(self, loops: dict[str, Any]) -> None:
        if self._to_resume is not None:
            at, settings, tokens = (
                self.cursor.position,
                self.cursor.run.settings,
                self.chronicle.history.tokens,
            )
            accepted = resume(
                self.curriculum, self._to_resume, at.place, settings, step=at.step, tokens=tokens
            )
            if accepted is not None:
                at.epoch, at.row, at.epoch_done = accepted
                self.chronicle.accept(self.curriculum.decisions[-1], self.cursor)
            self.chronicle.drop_changed_sets(self._to_resume, self.curriculum)
        self.cursor.rewind(loops)
        self._generators.end_step()
        self.chronicle.catch_up(self.cursor)

    def _stop_with_the_run(self, trainer: Trainer) -> None:
        """A decision may have ended a stage that was to repeat until the Trainer stops."""
        if self.curriculum.endless and not self.cursor.run.schedule.endless:
            self._epoch_limit.lower(trainer, len(self.cursor.run.schedule.epochs))

    def _enter_epoch(self, trainer: Trainer) -> None:
        if self.cursor.position.epoch not in self.cursor.run.schedule:
            return  # StochasticWeightAveraging has added an epoch, which gets the last one's batches.
        self.cursor.enter_epoch()
        stage = self.cursor.run.schedule[self.cursor.position.epoch].stage
        trainer.progress_bar_metrics["stage"] = stage.name  # type: ignore[assignment]

    def _log_loss(self, trainer: Trainer, returned: Tensor | None) -> float | None:
        """Log the step that has just ended. Returns its loss, if the history keeps this step."""
        step = trainer.global_step
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_kept = self.chronicle.wants_point(step, every)
        loss = self.step_loss.finish(wanted=is_kept or step == 1 or bool(every and step % every == 0))
        if loss is not None:
            # With `prog_bar=True`, Lightning would read the value back after every later batch too.
            trainer.progress_bar_metrics["train/loss"] = loss
            trainer.lightning_module.log("train/loss", loss, batch_size=1)
        elif is_kept and returned is not None:
            # Lightning has divided the module's own loss by the number of batches in a step.
            loss = returned.mean().item() * trainer.accumulate_grad_batches
        return loss if is_kept else None

    def _follow(self, trainer: Trainer, even_without_step: bool = False, loss: float | None = None) -> None:
        step = trainer.global_step
        if even_without_step or step != self.cursor.position.step:
            self.cursor.follow(trainer)
            if loss is not None:
                self.chronicle.catch_up(self.cursor)
                self.chronicle.add_point(step, loss, float(self._rate))
            self._generators.end_step()
            self.pilot.act()

    def _roll_over(self, epoch: int) -> None:
        self.chronicle.catch_up(self.cursor)
        self.cursor.roll_over(epoch)
        self.chronicle.row = 0


def _save_final_weights(trainer: Trainer) -> None:
    """A ModelCheckpoint saves only at its own intervals, or on an improvement."""
    savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    for saver in savers:
        if saver.save_last or saver.last_model_path:
            internals.save_last(trainer, saver)
    if savers and not any(internals.has_saved_this_step(trainer, saver) for saver in savers):
        internals.save_last(trainer, min(savers, key=lambda saver: saver.save_weights_only))


def _say_if_unfinished(trainer: Trainer, at: Progress) -> None:
    if at.total_steps is None or at.step >= at.total_steps or not trainer.is_global_zero:
        return
    where = ""
    if (rates := rates_of(trainer, at.step)) is not None:
        is_inside = rates.is_warming_up(at.stage, at.step)
        where = f", {'inside' if is_inside else 'after'} the learning rate's warm-up"
    logger.warning(
        "The Trainer stopped the run at step %s of %s%s.", f"{at.step:,}", f"{at.total_steps:,}", where
    )


def _reset_metrics(module: LightningModule) -> None:
    """An interrupted pass would otherwise count towards the next."""
    for each in module.modules():
        if isinstance(each, CurriculumMetrics):
            each.reset()


def _restart_weight_averaging(trainer: Trainer, module: LightningModule) -> None:
    """It puts its scheduler in place when an epoch starts. It knows which epochs it has averaged."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, StochasticWeightAveraging):
            groups = trainer.optimizers[0].param_groups
            rates = [group["lr"] for group in groups]
            callback.on_train_epoch_start(trainer, module)
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate


def _skip_saving(trainer: Trainer) -> None:
    """Pass over the checkpoint callbacks for this one exception. Saving waits for every rank."""

    def skip(callback: Callback, *arguments: object) -> None:
        del callback.on_exception

    for callback in trainer.checkpoint_callbacks:
        vars(callback)["on_exception"] = partial(skip, callback)
