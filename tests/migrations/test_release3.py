"""What release f5acfde wrote: stores, checkpoints, a position and saved configs. None is recorded again."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from lm_models import GPTModule

from lm_datamodules.cli import main
from lm_datamodules.cli.config import load_data
from lm_datamodules.config.parser import config_parser
from tests.migrations.cases import FIXTURE, digest
from tests.support.data import ready
from tests.support.training import Recorder, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lm_datamodules.LMDataWarning")


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE.parent, tmp_path / "fixtures") / "release3")
    return load_data(config_parser("test", ""), ["--config", "run.yaml"])[0]


def expected(key):
    return json.loads(Path("expected.json").read_text())[key]


def test_the_stores_open_whole_without_being_rebuilt(data, capsys):
    before = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.shard")}
    data.prepare_data(position=expected("position"))
    data.setup("fit")
    assert {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.shard")} == before
    main(["cache", "verify", "--cache_dir", "cache"])
    assert capsys.readouterr().out.count(" ok\n") == len(expected("stores"))


@pytest.mark.parametrize("name", ["plain", "late", "steered"])
def test_a_checkpoint_resumes_with_the_same_rows_and_rates(data, tmp_path, name):
    recorder, model = Recorder(), GPTModule.load_from_checkpoint(f"{name}.ckpt", weights_only=True)
    trainer(tmp_path, callbacks=[recorder]).fit(model, data, ckpt_path=f"{name}.ckpt")
    rows = hashlib.sha256(json.dumps(list(recorder.steps.values())).encode()).hexdigest()
    assert rows == expected(name)["steps"]
    assert list(recorder.rates.values()) == pytest.approx(expected(name)["rates"])
    assert [stage.tokens for stage in data.history.stages] == expected(name)["tokens"]


def test_the_loader_position_gives_the_same_batches(data):
    loader = ready(data).train_dataloader(epoch=1)
    loader.load_state_dict(expected("position"))
    later = [data.train_dataloader(epoch=epoch) for epoch in range(2, data.num_epochs)]
    assert list(map(digest, [loader, *later])) == expected("after_position")


@pytest.mark.parametrize("config", ["saved_config.yaml", "trial_config.yaml"])
def test_a_saved_config_runs(config):
    main(["fit", "--config", config, "--trainer.max_steps=2"])
    assert len(list(Path().rglob("*step=2.ckpt"))) == 1
