"""A job that is killed half way through its second save: `python -m tests.support.killed_job FOLDER`."""

import errno
import io
import os
import shutil
import signal
import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support.training import three_stages, tiny_gpt, trainer


def die_writing(file):
    file.write(b"PK" * 100)
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)


def across_file_systems(*arguments):
    raise OSError(errno.EXDEV, "Invalid cross-device link")


class Kill(Callback):
    """Strikes whichever write reaches the folder: torch's own, or the copy from a $TMPDIR on another disk."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            save = torch.save
            torch.save = lambda what, to: save(what, to) if isinstance(to, io.BytesIO) else die_writing(to)
            os.rename = across_file_systems
            shutil.copyfile = lambda source, target, **_: die_writing(io.FileIO(target, "w"))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    saver = ModelCheckpoint(folder, every_n_train_steps=2, save_last=True, save_top_k=0)
    trainer(folder, callbacks=[Kill(), saver]).fit(tiny_gpt(), three_stages(folder))
