"""Runs of release f5acfde whose sources have other keys now. Their fixture is never recorded again."""

import hashlib
import json

import datasets
import pytest
from lm_models import GPTModule

from lm_datamodules import DatasetSource, HubSource
from lm_datamodules.errors import ResumeError
from lm_datamodules.files.memo import digest as hash_of
from lm_datamodules.sources.objects import definition_hash
from tests.migrations import source_cases as cases
from tests.migrations.cases import digest
from tests.support.data import documents, ready
from tests.support.hub import hub_fixture, parquet  # noqa: F401
from tests.support.training import Recorder, trainer

EXPECTED = json.loads((cases.FIXTURE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases.write_inputs()


def resumed(data, position):
    loader = ready(data).train_dataloader(epoch=position["epoch"])
    loader.load_state_dict(position)
    return loader


@pytest.mark.parametrize("name", cases.NOW)
def test_a_position_goes_on_with_its_batches_and_so_does_the_next(name):
    loader = resumed(cases.NOW[name](), EXPECTED[name]["position"])
    saved_again = loader.state_dict()
    assert digest(loader) == EXPECTED[name]["rest"]
    assert digest(resumed(cases.NOW[name](), saved_again)) == EXPECTED[name]["rest"]


def test_a_checkpoint_goes_on_with_its_store_and_a_new_run_gets_another(tmp_path, cache, caplog):
    recorder, path = Recorder(), cases.FIXTURE / "step3.ckpt"
    model = GPTModule.load_from_checkpoint(path, weights_only=True)
    trainer(tmp_path, callbacks=[recorder]).fit(model, cases.NOW["subclass"](), ckpt_path=path)
    assert hashlib.sha256(json.dumps(list(recorder.steps.values())).encode()).hexdigest() == EXPECTED["step3"]
    assert "going on with the store that an earlier release gave" in caplog.text
    assert len(list(cache.glob("stores/*/manifest.json"))) == 2
    ready(cases.NOW["subclass"]())
    assert len(list(cache.glob("stores/*/manifest.json"))) == 4


def test_other_files_are_still_refused():
    with pytest.raises(ResumeError, match="content of the source changed"):
        resumed(
            cases.curriculum(cases.Column("splits/valid.jsonl", "text")), EXPECTED["subclass"]["position"]
        )


def as_released(data, fingerprint):
    """Its position after one batch, with the key of a source that had this fingerprint, and its rest."""
    loader = ready(data).train_dataloader(epoch=0)
    batches = iter(loader)
    next(batches)
    position = loader.state_dict()
    identity = EXPECTED["list"]["position"]["identity"]
    stage = position["identity"]["stages"]["s0"]
    stage["train"]["source"] = {"data": fingerprint}
    stage = {key: stage[key] for key in identity["stages"]["s0"]}
    return {"epoch": 0, "row": position["row"], "identity": identity | {"stages": {"s0": stage}}}, digest(
        batches
    )


def generate():
    return ({"text": text} for text in documents("G", 30))


def test_a_generators_run_goes_on_with_the_cache_key_that_it_now_needs():
    def data():
        dataset = datasets.IterableDataset.from_generator(generate)
        return cases.curriculum(DatasetSource(dataset, cache_key="v1"), val_fraction=0)

    fingerprint = hash_of(["dataset", definition_hash(datasets.IterableDataset.from_generator(generate))])
    position, rest = as_released(data(), fingerprint)
    assert digest(resumed(data(), position)) == rest


def test_a_run_on_merged_hub_folders_goes_on_with_a_list_of_the_same_files(hub):
    files = {f"{name}/train.parquet": parquet([{"text": t} for t in documents(name, 20)]) for name in "AB"}
    hub.push("owner/corpus", files)

    def data(patterns):
        return cases.curriculum(HubSource("owner/corpus", data_files=patterns), val_fraction=0)

    position, rest = as_released(data(list(files)), HubSource("owner/corpus").fingerprint())
    assert digest(resumed(data(["*/train.parquet"]), position)) == rest
    with pytest.raises(ResumeError, match="content of the source changed"):
        resumed(data(list(files)[::-1]), position)
