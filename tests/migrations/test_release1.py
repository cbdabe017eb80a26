"""What commit 79fe06f served. Its fixture is never recorded again."""

import json
import shutil

import pytest
from lm_models import GPTModule

from lm_datamodules import report
from lm_datamodules.cli import main
from tests.migrations import cases
from tests.support.data import as_released, ready
from tests.support.hub import hub_fixture  # noqa: F401
from tests.support.training import Recorder, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lm_datamodules.LMDataWarning")


def frozen(name):
    return json.loads((cases.FIXTURE / f"{name}.json").read_text())


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(cases.FIXTURE, tmp_path / "release"))


@pytest.mark.parametrize("source", frozen("sources"))
def test_every_kind_of_source_keeps_its_keys_and_batches(source, request):
    if source.startswith("hub"):
        cases.publish(request.getfixturevalue("hub"))
    for mode, expected in frozen("sources")[source].items():
        data = ready(cases.lone(source, mode))
        if source in ("custom", "subclass"):  # Their keys now hold their code, unless a run needs the old.
            assert cases.served(data)["keys"] != expected["keys"]
            loader = data.train_dataloader(epoch=0)
            position = loader.state_dict()
            position["identity"] |= {"begun": [], "stages": {}, "defaults": 3, "outdated": expected["keys"]}
            loader.load_state_dict(position)
        assert cases.served(data) == expected, mode


@pytest.mark.parametrize("name", frozen("curricula"))
def test_a_curriculum_keeps_its_batches(name):
    expected = frozen("curricula")[name]
    assert cases.served(as_released(cases.curriculum(name), 1)) == expected
    assert (cases.served(as_released(cases.curriculum(name), 2)) == expected) == (name not in cases.REPEATING)


@pytest.mark.parametrize("name", frozen("runs"))
def test_a_checkpoint_resumes_with_the_batches_that_it_would_have_had(name, tmp_path):
    run, recorder, data = frozen("runs")[name], Recorder(), cases.curriculum(name)
    path = f"{run['folder']}/middle.ckpt"
    model = GPTModule.load_from_checkpoint(path, weights_only=True)
    trainer(tmp_path, callbacks=[recorder]).fit(model, data, ckpt_path=path, weights_only=True)
    assert list(recorder.steps.values()) == run["steps"]
    assert data.stage_end_losses() == pytest.approx(run["losses"], abs=0.01)


@pytest.mark.parametrize("name", frozen("runs"))
def test_a_loader_position_resumes_with_the_batches_that_it_would_have_had(name):
    run, data = frozen("runs")[name], ready(cases.curriculum(name))
    loader = data.train_dataloader(epoch=0)
    loader.load_state_dict(run["position"])
    later = [loader, *(data.train_dataloader(epoch=epoch) for epoch in range(1, data.num_epochs))]
    assert list(map(cases.digest, later)) == run["after_position"]


def test_a_history_file_still_gives_a_report(tmp_path):
    page = report(["runs/half-then-replay"], tmp_path / "report.html").read_text()
    assert "half-then-replay" in page and "image/svg" in page


@pytest.mark.parametrize("given", ["runs/growing/middle.ckpt", "runs/growing", "last", "runs/groing"])
def test_inspect_follows_a_checkpoints_order_or_says_that_it_does_not(given, capsys, recwarn):
    stage = {"name": "a", "source": cases.A, "seq_len": [8, 16, 32], "tokens_per_epoch": 960}
    data = {"tokenizer": "bytes", "seed": 5, "stages": [stage | {"batch_size": 3, "val_fraction": 0.1}]}
    options = ["--data", json.dumps(data), "--trainer.default_root_dir", "runs/growing", "--ckpt_path", given]
    main(["inspect", "--step", "45", "--json", *options])
    shown = [row["input_ids"] for row in json.loads(capsys.readouterr().out)["batches"][0]["rows"]]
    warned = any("a new run's order" in str(each.message) for each in recwarn)
    assert (shown == frozen("runs")["growing"]["steps"][0]) == (given != "runs/groing") == (not warned)
