"""The callback that sets a module's learning rates. `lm_datamodules.learning_rate` works them out."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lm_datamodules.datamodules.base import BaseDataModule
from lm_datamodules.errors import ConfigError
from lm_datamodules.learning_rate.rates import Rates
from lm_datamodules.learning_rate.saved import SavedRates
from lm_datamodules.learning_rate.settings import ScheduleName, ScheduleSettings, ScheduleUnit, StageSchedules
from lm_datamodules.migrations.checkpoints import RATES_KEY
from lm_datamodules.trainer.callback import CurriculumCallback


class LearningRateSchedule(Callback):
    """Sets any module's learning rates over a curriculum. Each parameter group peaks at its own rate.

    Args:
        schedule: After the warm-up, cosine decays at once. wsd holds the peak, then decays in a line.
        warmup_fraction: The fraction of the schedule's steps that rises to the peak. With `decay_stage`,
            of the steps before that stage.
        warmup_steps: The warm-up's length, in place of `warmup_fraction`.
        final_lr_fraction: The last step's rate, as a fraction of the peak.
        decay_fraction: The fraction of the steps over which wsd decays. 0.7, unless `decay_stage` is set.
        decay_stage: The name of the stage over which wsd decays.
        rewarm: Run the whole schedule, warm-up and decay, once in each stage.
        schedule_steps: The schedule's length. Unset, it is the curriculum's.
        schedule_by: steps, or tokens for a run whose batch size changes.
        stage_schedules: For a stage with a schedule of its own, any of these settings and a peak
            `learning_rate`. That is the first parameter group's, and the others keep their proportions.
    """

    def __init__(
        self,
        schedule: ScheduleName = "cosine",
        *,
        warmup_fraction: float = 0.05,
        warmup_steps: int | None = None,
        final_lr_fraction: float = 0.1,
        decay_fraction: float | None = None,
        decay_stage: str | None = None,
        rewarm: bool = False,
        schedule_steps: int | None = None,
        schedule_by: ScheduleUnit = "steps",
        stage_schedules: StageSchedules | None = None,
    ) -> None:
        self.settings = ScheduleSettings.from_arguments(locals())
        self.rates: Rates | None = None  # During a fit, unless the module has a scheduler.
        self._saved = SavedRates({})
        self._peaks: list[float] = []

    @classmethod
    def schedule_in(cls, arguments: Mapping[str, Any]) -> tuple[ScheduleSettings, float | None] | None:
        """For `plan`, which builds no callback: the settings, and the peak where they give it."""
        return ScheduleSettings.from_arguments(arguments), None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_alone(trainer)
        self.rates = None
        # The optimizers are built by now, and a checkpoint has yet to put its own rates in.
        self._peaks = [float(group["lr"]) for group in _groups(trainer)]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            self._saved = SavedRates.from_dict(checkpoint.get(RATES_KEY, {}))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._keep_state(trainer)
        checkpoint[RATES_KEY] = self._saved.to_dict()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = data_of(trainer)
        if trainer.lr_scheduler_configs or not self._peaks:
            return
        step = data.progress.step
        saved = self._saved.for_plan(self.settings, data.state.plan, step, self._saved_peak())
        self.rates = Rates(self.settings, data.state.plan, step, saved)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self.rates is None or trainer.lr_scheduler_configs:  # Weight averaging adds a scheduler.
            return
        data = data_of(trainer)
        at = data.progress
        self.rates.follow(data.state.plan, at.step)
        rate = self.rates.at(at.stage, at.step)
        groups = _groups(trainer)
        self._peaks += [float(group["lr"]) for group in groups[len(self._peaks) :]]  # Newly unfrozen layers.
        scale = self._scale(trainer) if rate.peak is None else rate.peak / self._first_peak()
        for group, peak in zip(groups, self._peaks, strict=True):
            group["lr"] = peak * (rate.fraction * scale)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep_state(trainer)  # For a second fit with this Trainer.

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._keep_state(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.rates = None

    def _keep_state(self, trainer: Trainer) -> None:
        if self.rates is not None:
            self._saved = SavedRates(self.rates.state(data_of(trainer).progress.step))

    def _first_peak(self) -> float:
        if not self._peaks[0]:
            raise ConfigError("`stage_schedules` scales the optimizer's rate, which is 0. Raise that.")
        return self._peaks[0]

    def _saved_peak(self) -> float:
        return self._peaks[0]

    def _scale(self, trainer: Trainer) -> float:
        return 1.0

    def _check_alone(self, trainer: Trainer) -> None:
        schedules = sum(isinstance(each, LearningRateSchedule) for each in trainer.callbacks)  # type: ignore[attr-defined]
        if trainer.lr_scheduler_configs or schedules > 1:
            raise ConfigError(
                "The module has a learning-rate schedule of its own. Drop the LearningRateSchedule callback, "
                "or the module's scheduler. Ours take the callback's settings themselves."
            )


class ModuleSchedule(LearningRateSchedule):
    """The one that our modules add for themselves. It gives way to a subclass's scheduler."""

    @classmethod
    def attach(cls, trainer: Trainer, settings: ScheduleSettings) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        own = next((each for each in callbacks if isinstance(each, cls)), None) or cls()
        own.settings = settings
        # Ahead of the user's, so that a LearningRateMonitor sees the coming step's rate.
        callbacks[:] = [each for each in callbacks if each is not own]
        callbacks.insert(int(any(isinstance(each, CurriculumCallback) for each in callbacks)), own)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._first_rate = pl_module.hparams["learning_rate"]

    def _saved_peak(self) -> float:
        return self._peaks[0] * self._relative(self._saved.learning_rate or 0)

    def _scale(self, trainer: Trainer) -> float:
        """The peaks follow a change of `learning_rate`, such as a LearningRateFinder callback makes."""
        return self._relative(trainer.lightning_module.hparams["learning_rate"])

    def _relative(self, rate: float) -> float:
        return float(rate / self._first_rate) if self._first_rate else 1.0

    def _check_alone(self, trainer: Trainer) -> None:
        pass


def data_of(trainer: Trainer) -> BaseDataModule:
    data = trainer.datamodule  # type: ignore[attr-defined]
    if not isinstance(data, BaseDataModule):
        raise ConfigError("Give the Trainer a StageDataModule or a CurriculumDataModule, not its loaders.")
    return data


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
