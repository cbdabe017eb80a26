"""The callback in each run of `compare`, which tells it that the run is under way and how it began."""

import fcntl
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from lightning.pytorch import Callback, LightningModule, Trainer

from lm_datamodules.errors import LMDataError
from lm_datamodules.files.writing import atomic_write
from lm_datamodules.trainer.callback import CurriculumCallback

WEIGHTS_FILE, _LOCK = "initial_weights.txt", ".running"


class TrialMarker(Callback):
    """Holds a lock in `default_root_dir` during a fit, and leaves a hash of the initial weights there.

    It also has the last step validated, where the Trainer's limits end the run inside a stage.
    """

    def __init__(self) -> None:
        self._held = ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return TrialMarker, ()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.is_global_zero:
            folder = Path(trainer.default_root_dir)
            folder.mkdir(parents=True, exist_ok=True)
            if not _lock(folder, self._held):
                raise LMDataError(f"Another process is training in {folder}. Wait for it, or stop it.")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int
    ) -> None:
        if trainer.is_global_zero and trainer.global_step == index == 0:
            hashed = xxhash.xxh3_64()
            for weight in pl_module.parameters():
                own = weight.to_local() if hasattr(weight, "to_local") else weight  # Of sharded ones.
                hashed.update(own.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
            with atomic_write(Path(trainer.default_root_dir) / WEIGHTS_FILE) as file:
                file.write(hashed.hexdigest().encode())

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        state = CurriculumCallback.in_trainer(trainer).state
        if trainer.global_step == state.plan.last_step:
            state.position.validation_due = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._held.close()


def is_running(folder: Path) -> bool:
    with ExitStack() as held:
        return (folder / _LOCK).exists() and not _lock(folder, held)


def _lock(folder: Path, held: ExitStack) -> bool:
    """A POSIX lock ends with its process. On a file system with no locks, nobody seems to hold one."""
    with suppress(OSError):
        try:
            fcntl.lockf(held.enter_context((folder / _LOCK).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
