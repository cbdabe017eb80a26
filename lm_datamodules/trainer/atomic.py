"""Replace a checkpoint only by a whole one, so that `kill -9` during a save leaves the earlier one.

Lightning writes a file in $TMPDIR and moves it, which across file systems is a copy over the old file. It
writes a folder of shards in place. Here both are written beside their destination, and then renamed.
"""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy

from lm_datamodules.files.names import is_url, normalized
from lm_datamodules.files.writing import TEMPORARY_SUFFIX, atomic_write, sweep
from lm_datamodules.trainer.internals import saving


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        location = normalized(path)
        if is_url(location) or storage_options is not None:  # Object storage replaces whole objects.
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        sweep(Path(location).parent, shared=True)
        with atomic_write(Path(location)) as file:
            torch.save(checkpoint, file)


def save_atomically(strategy: Strategy) -> None:
    """A CheckpointIO of the user's own stays as it is."""
    saving.replace_default_io(strategy, AtomicCheckpointIO())
    if saving.saves_shards(strategy):
        vars(strategy)["save_checkpoint"] = partial(_save_shards, strategy)


def _save_shards(
    strategy: Strategy, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
) -> None:
    path = Path(filepath)
    new = path.with_name(f".{path.name}{TEMPORARY_SUFFIX}")
    if strategy.is_global_zero:
        shutil.rmtree(new, ignore_errors=True)
    type(strategy).save_checkpoint(strategy, checkpoint, new, storage_options)
    strategy.barrier()
    if not strategy.is_global_zero:
        return
    # No call swaps two folders. In between, `--ckpt_path last` finds the earlier one under this name.
    earlier = path.with_stem(f"{path.stem}-earlier")
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(earlier, ignore_errors=True)
        path.rename(earlier)
    path.unlink(missing_ok=True)
    new.rename(path)
    shutil.rmtree(earlier, ignore_errors=True)
