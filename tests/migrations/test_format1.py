"""What format 1 wrote must open in every later release. Never change these fixtures or expectations."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lm_models import GPTModule

from lm_datamodules.cli import main
from lm_datamodules.cli.config import load_data
from lm_datamodules.config.parser import config_parser
from lm_datamodules.sampling.permutation import shuffle_key, shuffled
from tests.support.training import Recorder, trainer


@pytest.fixture
def data(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format1", tmp_path / "format1")
    monkeypatch.chdir(tmp_path / "format1")
    return load_data(config_parser("test", ""), ["--config", "run.yaml"])[0]


def expected(key):
    return json.loads(Path("expected.json").read_text())[key]


def test_the_shuffle_order():
    key = shuffle_key(0, "a", False, 16)
    assert shuffled(np.arange(10), 10, key).tolist() == [4, 6, 1, 2, 3, 5, 8, 7, 9, 0]
    assert shuffled(np.arange(10, 20), 10, key).tolist() == [8, 7, 9, 4, 0, 3, 1, 6, 2, 5]
    assert shuffled(np.arange(3), 10**12, key).tolist() == [120600163434, 357802835897, 495028622915]


def test_the_stores_open_whole_without_being_rebuilt(data, capsys):
    for name, splits in data.open_for("step7.ckpt").cleaning.before.items():
        for split_name, split in splits.items():
            assert split.stream.read(0, split.stream.tokens).tolist() == expected("tokens")[name][split_name]
    main(["cache", "verify", "--cache_dir", "cache"])
    assert capsys.readouterr().out.count(" ok\n") == 4


@pytest.mark.parametrize("rebuilt", [False, True])
def test_the_checkpoint_resumes_with_the_same_rows(data, tmp_path, rebuilt):
    if rebuilt:
        shutil.rmtree("cache")
    recorder, model = Recorder(), GPTModule.load_from_checkpoint("step7.ckpt", weights_only=True)
    trainer(tmp_path, callbacks=[recorder]).fit(model, data, ckpt_path="step7.ckpt", weights_only=True)
    assert list(recorder.steps.values()) == expected("steps")[7:]
    assert [each.stage for each in data.history.stage_ends()] == ["text", "chat"]
    assert torch.allclose(model.gpt.embedding.weight[0], torch.tensor(expected("weights")), atol=1e-3)
