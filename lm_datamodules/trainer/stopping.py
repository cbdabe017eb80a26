"""What happens as a fit stops: its final weights, its last word, and which rank may still save."""

import logging
from functools import partial

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from lm_datamodules.trainer.cursor import Cursor
from lm_datamodules.trainer.internals import loop, saving
from lm_datamodules.trainer.ranks import all_failed_alike
from lm_datamodules.trainer.settings import rates_of

logger = logging.getLogger("lm_datamodules")


def save_final_weights(trainer: Trainer) -> None:
    """A ModelCheckpoint saves only at its own intervals, or on an improvement."""
    savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, StochasticWeightAveraging):  # Its average goes in only after our hook.
            callback.on_train_end(trainer, trainer.lightning_module)
            for saver in savers:
                saving.forget_last_save(saver)
    for saver in savers:
        if saver.save_last or saver.last_model_path:
            saving.save_last(trainer, saver)
    if savers and not any(saving.has_saved_this_step(trainer, saver) for saver in savers):
        saving.save_last(trainer, min(savers, key=lambda saver: saver.save_weights_only))


def say_if_unfinished(trainer: Trainer, cursor: Cursor) -> None:
    at = cursor.progress()
    plan = cursor.state.plan
    total = at.total_steps or 0
    where = ""
    if (rates := rates_of(trainer, plan, at.step)) is not None:
        is_inside = rates.is_warming_up(at.stage, at.step)
        where = f", {'inside' if is_inside else 'after'} the learning rate's warm-up"
        if plan.schedule.endless:  # The limit is its length, unless its schedule needs more.
            total = max(total, rates.steps_needed(at.stage))
    if at.step < total and trainer.is_global_zero:
        logger.warning("The Trainer stopped the run at step %s of %s%s.", f"{at.step:,}", f"{total:,}", where)


def fail_among_ranks(trainer: Trainer, exception: BaseException) -> None:
    """Saving waits for every rank, so it may go ahead only if all have failed at the same point."""
    together = all_failed_alike(trainer.global_step)
    # A sharded model can't be gathered from the middle of a step.
    is_whole = isinstance(trainer.strategy, DDPStrategy) and not isinstance(
        trainer.strategy, DeepSpeedStrategy
    )
    if not (together and is_whole):
        skip_saving(trainer)
        logger.warning(
            "Rank %d stops without a checkpoint, on %s", trainer.global_rank, type(exception).__name__
        )
    if not together:
        loop.abandon_other_ranks(trainer)


def skip_saving(trainer: Trainer) -> None:
    """Pass over the checkpoint callbacks for this one exception."""

    def skip(callback: Callback, *arguments: object) -> None:
        del callback.on_exception

    for callback in trainer.checkpoint_callbacks:
        vars(callback)["on_exception"] = partial(skip, callback)
