"""A config means the same whether it comes from a command line, or from files, mappings and overrides."""

from pathlib import Path

import pytest
import yaml

from lm_datamodules.cli.config import parse, split_arguments
from lm_datamodules.config.layers import Override
from lm_datamodules.config.loading import load_config
from lm_datamodules.config.run import run_parser
from lm_datamodules.errors import ConfigError

STOPPING = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss"}}
CONFIG = {
    "trainer": {"callbacks": [STOPPING]},
    "data": {
        "tokenizer": "bytes",
        "stages": [{"name": "a", "source": "https://me:hunter2@example.invalid/a.txt", "seq_len": 8}],
    },
}


@pytest.fixture(autouse=True)
def config_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text(yaml.safe_dump(CONFIG))


@pytest.mark.parametrize("config", ["run.yaml", Path("run.yaml"), CONFIG])
def test_overrides_mean_what_options_do(config):
    overrides = {"data.stages.a.seq_len": [8, 16], "trainer.callbacks.patience": 7, "trainer.max_steps": -1}
    options = [part for key, value in overrides.items() for part in (f"--{key}", str(value))]
    loaded = load_config(run_parser("test"), config, overrides)
    parsed = parse(run_parser("test"), ["--config", "run.yaml", *options])
    assert (loaded.data, loaded.trainer) == (parsed.data, parsed.trainer)
    assert loaded.trainer.callbacks[0].init_args.patience == 7
    assert loaded.data.init_args.stages[0].init_args.seq_len == [8, 16]


def test_a_later_layer_wins_whatever_its_kind():
    layers = ["run.yaml", Override("model.width", "4"), {"model": {"width": 12}}]
    assert load_config(run_parser("test"), layers).model.init_args.width == 12


def test_a_mistake_in_a_mapping_is_named_without_its_credentials():
    with pytest.raises(ConfigError, match=r"no setting `model\.widht`\. Did you mean `width`") as caught:
        load_config(run_parser("test"), CONFIG | {"model": {"widht": 4}})
    assert "hunter2" not in str(caught.value)


def test_yaml_text_is_no_file_name():
    with pytest.raises(ConfigError, match="There is no config file"):
        load_config(run_parser("test"), "model:\n  width: 4\n")


def test_every_spelling_of_a_setting_becomes_a_layer():
    args = ["-ca.yaml", "--conf", "b.yaml", "--print_config", "--init=x.ckpt", "--trainer.max_steps", "-1"]
    layers = ["a.yaml", "b.yaml", Override("init_from", "x.ckpt"), Override("trainer.max_steps", "-1")]
    assert split_arguments(run_parser("test"), args) == (layers, ["--print_config"])
