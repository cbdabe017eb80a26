"""Stores that release 1 filled: the wrong ones are rebuilt, unless a checkpoint needs them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lm_models import GPTModule

from lm_datamodules import FileSource, inspect
from lm_datamodules.cli.config import load_data
from lm_datamodules.config.parser import config_parser
from lm_datamodules.errors import FormatError, StoreError
from lm_datamodules.migrations import store_check
from lm_datamodules.sources.records import DocumentReader
from tests.store.helpers import build, ids, shard_stamps
from tests.support.data import ready
from tests.support.training import trainer

SETTINGS = {"tokenizer": "tokenizer", "val_fraction": 0}


@pytest.fixture(autouse=True)
def fixture(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "misread1", tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")


def opened(name, cache="cache"):
    return build(FileSource(name, on_error="skip"), cache, **SETTINGS)["train"]


def configured():
    """With release 1's holdout, so that a new run meets the old stores."""
    config = yaml.safe_load(Path("run.yaml").read_text())
    config["data"]["stages"][0]["holdout"] = "tail"
    Path("tail.yaml").write_text(yaml.safe_dump(config))
    return load_data(config_parser("test", ""), ["--config", "tail.yaml"])[0]


class Labels(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen.append(batch["labels"].tolist())


def fit(checkpoint=None, *callbacks):
    labels, model = Labels(), GPTModule(layers=1, heads=1, width=4)
    trainer(".", callbacks=[labels, *callbacks]).fit(
        model, configured(), ckpt_path=checkpoint, weights_only=True
    )
    return labels.seen


def as_released():
    return json.loads(Path("expected.json").read_text())["labels"]


@pytest.mark.parametrize("name", ["right.jsonl", "text.jsonl", "right.csv"])
def test_a_right_store_stays_in_use_and_is_compared_once_at_most(name, monkeypatch, caplog):
    before = shard_stamps("cache")
    if name == "text.jsonl":  # A large store of plain text isn't compared at all.
        monkeypatch.setattr(store_check, "_SMALL_STORE_TOKENS", 0)
    else:
        opened(name)
    monkeypatch.delattr(DocumentReader, "__call__")
    assert ids(opened(name))
    assert shard_stamps("cache") == before
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("system.jsonl", "the chat of system.jsonl, line 1, is missing or has other tokens"),
        ("quoted.jsonl", "the chat of quoted.jsonl, line 1, is missing or has other tokens"),
        ("empty.jsonl", "records that are now skipped"),
        ("calls.jsonl", "calls.jsonl, line 3, is missing"),
    ],
)
@pytest.mark.parametrize("cache", ["cache", "memory://outdated"])
def test_a_misread_store_is_rebuilt_once_and_stays_on_disk(name, why, cache, caplog):
    if cache != "cache":
        import fsspec

        cache += name
        fsspec.filesystem("memory").put("cache", cache, recursive=True)
    before = shard_stamps("cache")
    corrected = opened(name, cache)
    assert why in caplog.text
    assert ids(corrected) == ids(opened(name, "fresh"))
    assert shard_stamps("cache").items() >= before.items()
    caplog.clear()
    assert opened(name, cache).store.folder == corrected.store.folder
    assert "misread" not in caplog.text


def test_a_lost_manifest_hides_nothing_and_the_replacement_outlives_the_old_store():
    [old] = [path for path in Path("cache").rglob("manifest.json") if "system.jsonl" in path.read_text()]
    old.unlink()
    corrected = opened("system.jsonl")
    assert "Be brief." in corrected.tokenizer.decode(ids(corrected))
    shutil.rmtree(old.parent)
    assert opened("system.jsonl").store.folder == corrected.store.folder


def test_a_misread_store_still_opens_as_a_source():
    opened("system.jsonl")
    manifests = [path for path in Path("cache").rglob("manifest.json") if "system.jsonl" in path.read_text()]
    splits = [build(str(path.parent), "cache", **SETTINGS)["train"] for path in manifests]
    assert sorted("Be brief." in each.tokenizer.decode(ids(each)) for each in splits) == [False, True]


@pytest.mark.parametrize(("name", "message"), [("quotes.tsv", "quoting=False"), ("page.warc.wet", "WARC")])
def test_what_is_now_refused_is_refused_despite_its_store(name, message):
    with pytest.raises(FormatError, match=message):
        opened(name)


def test_a_new_run_gets_corrected_masks_and_the_checkpoint_keeps_its_own(caplog):
    corrected = fit()
    assert "has other tokens in the loss" in caplog.text
    assert len(corrected) == len(as_released())
    assert corrected != as_released()
    saver = ModelCheckpoint(".", "later-{step}", every_n_train_steps=6, save_top_k=-1)
    assert fit("step3.ckpt", saver) == as_released()[3:]
    assert "going on with the tokens that the checkpoint was trained on" in caplog.text
    assert fit("later-step=6.ckpt") == as_released()[6:]


def test_a_new_checkpoint_keeps_the_corrected_store():
    corrected = fit(None, ModelCheckpoint(".", "new-{step}", every_n_train_steps=6, save_top_k=-1))
    assert fit("new-step=6.ckpt") == corrected[6:]


def test_a_checkpoint_without_its_store_says_that_the_masks_may_differ(caplog):
    shutil.rmtree("cache")
    assert len(fit("step3.ckpt")) == len(as_released()[3:])
    assert "tokens or their loss masks differ from here on" in caplog.text


def test_a_checkpoints_store_is_not_repaired_with_other_tokens():
    for manifest in Path("cache").rglob("manifest.json"):
        if "weights.jsonl" in manifest.read_text() and '"side": "val"' in manifest.read_text():
            next(manifest.parent.glob("*.shard")).unlink()
    with pytest.raises(StoreError, match="can't add to it"):
        fit("step3.ckpt")


def test_plan_inspect_and_a_plain_loop_open_the_checkpoints_store():
    def labels(step, **options):
        return [row.labels for row in inspect(configured(), step, **options).batches[0].rows]

    steps = range(3, len(as_released()))
    assert [labels(step, ckpt_path="step3.ckpt") for step in steps] == as_released()[3:]
    assert [labels(step) for step in steps] != as_released()[3:]
    saved, data = torch.load("step3.ckpt", weights_only=True)["lm_datamodules"], ready(configured())
    state = saved["position"] | {"identity": saved["identity"]}
    loader = data.train_dataloader(state["epoch"])
    loader.load_state_dict(state)
    loaders = [loader, *map(data.train_dataloader, range(state["epoch"] + 1, data.num_epochs))]
    assert [batch["labels"].tolist() for each in loaders for batch in each] == as_released()[3:]
    assert loader.state_dict()["identity"]["outdated"]
