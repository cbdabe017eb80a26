"""The learning rate as a function of the point reached in the curriculum.

It keeps no state, so a run that resumes with another batch size goes on from the same point.
"""

import math
import warnings
from typing import Any, Literal, get_args

from lightning.pytorch import Callback, LightningModule, Trainer

from lm_datamodules.base import BaseDataModule
from lm_datamodules.errors import ConfigError, LMDataWarning, did_you_mean, nearest
from lm_datamodules.trainer.callback import CurriculumCallback

ScheduleName = Literal["cosine", "wsd"]

_DECAY_FRACTION = 0.7


def warmup_cosine(step: float, steps: float, warmup_fraction: float, floor: float) -> float:
    """The fraction of the peak rate for `step` of `steps`: up in a line, then down a cosine to `floor`."""
    warmup = warmup_fraction * steps
    if step + 1 < warmup:
        return (step + 1) / warmup
    decayed = min(1.0, (step + 1 - warmup) / (steps - warmup)) if steps > 1 else 0.0
    return floor + (1 - floor) * (1 + math.cos(math.pi * decayed)) / 2


def warmup_stable_decay(step: float, warmup: float, decay: tuple[float, float], floor: float) -> float:
    """Up in a line for `warmup` steps, level, then down a line to `floor` over the steps in `decay`."""
    start, stop = decay
    rising = (step + 1) / warmup if step + 1 < warmup else 1.0
    decayed = min(1.0, max(0.0, (step + 1 - start) / (stop - start))) if stop > start else 0.0
    return min(rising, 1 - (1 - floor) * decayed)


