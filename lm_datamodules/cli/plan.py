"""`plan`: show what a config will train on. `inspect` reads its config the same way."""

import logging
import sys
import warnings
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import ModelParallelStrategy

from lm_datamodules.analysis.plan.build import make_plan
from lm_datamodules.analysis.plan.rates import GivenSchedule
from lm_datamodules.analysis.plan.run import Followed, follow
from lm_datamodules.batches.run_settings import RunSettings, batch_limit
from lm_datamodules.cli import COMMANDS
from lm_datamodules.cli.config import config_parser, load_data
from lm_datamodules.config.places import as_plain
from lm_datamodules.datamodules.base import BaseDataModule
from lm_datamodules.errors import ConfigError, LMDataWarning, ResumeError
from lm_datamodules.files.names import redact
from lm_datamodules.trainer.settings import accumulation_of

# In the order in which a Trainer tries them.
_ACCELERATORS = {"auto": ("tpu", "mps", "cuda", "cpu"), "gpu": ("mps", "cuda")}

logger = logging.getLogger("lm_datamodules")


def main(args: list[str]) -> None:
    parser = run_parser("plan")
    parser.add_argument(
        "--leaks", action="store_true", help="Also search the training text for near copies of held-out text."
    )
    data, settings, config = load_run(parser, args)
    with redirect_stdout(sys.stderr):  # A user's source or filter may print.
        schedule = _schedule_in(config)
        plan = make_plan(data, settings, follow_checkpoint(data, settings, config), config.leaks, schedule)
    show(plan.to_json() if config.json else str(plan))


def run_parser(command: str) -> ArgumentParser:
    parser = config_parser(command, COMMANDS[command])
    parser.add_argument("--devices", type=int | None, help="Devices on each node, in place of the config's.")
    parser.epilog = (
        "With --ckpt_path, a .ckpt file, a run's folder or `last`, it follows that run's decisions."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON, and nothing else, on stdout.")
    return parser


def load_run(parser: ArgumentParser, args: list[str]) -> tuple[BaseDataModule, RunSettings, Namespace]:
    with redirect_stdout(sys.stderr) if "--json" in args else nullcontext():
        data, config = load_data(parser, args)
    return data, _read_trainer(config.trainer, config.devices, data.num_epochs), config


def follow_checkpoint(data: BaseDataModule, settings: RunSettings, config: Namespace) -> Followed:
    """A run may have made decisions, or have begun with an earlier release or with other later stages."""
    if config.ckpt_path is not None:
        path = str(
            config.trainer.default_root_dir or "."
            if config.ckpt_path in ("last", "hpc")
            else config.ckpt_path
        )
        try:
            return follow(data, settings, path)
        except (ResumeError, ConfigError) as error:
            message = f"This is a new run's order, not that of {redact(path)}. {error}"
            warnings.warn(message, LMDataWarning, stacklevel=1)
    return follow(data, settings, None)


def show(text: str) -> None:
    """Print, with escapes for the characters that the terminal's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _schedule_in(config: Namespace) -> GivenSchedule | None:
    """That of the model or of a callback. Their classes read it, since this library doesn't import them."""
    callbacks = config.trainer.callbacks
    for entry in (config.model, *(callbacks if isinstance(callbacks, list) else [callbacks])):
        if isinstance(entry, Namespace) and hasattr(kind := resolve_name(entry.class_path), "schedule_in"):
            schedule: GivenSchedule | None = kind.schedule_in(as_plain(entry.get("init_args", {})))
            return schedule
    return None


def _read_trainer(trainer: Namespace, devices: int | None, epochs: int | None) -> RunSettings:
    limits = (trainer.limit_train_batches, trainer.max_epochs, trainer.max_steps)
    interval = trainer.val_check_interval
    if trainer.fast_dev_run:
        limits, interval = (int(trainer.fast_dev_run), 1, int(trainer.fast_dev_run)), None
    elif trainer.max_time is not None:
        logger.info("`trainer.max_time` may end the run sooner.")
    if isinstance(interval, int | float):
        interval = batch_limit("val_check_interval", interval)
    devices = _count_devices(trainer) if devices is None else devices
    settings = RunSettings.from_arguments(
        devices, trainer.num_nodes, trainer.accumulate_grad_batches, *limits
    )
    by_epoch = trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches != 0
    return replace(
        settings,
        processes=_data_parallel_size(trainer) or settings.processes,
        accumulation=accumulation_of(
            _accumulation_schedulers(trainer), trainer.accumulate_grad_batches, epochs
        ),
        overfit_batches=trainer.overfit_batches,
        batches_per_validation=interval if by_epoch and isinstance(interval, int) else None,
    )


def _count_devices(trainer: Namespace) -> int:
    given = trainer.devices
    if isinstance(given, list):
        return len(given)
    text = str(given).strip()
    if text in ("auto", "-1"):
        return _devices_here(trainer.accelerator, text)
    parts = [part.strip() for part in text.split(",") if part.strip()]
    if not parts or not all(part.isdecimal() for part in parts):
        raise ConfigError(f"`trainer.devices` must be a count, a list of ids, -1 or auto; got {given!r}.")
    return len(parts) if "," in text else int(text)


def _devices_here(accelerator: Any, given: str) -> int:
    if isinstance(accelerator, str):
        names = _ACCELERATORS.get(accelerator, (accelerator,))
        # On CPUs, Lightning takes auto for one process and refuses -1.
        names = tuple(name for name in names if name != "cpu" or given == "auto")
        kinds = [AcceleratorRegistry[name]["accelerator"] for name in names if name in AcceleratorRegistry]
    else:
        kinds = [resolve_name(accelerator.class_path)]
    count = next((int(kind.auto_device_count()) for kind in kinds if kind.is_available()), 0)
    if not count:
        raise ConfigError(
            f"`trainer.devices` is {given}, and this machine has no such device to count. "
            "Say how many each node of the run has, with --devices N."
        )
    logger.info(
        "`trainer.devices` is %s, which is %d here. For another machine, give --devices.", given, count
    )
    return count


def _accumulation_schedulers(trainer: Namespace) -> list[GradientAccumulationScheduler]:
    callbacks = trainer.callbacks if isinstance(trainer.callbacks, list) else [trainer.callbacks]
    schedulers = []
    for callback in callbacks:
        if not _is_a(callback, GradientAccumulationScheduler):
            continue  # Never built: a callback may make folders or need a GPU.
        if trainer.accumulate_grad_batches != 1:
            raise ConfigError(
                "`trainer.accumulate_grad_batches` and the GradientAccumulationScheduler both set the "
                "accumulation, which the Trainer refuses. Keep one of them."
            )
        try:
            schedulers.append(
                resolve_name(callback.class_path)(**vars(callback.get("init_args", Namespace())))
            )
        except (MisconfigurationException, TypeError) as error:
            raise ConfigError(f"Fix the GradientAccumulationScheduler's `scheduling`: {error}") from None
    return schedulers


def _data_parallel_size(trainer: Namespace) -> int | None:
    """Under tensor parallelism several processes share each batch."""
    if not _is_a(trainer.strategy, ModelParallelStrategy):
        return None
    size = trainer.strategy.get("init_args.data_parallel_size", "auto")
    return int(trainer.num_nodes if size == "auto" else size)


def _is_a(setting: Any, base: type) -> bool:
    named = resolve_name(setting.class_path) if isinstance(setting, Namespace) else None
    return isinstance(named, type) and issubclass(named, base)
