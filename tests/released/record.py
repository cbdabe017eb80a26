"""Freeze the installed release: `python -m tests.released.record FOLDER`, for a folder with the `inputs`."""

import json
import os
import sys
import tempfile
from itertools import islice
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lm_datamodules.cli import COMMANDS
from tests.released import api, cases
from tests.support.data import ready
from tests.support.hub import hub_fixture
from tests.support.training import Recorder, tiny_gpt, trainer

RESUMED = {"every kind": 80, "half, then replay": 7, "growing": 45}


def write(name, value):
    """A line for each entry, so that a later release's file can be compared with this one."""
    lines = [f" {json.dumps(key)}: {json.dumps(entry)}" for key, entry in value.items()]
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_run(name, step, scratch):
    """A checkpoint after `step` steps, a loader's position, and what came after each."""
    folder, recorder = Path("runs", name.replace(",", "").replace(" ", "-")), Recorder()
    saver = ModelCheckpoint(scratch / name, filename="{step}", every_n_train_steps=step, save_top_k=-1)
    model = tiny_gpt(heads=1, width=4)
    trainer(folder, callbacks=[recorder, saver]).fit(model, cases.curriculum(name))
    (folder / "middle.ckpt").write_bytes((scratch / name / f"step={step}.ckpt").read_bytes())
    data = ready(cases.curriculum(name))
    loader = data.train_dataloader(epoch=0)
    list(islice(loader, 4))
    position = loader.state_dict()
    loader.load_state_dict(position)
    later = [loader, *(data.train_dataloader(epoch=epoch) for epoch in range(1, data.num_epochs))]
    return {
        "folder": str(folder),
        "steps": list(recorder.steps.values())[step:],
        "losses": model.trainer.datamodule.stage_end_losses(),
        "position": position,
        "after_position": list(map(cases.digest, later)),
    }


def main(folder):
    os.chdir(folder)
    write("api.json", {path: api.members(path) for path in api.import_paths()})
    write("commands.json", {command: api.options(command) for command in COMMANDS})
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        for hub in hub_fixture.__wrapped__(patch, Path(scratch)):
            cases.publish(hub)
            sources = {
                source: {mode: cases.served(cases.lone(source, mode)) for mode in cases.MODES}
                for source in cases.SOURCES
            }
            write("sources.json", sources)
            names = cases.CURRICULA | cases.REPEATING
            write("curricula.json", {name: cases.served(cases.curriculum(name)) for name in names})
            write(
                "runs.json", {name: record_run(name, step, Path(scratch)) for name, step in RESUMED.items()}
            )


if __name__ == "__main__":
    main(sys.argv[1])
