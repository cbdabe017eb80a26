"""Reach into Lightning's checkpoint callback, its loggers, and how a strategy writes."""

import csv
import warnings

import fsspec
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import Strategy


def replace_default_io(strategy: Strategy, io: CheckpointIO) -> None:
    """Also inside the plugin that saves in the background."""
    holder = strategy.checkpoint_io if isinstance(strategy.checkpoint_io, AsyncCheckpointIO) else strategy
    if type(holder.checkpoint_io) is TorchCheckpointIO:
        holder._checkpoint_io = io


def saves_shards(strategy: Strategy) -> bool:
    """Under FSDPStrategy or ModelParallelStrategy."""
    is_sharded = getattr(strategy, "_state_dict_type", None) == "sharded"
    return is_sharded or getattr(strategy, "_save_distributed_checkpoint", False)


def has_saved_this_step(trainer: Trainer, saver: ModelCheckpoint) -> bool:
    return saver._last_global_step_saved == trainer.global_step


def save_last(trainer: Trainer, saver: ModelCheckpoint) -> None:
    """Bring its `last.ckpt` up to this step, whether or not it has `save_last`."""
    wrote_last = saver.save_last or saver._last_checkpoint_saved == saver.last_model_path
    if wrote_last and has_saved_this_step(trainer, saver):
        return
    setting, saver.save_last = saver.save_last, True
    try:
        saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
    finally:
        saver.save_last = setting


def forget_last_save(saver: ModelCheckpoint) -> None:
    """For weights that have changed without a step."""
    saver._last_global_step_saved = -1


def counts_versions(saver: ModelCheckpoint) -> bool:
    return saver._enable_version_counter


def count_versions(saver: ModelCheckpoint) -> None:
    saver._enable_version_counter = True


def is_open(logger: CSVLogger | TensorBoardLogger) -> bool:
    return logger._experiment is not None


def fixed_version(logger: object) -> str | None:
    """The name of its folder, unless it has yet to take the next free number."""
    if not isinstance(logger, CSVLogger | TensorBoardLogger) or logger._version is None:
        return None
    return logger._version if isinstance(logger._version, str) else f"version_{logger._version}"


def nest_version(logger: CSVLogger | TensorBoardLogger, inner: str) -> None:
    logger._version = f"{fixed_version(logger)}/{inner}"


def append_to_metrics(logger: CSVLogger) -> None:
    """Open it so that it adds to the file in its folder, which it would delete."""
    files, path = fsspec.url_to_fs(f"{logger.log_dir}/metrics.csv")
    if not files.isfile(path):
        return
    aside = f"{path}.earlier"
    files.mv(path, aside)
    with warnings.catch_warnings(action="ignore"):  # It says that the files there will be deleted.
        writer = logger.experiment
    files.mv(aside, path)
    with files.open(path, "r", newline="") as file:
        writer.metrics_keys = next(csv.reader(file), [])
