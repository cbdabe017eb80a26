"""What commit 79fe06f offered and served. Its fixture is never recorded again."""

import json
import shutil
from importlib import import_module

import pytest
from lm_models import GPTModule

from lm_datamodules import report
from lm_datamodules.cli import main
from tests.released import api, cases
from tests.support.data import ready
from tests.support.hub import hub_fixture  # noqa: F401
from tests.support.training import Recorder, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lm_datamodules.LMDataWarning")


def frozen(name):
    return json.loads((cases.FIXTURE / f"{name}.json").read_text())


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(cases.FIXTURE, tmp_path / "release"))


def accepts_every_call(then, now):
    """Whether the positional parameters keep their places, the defaults stay, and any new one is optional."""
    positional = [[each[:2] for each in given if "POSITIONAL" in each[1]] for given in (then, now)]
    defaults = {name: default for name, _, default in now}
    added = [each for each in now if each[0] not in {name for name, _, _ in then}]
    return (
        positional[1][: len(positional[0])] == positional[0]
        and all(name in defaults and default in (None, defaults[name]) for name, _, default in then)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_every_public_name_keeps_its_import_path_and_its_signatures():
    broken = []
    for path, members in frozen("api").items():
        module, name = path.split(":")
        assert hasattr(import_module(module), name), path
        present = api.members(path)
        for member, then in members.items():
            if member not in present or (then and not accepts_every_call(then, present[member] or [])):
                broken.append(f"{path}.{member}")
    assert broken == []


@pytest.mark.parametrize("command", frozen("commands"))
def test_every_command_keeps_its_options(command):
    then, now = frozen("commands")[command], api.options(command)
    for name, (default, choices, required) in then.items():
        assert now[name][0] == default and set(choices) <= set(now[name][1]) and now[name][2] <= required
    assert [name for name in now.keys() - then.keys() if now[name][2]] == []


@pytest.mark.parametrize("source", frozen("sources"))
def test_every_kind_of_source_keeps_its_keys_and_batches(source, request):
    if source.startswith("hub"):
        cases.publish(request.getfixturevalue("hub"))
    for mode, expected in frozen("sources")[source].items():
        assert cases.served(cases.lone(source, mode)) == expected, mode


@pytest.mark.parametrize("name", frozen("curricula"))
def test_a_curriculum_keeps_its_batches(name):
    expected = frozen("curricula")[name]
    assert cases.served(cases.curriculum(name, order_version=1)) == expected
    assert (cases.served(cases.curriculum(name)) == expected) == (name not in cases.REPEATING)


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
