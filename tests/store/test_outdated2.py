"""Stores that release f5acfde filled, some of them in place of one that release 1 had misread."""

import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lm_datamodules import FileSource
from lm_datamodules.errors import BadRecordError, SourceError
from lm_datamodules.migrations import store_check
from lm_datamodules.sources.records import DocumentReader
from tests.store.helpers import build, ids, shard_stamps
from tests.store.test_outdated import as_released, configured, fit


@pytest.fixture(autouse=True)
def fixture(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "misread2", tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(store_check, "_SMALL_STORE_TOKENS", 0)


def opened(name, cache="cache"):
    source = FileSource(name, assistant_only=name == "marked.jsonl")
    return build(source, cache, tokenizer="tokenizer", val_fraction=0)["train"]


def contents(split):
    mask = split.stream.read_mask(0, split.stream.tokens)
    return ids(split), None if mask is None else mask.tolist(), split.store.manifest.has_chats


@pytest.mark.parametrize("name", ["right.jsonl", "once.jsonl", "pairs.jsonl", "text.csv"])
def test_a_right_store_stays_in_use_and_says_what_a_new_one_would(name, monkeypatch, caplog):
    before, fresh = shard_stamps("cache"), opened(name, "fresh")
    assert contents(opened(name)) == contents(fresh)
    assert fresh.store.manifest.has_chats == (name != "text.csv")
    monkeypatch.delattr(DocumentReader, "__call__")
    assert opened(name).store.manifest.remarks == fresh.store.manifest.remarks
    assert shard_stamps("cache") == before
    assert "misread" not in caplog.text


@pytest.mark.usefixtures("as_if_large")
def test_a_large_store_is_compared_only_if_it_holds_more_than_plain_text(monkeypatch):
    assert opened("right.jsonl").store.manifest.has_chats
    with pytest.raises(BadRecordError, match="'output' would be left out"):
        opened("beside.jsonl")
    monkeypatch.delattr(DocumentReader, "__call__")
    assert ids(opened("text.csv"))


@pytest.mark.parametrize("name", ["twice.jsonl", "marked.jsonl"])
def test_a_misread_store_is_rebuilt_once_and_outlived_by_its_replacement(name, caplog):
    before = shard_stamps("cache")
    old = list(Path("cache/stores").iterdir())
    corrected = opened(name)
    assert "an earlier release misread it" in caplog.text
    assert contents(corrected) == contents(opened(name, "fresh"))
    assert shard_stamps("cache").items() > before.items()
    caplog.clear()
    assert opened(name).store.folder == corrected.store.folder
    for folder in old:
        shutil.rmtree(folder)
    assert opened(name).store.folder == corrected.store.folder
    assert "misread" not in caplog.text


@pytest.mark.parametrize("name", ["beside.jsonl", "replies.jsonl"])
def test_what_is_now_refused_is_refused_despite_its_store(name):
    for _ in range(2):
        with pytest.raises(BadRecordError, match="would be left out"):
            opened(name)


def test_rendered_text_is_refused_despite_its_store_which_stays_for_plain_text():
    with pytest.raises(SourceError, match='special_tokens="parse"'):
        opened("rendered.jsonl")
    before = shard_stamps("cache")
    build(FileSource("rendered.jsonl", special_tokens="text"), "cache", tokenizer="tokenizer", val_fraction=0)
    assert shard_stamps("cache") == before


def test_a_checkpoint_keeps_every_store_even_of_records_that_are_now_refused(caplog):
    expected = as_released()
    saver = ModelCheckpoint(".", "later-{step}", every_n_train_steps=3, save_top_k=-1)
    opened("twice.jsonl")  # A new run has made the corrected store meanwhile.
    assert fit("step2.ckpt", saver) == expected[2:]
    assert caplog.text.count("going on with the tokens") == 3
    assert fit("later-step=3.ckpt") == expected[3:]
    with pytest.raises(BadRecordError, match="'output' would be left out"):
        fit()


@pytest.mark.parametrize("is_large", [False, True])
def test_a_store_of_wikiextractors_markup_is_rebuilt_as_its_articles(is_large, request, caplog):
    if is_large:
        request.getfixturevalue("as_if_large")
    split = opened("wiki_00")
    assert "an earlier release misread it" in caplog.text
    assert (split.store.documents, "<doc" in split.tokenizer.decode(ids(split))) == (3, False)


def test_a_plain_loop_names_its_position_to_go_on_with_refused_records():
    saved, data = torch.load("step2.ckpt", weights_only=True)["lm_datamodules"], configured()
    state = saved["position"] | {"identity": saved["identity"]}
    data.prepare_data(position=state)
    data.setup("fit")
    loader = data.train_dataloader(state["epoch"])
    loader.load_state_dict(state)
    loaders = [loader, *map(data.train_dataloader, range(state["epoch"] + 1, data.num_epochs))]
    assert [batch["labels"].tolist() for each in loaders for batch in each] == as_released()[2:]
