"""The `RunPlan` that a Trainer would make, without building one: that needs its devices to be present."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from lm_datamodules.batches.checks import checked_plan
from lm_datamodules.batches.corpora import OpenCorpora
from lm_datamodules.batches.plan import RunPlan
from lm_datamodules.batches.position import Position, RunPlace
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.batches.state import RunState
from lm_datamodules.datamodules.base import BaseDataModule
from lm_datamodules.errors import ConfigError, LMDataError
from lm_datamodules.files.names import redact
from lm_datamodules.history import History
from lm_datamodules.learning_rate.saved import SavedRates
from lm_datamodules.migrations.checkpoints import CHECKPOINT_KEY, RATES_KEY
from lm_datamodules.settings import StageSettings
from lm_datamodules.trainer.checkpoints import checkpoints_in, furthest, read_checkpoint


class Followed(NamedTuple):
    """A plan with a checkpoint's decisions, which reach to `place`, and its learning rates there."""

    plan: RunPlan
    place: RunPlace
    rates: SavedRates = SavedRates()

    def undecided(self) -> Iterator[tuple[StageSettings, int]]:
        """The stages whose own rules may still act, each with the first step that they could change."""
        known = self.plan.steps_at(self.place)
        for name, schedule in self.plan.schedule.stages.items():
            first, stop = self.plan.span_of(name)
            if schedule.stage.steers_itself and not schedule.ended and (stop is None or stop > known):
                yield schedule.stage, max(first + 1, known)


def follow(data: BaseDataModule, settings: RunSettings, ckpt_path: str | os.PathLike[str] | None) -> Followed:
    """Open `data` as a resume from this checkpoint or folder would. Without one, as a new run would."""
    if ckpt_path is None:
        ensure_open(data)
        plan = data.plan_for(settings)
        last = plan.decisions[-1] if plan.decisions else None
        return Followed(plan, RunPlace(last.epoch, last.row, False) if last else RunPlace(0, 0, False))
    if (found := furthest(checkpoints_in(os.fspath(ckpt_path)), "position")) is None:
        raise ConfigError(f"There is no checkpoint at {redact(os.fspath(ckpt_path))}.")
    checkpoint = read_checkpoint(found)
    saved = checkpoint[CHECKPOINT_KEY]
    state = RunState(RunPlan.of(_checked(data).open_for(found), settings), Position(**saved["position"]))
    state.resume(
        saved["identity"], step=state.position.step, tokens=History.from_dict(saved["history"]).tokens
    )
    return Followed(state.plan, state.position.place, SavedRates.from_dict(checkpoint.get(RATES_KEY, {})))


def open_run(data: BaseDataModule, settings: RunSettings) -> RunPlan:
    return checked_plan(follow(data, settings, None).plan)


def ensure_open(data: BaseDataModule) -> OpenCorpora:
    _checked(data)
    with suppress(LMDataError):  # Opening it again would disturb a Trainer that is using it.
        return data.opened
    data.prepare_data()
    data.setup("validate")  # "fit" would check the batch sizes against a single process.
    return data.opened


def _checked(data: BaseDataModule) -> BaseDataModule:
    if not isinstance(data, BaseDataModule):
        raise ConfigError(f"Give a StageDataModule or a CurriculumDataModule, not a {type(data).__name__}.")
    return data
