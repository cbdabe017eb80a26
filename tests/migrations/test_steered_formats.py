"""A steered run's checkpoint, position and history, in formats 3 and 4. None is recorded again."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from lm_models import GPTModule

from lm_datamodules import report
from lm_datamodules.cli.config import load_data
from lm_datamodules.config.parser import config_parser
from lm_datamodules.history import History
from tests.migrations.cases import FIXTURE, digest
from tests.support.data import ready
from tests.support.training import Recorder, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lm_datamodules.LMDataWarning")


REASONS = {
    "format3": ("more of b", "a spike", "enough", "a ramp", "accept_changes"),
    "format4": ("called by", "no gain"),
}


@pytest.fixture(params=REASONS)
def data(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE.parent, tmp_path / "fixtures") / request.param)
    return load_data(config_parser("test", ""), ["--config", "run.yaml"])[0]


def expected(key):
    return json.loads(Path("expected.json").read_text())[key]


def test_the_checkpoint_resumes_with_the_same_rows_rates_and_history(data, tmp_path):
    (path,) = Path().glob("*.ckpt")
    recorder, model = Recorder(), GPTModule.load_from_checkpoint(path, weights_only=True)
    trainer(tmp_path, callbacks=[recorder]).fit(model, data, ckpt_path=path, weights_only=True)
    assert hashlib.sha256(json.dumps(list(recorder.steps.values())).encode()).hexdigest() == expected("steps")
    assert list(recorder.rates.values()) == pytest.approx(expected("rates"))
    saved = History.from_dict(json.loads(Path("curriculum.json").read_text()))
    assert (data.history.stages, data.history.decisions) == (saved.stages, saved.decisions)


def test_the_loader_position_brings_its_decisions_and_gives_the_same_batches(data):
    loader = ready(data).train_dataloader(epoch=0)
    loader.load_state_dict(expected("position"))
    later = [data.train_dataloader(epoch=epoch) for epoch in range(1, data.num_epochs)]
    assert list(map(digest, [loader, *later])) == expected("after_position")


def test_the_history_gives_a_report_with_its_decisions(data):
    page = report(["curriculum.json"]).read_text()
    assert all(reason in page for reason in REASONS[Path.cwd().name])
