"""The checkpoints that `lightning fit` saves by itself: on a signal, by the clock, and as each stage ends."""

import logging
import os
from functools import partial

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lm_datamodules.files.names import redact
from lm_datamodules.trainer.callback import CurriculumCallback
from lm_datamodules.trainer.folders import free_name
from lm_datamodules.trainer.internals import saving

logger = logging.getLogger("lm_datamodules")


class Autosave(Checkpoint):
    """It shares the folder and the `last.ckpt` of one of the Trainer's ModelCheckpoints."""

    def __init__(self, saver: ModelCheckpoint, minutes: float, stage_ends: bool) -> None:
        self._saver = saver
        self._seconds = 60 * minutes
        self._stage_ends = stage_ends
        self._first_step: int | None = None  # Of this fit, once it has begun.

    @classmethod
    def add_to(cls, trainer: Trainer, minutes: float, stage_ends: bool) -> None:
        """Unless checkpointing is off."""
        given = trainer.checkpoint_callbacks
        if not given or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        resumable = [
            each for each in given if isinstance(each, ModelCheckpoint) and not each.save_weights_only
        ]
        saver = max(resumable, key=lambda each: bool(each.save_last), default=None)
        if saver is None:
            saver = ModelCheckpoint(getattr(given[0], "dirpath", None), save_top_k=0, every_n_epochs=0)
            callbacks.append(saver)
        callbacks.append(cls(saver, minutes, stage_ends))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = trainer.global_step
        control = CurriculumCallback.in_trainer(trainer).control
        assert control is not None
        control.stop_on_ctrl_c()
        if self._seconds:
            control.every(self._seconds, partial(self._save_last, trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stage = CurriculumCallback.in_trainer(trainer).queue.stage_just_ended
        if stage is None or not self._stage_ends:
            return
        folder, stem = str(self._saver.dirpath), f"stage-{stage}"
        path = trainer.strategy.broadcast(free_name(folder, stem, ".ckpt"))
        # A resume from the stage's last step ends it once more.
        if trainer.global_step != self._first_step or os.path.basename(path) == f"{stem}.ckpt":
            trainer.save_checkpoint(path, weights_only=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Any other exception may have come in the middle of an update of the weights.
        if isinstance(exception, SIGTERMException) and self._save_last(trainer) and trainer.is_global_zero:
            logger.warning(
                "Stopped after step %s, and saved %s. Go on with --ckpt_path last.",
                f"{trainer.global_step:,}",
                redact(self._saver.last_model_path),
            )

    def _save_last(self, trainer: Trainer) -> bool:
        """False if this fit has taken no step, and so has nothing to lose."""
        if self._first_step in (None, trainer.global_step):
            return False
        saving.save_last(trainer, self._saver)
        return True
