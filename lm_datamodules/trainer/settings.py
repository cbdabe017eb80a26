"""Read what decides a run from a live Trainer, and refuse what a run can't follow."""

from collections.abc import Iterable
from itertools import groupby

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler

from lm_datamodules.batches.plan import RunPlan
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.errors import ConfigError
from lm_datamodules.learning_rate.rates import Rates


def settings_of(trainer: Trainer, max_epochs: int = -1, epochs: int | None = None) -> RunSettings:
    """`max_epochs` is the limit as the user gave it, and `epochs` the curriculum's length."""
    sharing, interval = trainer.distributed_sampler_kwargs or {}, getattr(trainer, "val_check_interval", None)
    by_epoch = trainer.check_val_every_n_epoch is not None and isinstance(interval, int)
    return RunSettings(
        processes=sharing.get("num_replicas", trainer.world_size),
        rank=sharing.get("rank", trainer.global_rank),
        accumulation=accumulation_of(trainer.callbacks, trainer.accumulate_grad_batches, epochs),  # type: ignore[attr-defined]
        limit_train_batches=trainer.limit_train_batches,
        max_epochs=max_epochs,
        max_steps=trainer.max_steps,
        overfit_batches=trainer.overfit_batches,  # type: ignore[attr-defined]
        batches_per_validation=interval if by_epoch and trainer.enable_validation else None,
    )


def accumulation_of(callbacks: Iterable[object], fixed: int, epochs: int | None) -> dict[int, int]:
    """The epochs at which a GradientAccumulationScheduler changes the batches in a step."""
    if (scheduler := scheduler_in(callbacks)) is None:
        return {0: fixed}
    # Epoch by epoch where they are known, since a subclass may have a rule of its own.
    asked = sorted({0, *scheduler.epochs, *range(epochs or 0)})
    runs = groupby(asked, scheduler.get_accumulate_grad_batches)
    return {next(run): batches for batches, run in runs}


def scheduler_in(callbacks: Iterable[object]) -> GradientAccumulationScheduler | None:
    return next((each for each in callbacks if isinstance(each, GradientAccumulationScheduler)), None)


def rates_of(trainer: Trainer, plan: RunPlan, step: int) -> Rates | None:
    """The learning rates from this step on, if one of our schedules sets them."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(rates := getattr(callback, "rates", None), Rates):
            rates.follow(plan, step)
            return rates
    return None


def check_accumulation(trainer: Trainer, planned: int) -> None:
    if trainer.accumulate_grad_batches != planned:
        raise ConfigError(
            f"Something set `accumulate_grad_batches` to {trainer.accumulate_grad_batches} in epoch "
            f"{trainer.current_epoch}, whose steps were planned with {planned}. Give it to the Trainer, or "
            "use a GradientAccumulationScheduler, whose `get_accumulate_grad_batches` may hold your own rule."
        )


def check_callbacks(trainer: Trainer) -> None:
    if any(isinstance(each, BatchSizeFinder) for each in trainer.callbacks):  # type: ignore[attr-defined]
        raise ConfigError(
            "The batch size finder tries one size on one loader, but each stage has its own, and the run's "
            "steps are planned from them. Try a `batch_size` for every stage at once, with "
            "Trainer(limit_train_batches=3, limit_val_batches=3)."
        )
