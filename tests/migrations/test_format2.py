"""What format 2 of checkpoints, loader positions and histories wrote. Its fixture is never recorded again."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from lm_models import GPTModule

from lm_datamodules import report
from lm_datamodules.cli.config import load_data
from lm_datamodules.config.parser import config_parser
from tests.migrations.cases import FIXTURE, digest
from tests.support.data import ready
from tests.support.training import Recorder, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lm_datamodules.LMDataWarning")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE.parent, tmp_path / "fixtures") / "format2")
    return load_data(config_parser("test", ""), ["--config", "run.yaml"])[0]


def expected(key):
    return json.loads(Path("expected.json").read_text())[key]


def test_the_checkpoint_resumes_with_the_same_rows_and_history(data, tmp_path):
    recorder, model = Recorder(), GPTModule.load_from_checkpoint("step17.ckpt", weights_only=True)
    trainer(tmp_path, callbacks=[recorder]).fit(model, data, ckpt_path="step17.ckpt", weights_only=True)
    assert hashlib.sha256(json.dumps(list(recorder.steps.values())).encode()).hexdigest() == expected("steps")
    assert data.history.to_dict()["stages"] == json.loads(Path("curriculum.json").read_text())["stages"]


def test_the_loader_position_gives_the_same_batches(data):
    loader = ready(data).train_dataloader(epoch=1)
    loader.load_state_dict(expected("position"))
    assert digest(data.train_dataloader(epoch=0)) == expected("first_epoch")
    assert [digest(loader), digest(data.train_dataloader(epoch=2))] == expected("after_position")


def test_the_history_gives_a_report(data):
    page = report(["curriculum.json"]).read_text()
    assert "decay" in page and "exam" in page
