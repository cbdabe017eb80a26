"""Where a run keeps its records, so that it never overwrites those of another.

Lightning gives each run a new folder only under a logger that numbers its versions. Anywhere else, a run
that finds records in its folder moves to the first free `version_N` inside it. A resume keeps its folder and
its `last.ckpt` only if it goes on from its run's furthest checkpoint. From an earlier one, it is a branch.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import fsspec
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lm_datamodules.errors import ConfigError
from lm_datamodules.files.names import is_url, redact
from lm_datamodules.files.writing import sweep
from lm_datamodules.history import HISTORY_FILE
from lm_datamodules.migrations.checkpoints import CHECKPOINT_KEY
from lm_datamodules.trainer.checkpoints import checkpoints_in, is_furthest, read_checkpoint
from lm_datamodules.trainer.internals import saving

_LOGGER_FILES = ("metrics.csv", "hparams.yaml", "events.out.tfevents.")

logger = logging.getLogger("lm_datamodules")


class RunFolders:
    """For one call of a Trainer, which is about to load `checkpoint`. Only rank 0 looks at files.

    Attributes:
        records: The folder for `curriculum.json` and `config.yaml`, after `settle`.
        used: That and the loggers' folders, which a checkpoint names for its resume.
    """

    def __init__(self, trainer: Trainer, checkpoint: str | None) -> None:
        self._trainer = trainer
        self._checkpoint = checkpoint if trainer.state.fn == "fit" else None
        self.records: str | None = None
        self.used: list[str] = []

    def move_loggers(self) -> None:
        """Before Lightning opens them, when a CSVLogger deletes the metrics that it finds."""
        loggers = [each for each in self._file_loggers() if not saving.is_open(each)]
        names = (*self._own_files(), *_LOGGER_FILES)
        for each, version in [(each, self._free_version(each.log_dir, names)) for each in loggers]:
            if version:
                saving.nest_version(each, version)
            if isinstance(each, CSVLogger):
                saving.append_to_metrics(each)

    def settle(self, earlier: Sequence[str]) -> None:
        """Every rank must call it. `earlier` are the folders of this Trainer's last fit."""
        trainer = self._trainer
        if self._checkpoint is None:  # A second fit goes on with the same run.
            self.used = list(earlier)
        folder = trainer.log_dir  # A broadcast.
        for saver in self._savers():
            # Without the counter, another run's file of the same name would be replaced.
            if not saving.counts_versions(saver) and self._folder_has_checkpoints(saver):
                saving.count_versions(saver)
        if folder is None or not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if self._checkpoint is not None and not is_url(self._checkpoint):
            sweep(Path(self._checkpoint).parent, shared=True)  # What a kill during a save has left.
        names = self._own_files()
        if trainer.state.fn != "fit" and names == (HISTORY_FILE,):  # It writes neither.
            return
        version = self._free_version(folder, names)
        self.records = os.path.join(folder, version) if version else folder
        self.used = [_absolute(each) for each in (self.records, *(x.log_dir for x in self._file_loggers()))]

    def leave_files_to_the_parent(self, checkpoint: dict[str, Any]) -> None:
        """A branch's ModelCheckpoint must not take the saved run's files for its own, and replace them."""
        trainer = self._trainer
        states = checkpoint.get("callbacks", {})
        for saver in self._savers():
            is_same_folder = states.get(saver.state_key, {}).get("dirpath", "") == saver.dirpath
            if is_same_folder and trainer.strategy.broadcast(
                trainer.is_global_zero and self._resumed is None
            ):
                del states[saver.state_key]

    def _free_version(self, folder: str, names: tuple[str, ...]) -> str:
        """Empty for the folder itself."""
        for version in (f"version_{number}" if number else "" for number in count()):
            candidate = os.path.join(folder, version) if version else folder
            if not _holds(candidate, names):
                break
            if self._is_own(candidate, is_nested=bool(version)):
                return version
        if version:
            logger.info(
                "%s holds another run's records, so this run writes to %s", redact(folder), redact(candidate)
            )
        return version

    def _is_own(self, folder: str, is_nested: bool) -> bool:
        if self._resumed is None:
            return _absolute(folder) in self.used
        if self._resumed["folders"] is None:
            return not is_nested
        return _absolute(folder) in self._resumed["folders"]

    def _folder_has_checkpoints(self, saver: ModelCheckpoint) -> bool:
        trainer = self._trainer
        folder = saver.dirpath or (None if trainer.loggers else f"{trainer.default_root_dir}/checkpoints")
        return bool(
            trainer.strategy.broadcast(trainer.is_global_zero and folder and checkpoints_in(str(folder)))
        )

    @cached_property
    def _resumed(self) -> dict[str, Any] | None:
        """Our part of the checkpoint, if this fit goes on where its run has stopped."""
        if self._checkpoint is None:
            return None
        try:
            content = read_checkpoint(self._checkpoint)
        except (ConfigError, OSError):  # Loading it will say what is wrong, if anything.
            return None
        states = [state for state in content.get("callbacks", {}).values() if isinstance(state, dict)]
        folders = {str(state["dirpath"]) for state in states if state.get("dirpath")}
        others = [path for folder in folders for path in checkpoints_in(folder)]
        claimed = [state.get(key) or "" for state in states for key in ("last_model_path", "best_model_path")]
        claimed += [path for state in states for path in state.get("best_k_models", ())]
        return content.get(CHECKPOINT_KEY) if is_furthest(self._checkpoint, others, claimed) else None

    def _own_files(self) -> tuple[str, ...]:
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        configs = [each.config_filename for each in callbacks if isinstance(each, SaveConfigCallback)]
        return HISTORY_FILE, *configs

    def _file_loggers(self) -> list[CSVLogger | TensorBoardLogger]:
        return [each for each in self._trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)]

    def _savers(self) -> Iterator[ModelCheckpoint]:
        return (each for each in self._trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint))


def free_name(folder: str, stem: str, suffix: str) -> str:
    """A path that is not taken, numbered as Lightning numbers checkpoints."""
    files, _ = fsspec.url_to_fs(folder)
    names = (f"{stem}-v{number}{suffix}" if number else stem + suffix for number in count())
    return next(path for name in names if not files.exists(path := os.path.join(folder, name)))


def _holds(folder: str, names: tuple[str, ...]) -> bool:
    files, path = fsspec.url_to_fs(folder)
    inside = files.ls(path, detail=False) if files.isdir(path) else []
    return any(os.path.basename(each).startswith(names) for each in inside)


def _absolute(folder: str) -> str:
    return redact(folder) if is_url(folder) else os.path.realpath(folder)
