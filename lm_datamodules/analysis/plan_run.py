"""The `Run` that a Trainer would make, without building one: a Trainer needs its devices to be present."""

from lm_datamodules.base import BaseDataModule
from lm_datamodules.batches.run import Run, checked_run
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.errors import ConfigError, LMDataError


def open_run(data: BaseDataModule, settings: RunSettings) -> Run:
    if not isinstance(data, BaseDataModule):
        raise ConfigError(f"Give a StageDataModule or a CurriculumDataModule, not a {type(data).__name__}.")
    if not _is_open(data):  # Opening it again would disturb a Trainer that is using it.
        data.prepare_data()
        data.setup("validate")  # "fit" would check the batch sizes against a single process.
    return checked_run(data.opened, settings)


def _is_open(data: BaseDataModule) -> bool:
    try:
        return data.opened is not None
    except LMDataError:
        return False