class LearningRateSchedule(Callback):
    """Sets any module's learning rates over a curriculum. Each parameter group peaks at its own rate.

    Args:
        schedule: After the warm-up, cosine decays at once. wsd holds the peak, then decays in a line.
        warmup_fraction: The fraction of the schedule's steps that rises to the peak. With `decay_stage`,
            of the steps before that stage.
        final_lr_fraction: The last step's rate, as a fraction of the peak.
        decay_fraction: The fraction of the steps over which wsd decays. 0.7, unless `decay_stage` is set.
        decay_stage: The name of the stage over which wsd decays.
        rewarm: Run the whole schedule, warm-up and decay, once in each stage.
        schedule_steps: The schedule's length. Unset, it is the curriculum's.
    """

    def __init__(
        self,
        schedule: ScheduleName = "cosine",
        *,
        warmup_fraction: float = 0.05,
        final_lr_fraction: float = 0.1,
        decay_fraction: float | None = None,
        decay_stage: str | None = None,
        rewarm: bool = False,
        schedule_steps: int | None = None,
    ) -> None:
        if schedule not in get_args(ScheduleName):
            raise ConfigError(f"`schedule` must be cosine or wsd; got {schedule!r}.")
        if not (0 <= warmup_fraction < 1 and 0 <= final_lr_fraction <= 1):
            raise ConfigError("`warmup_fraction` must be in [0, 1), and `final_lr_fraction` in [0, 1].")
        if schedule_steps is not None and (rewarm or schedule_steps < 1):
            raise ConfigError("`schedule_steps` must be positive, and can't go with `rewarm`.")
        if schedule != "wsd" and (decay_fraction, decay_stage) != (None, None):
            raise ConfigError("`decay_fraction` and `decay_stage` need `schedule: wsd`.")
        if decay_stage is not None and (rewarm or (decay_fraction, schedule_steps) != (None, None)):
            raise ConfigError("`decay_stage` can't go with `decay_fraction`, `schedule_steps` or `rewarm`.")
        if decay_fraction is not None and not 0 <= decay_fraction <= 1:
            raise ConfigError(f"`decay_fraction` must be from 0 to 1; got {decay_fraction}.")
        self.schedule, self.warmup_fraction, self.floor = schedule, warmup_fraction, final_lr_fraction
        self.decay_fraction = _DECAY_FRACTION if decay_fraction is None else decay_fraction
        self.decay_stage, self.rewarm, self.schedule_steps = decay_stage, rewarm, schedule_steps
        self._peaks: list[float] = []

    def fraction(self, data: BaseDataModule) -> float:
        """The coming step's rate, as a fraction of the peak. No decision makes it jump."""
        at = data.progress
        if self.decay_stage is not None:
            return self._around_stage(data, self.decay_stage)
        step, steps = (
            (at.paced_stage_step, at.stage_steps) if self.rewarm else (at.paced_step, at.total_steps)
        )
        step, steps = (at.step, self.schedule_steps) if self.schedule_steps else (step, steps or 1)
        if self.schedule == "cosine":
            return warmup_cosine(step, steps, self.warmup_fraction, self.floor)
        decay = (1 - self.decay_fraction) * steps, steps
        return warmup_stable_decay(step, self.warmup_fraction * steps, decay, self.floor)

    def _around_stage(self, data: BaseDataModule, name: str) -> float:
        """Nothing before a decay stage depends on its length, so that one checkpoint can start several."""
        at, run, names = data.progress, data._fit_run(), [stage.name for stage in data.stage_settings()]
        earlier = [each for each in names[: names.index(name)] if each in run.schedule.by_stage]
        start = (run.span_of(earlier[-1])[1] or 0) if earlier else 0
        warmup = self.warmup_fraction * (
            start - run.pace.gained(earlier, lambda each: run.span_of(each)[1] or 0)
        )
        rising = min(1.0, (at.step + 1) / warmup) if warmup else 1.0
        if at.stage in earlier or name not in run.schedule.by_stage:
            return rising
        if at.stage == name:
            left = 1 - min(1.0, (at.paced_stage_step + 1) / (at.stage_steps or 1))
        else:  # A decay that was cut short goes on over the rest of the run.
            left = run.pace.unfinished.get(name, 0) * (1 - (at.paced_step + 1) / (at.total_steps or 1))
        return min(rising, self.floor + (1 - self.floor) * left)

    def _check(self, data: BaseDataModule) -> None:
        names = [stage.name for stage in data.stage_settings()]
        if self.decay_stage is not None and self.decay_stage not in names:
            raise ConfigError(
                f"`decay_stage` is {self.decay_stage!r}, but the stages are {', '.join(names)}."
                f"{did_you_mean(nearest(self.decay_stage, names))}"
            )
        if self.decay_stage not in (None, names[-1]) and not self.floor:
            warnings.warn(
                f"The rate is 0 after stage {self.decay_stage!r}, so the later stages learn nothing. Raise "
                "`final_lr_fraction`, or make the last stage the `decay_stage`.",
                LMDataWarning,
                stacklevel=1,
            )
        if data.total_steps is None and self.schedule_steps is None:
            raise ConfigError(
                "The learning-rate schedule needs the run's length. Set the Trainer's `max_steps` or "
                "`max_epochs`, the stage's `epochs`, or `schedule_steps`."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(data_of(trainer))
        self._check_alone(trainer)
        # The optimizers are built by now, and a checkpoint has yet to put its own rates in.
        self._peaks = [float(group["lr"]) for group in _groups(trainer)]

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.lr_scheduler_configs:  # As the learning-rate finder and weight averaging add.
            return
        groups, fraction = _groups(trainer), self._scale(trainer)
        self._peaks += [float(group["lr"]) for group in groups[len(self._peaks) :]]  # Newly unfrozen layers.
        for group, peak in zip(groups, self._peaks, strict=True):
            group["lr"] = peak * fraction

    def _scale(self, trainer: Trainer) -> float:
        return self.fraction(data_of(trainer))

    def _check_alone(self, trainer: Trainer) -> None:
        schedules = sum(isinstance(each, LearningRateSchedule) for each in trainer.callbacks)  # type: ignore[attr-defined]
        if trainer.lr_scheduler_configs or schedules > 1:
            raise ConfigError(
                "The module has a learning-rate schedule of its own. Drop the LearningRateSchedule callback, "
                "or the module's scheduler. Ours take the callback's settings themselves."
            )


class ModuleSchedule(LearningRateSchedule):
    """The one that our modules add for themselves. It gives way to a subclass's scheduler."""

    def attach(self, trainer: Trainer) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        # Ahead of the user's, so that a LearningRateMonitor sees the coming step's rate.
        callbacks[:] = [each for each in callbacks if not isinstance(each, ModuleSchedule)]
        callbacks.insert(int(any(isinstance(each, CurriculumCallback) for each in callbacks)), self)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._first_rate = pl_module.hparams["learning_rate"]

    def _scale(self, trainer: Trainer) -> float:
        """The peaks follow a change of `learning_rate`, such as a LearningRateFinder callback makes."""
        rate = trainer.lightning_module.hparams["learning_rate"]
        return super()._scale(trainer) * (float(rate / self._first_rate) if self._first_rate else 1)

    def _check_alone(self, trainer: Trainer) -> None:
        pass


def data_of(trainer: Trainer) -> BaseDataModule:
    data = trainer.datamodule  # type: ignore[attr-defined]
    if not isinstance(data, BaseDataModule):
        raise ConfigError("Give the Trainer a StageDataModule or a CurriculumDataModule, not its loaders.")
    return data


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
