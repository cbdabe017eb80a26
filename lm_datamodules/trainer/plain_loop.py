"""Steer a loop that has no Trainer. It stands where its loader does, and each batch counts as a step."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from lm_datamodules.batches.loader import TrainingLoader
from lm_datamodules.batches.run import Run, RunPlace
from lm_datamodules.batches.steering import Steering
from lm_datamodules.errors import LMDataWarning
from lm_datamodules.trainer.ranks import check_all_decide
from lm_datamodules.values import Share


class PlainPilot:
    def __init__(self, run: Run) -> None:
        self._run, self._steering = run, Steering(run, speaks=not run.settings.rank)
        self._loader: TrainingLoader | None = None
        self._has_decided = False

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loader": None}

    def made(self, loader: TrainingLoader) -> None:
        """One that is made in mid-epoch, such as for its length, isn't where the loop stands."""
        last = self._loader
        if last is None or not last.is_being_read or (last.place.epoch_done and loader.epoch > last.epoch):
            self.reading(loader)

    def reading(self, loader: TrainingLoader) -> None:
        if loader is self._loader:
            return
        self._loader, curriculum = loader, self._run.curriculum
        if (stage := self._run.schedule[loader.epoch].stage).steers_itself:
            self._steering.warn(
                f"{stage.label}: `max_forgetting` and `end_on_plateau` act on a Trainer's validations, and "
                "so do nothing in a plain loop. Call `set_mix` or `end_stage` there yourself."
            )
        if curriculum.shared.validate_first:
            self._steering.warn("`validate_first` does nothing in a plain loop, which validates for itself.")

    def set_mix(self, mix: Mapping[str, Share], reason: str) -> None:
        self._decide(self._steering.set_mix, mix, reason=reason)

    def end_stage(self, reason: str) -> None:
        self._decide(self._steering.end_stage, reason=reason)

    def skip(self, steps: int, reason: str) -> None:
        self._decide(self._steering.skip, steps, reason=reason)

    def hand_over(self) -> None:
        if self._has_decided and self._run.curriculum.decisions:
            warnings.warn(
                "The Trainer starts without the decisions that were made before `fit`. Make them in a "
                "callback, such as in its `on_train_start`.",
                LMDataWarning,
                stacklevel=1,
            )

    def _decide(self, decide: Callable[..., None], *arguments: Any, reason: str) -> None:
        run, place = self._run, RunPlace(0, 0, False) if self._loader is None else self._loader.place
        log, step = run.curriculum.decisions, run.steps_at(place)
        count, self._has_decided = len(log), True
        decide(place, *arguments, step=step, reason=reason)
        check_all_decide(repr([each.effect for each in log[count:]]), f"step {step}")
