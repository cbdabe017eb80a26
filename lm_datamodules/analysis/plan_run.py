"""The `Run` that a Trainer would make, without building one: a Trainer needs its devices to be present."""

from contextlib import suppress

from lm_datamodules.base import BaseDataModule
from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.batches.run import Run, checked_run
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.errors import ConfigError, LMDataError


def open_run(data: BaseDataModule, settings: RunSettings) -> Run:
    return checked_run(ensure_open(data), settings)


def ensure_open(data: BaseDataModule) -> OpenCurriculum:
    if not isinstance(data, BaseDataModule):
        raise ConfigError(f"Give a StageDataModule or a CurriculumDataModule, not a {type(data).__name__}.")
    with suppress(LMDataError):  # Opening it again would disturb a Trainer that is using it.
        return data.opened
    data.prepare_data()
    data.setup("validate")  # "fit" would check the batch sizes against a single process.
    return data.opened
