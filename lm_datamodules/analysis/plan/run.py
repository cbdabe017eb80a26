"""The `Run` that a Trainer would make, without building one: a Trainer needs its devices to be present."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.batches.resuming import resume
from lm_datamodules.batches.run import Run, RunPlace, checked_run
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.datamodules.base import BaseDataModule
from lm_datamodules.errors import ConfigError, LMDataError
from lm_datamodules.files.names import redact
from lm_datamodules.history import History
from lm_datamodules.learning_rate.saved import SavedRates
from lm_datamodules.settings import StageSettings
from lm_datamodules.trainer.checkpoints import CHECKPOINT_KEY, checkpoints_in, furthest, read_checkpoint
from lm_datamodules.trainer.position import Position


class Followed(NamedTuple):
    """A curriculum with a checkpoint's decisions, which reach to `place`, and its learning rates there."""

    curriculum: OpenCurriculum
    place: RunPlace
    rates: SavedRates = SavedRates(None)

    def undecided(self, run: Run) -> Iterator[tuple[StageSettings, int]]:
        """The stages whose own rules may still act, each with the first step that they could change."""
        known = run.steps_at(self.place)
        for name, course in run.schedule.courses.items():
            first, stop = run.span_of(name)
            if course.stage.steers_itself and not course.ended and (stop is None or stop > known):
                yield course.stage, max(first + 1, known)


def follow(data: BaseDataModule, settings: RunSettings, ckpt_path: str | os.PathLike[str] | None) -> Followed:
    """Open `data` as a resume from this checkpoint or folder would. Without one, as a new run would."""
    if ckpt_path is None:
        curriculum = ensure_open(data)
        log = curriculum.decisions
        return Followed(
            curriculum, RunPlace(log[-1].epoch, log[-1].row, False) if log else RunPlace(0, 0, False)
        )
    if (found := furthest(checkpoints_in(os.fspath(ckpt_path)), "position")) is None:
        raise ConfigError(f"There is no checkpoint at {redact(os.fspath(ckpt_path))}.")
    checkpoint = read_checkpoint(found)
    saved = checkpoint[CHECKPOINT_KEY]
    curriculum = _checked(data).open_for(found)
    at = Position(**saved["position"])
    tokens = History.from_dict(saved["history"]).tokens
    accepted = resume(curriculum, saved["identity"], at.place, settings, step=at.step, tokens=tokens)
    return Followed(curriculum, accepted or at.place, SavedRates.of(checkpoint))


def open_run(data: BaseDataModule, settings: RunSettings) -> Run:
    return checked_run(ensure_open(data), settings)


def ensure_open(data: BaseDataModule) -> OpenCurriculum:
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
