"""What a report compares, and which panels and files it draws."""

import json
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from lm_datamodules import StageDataModule, report
from lm_datamodules.analysis.report.figure import draw
from lm_datamodules.analysis.report.runs import load_runs
from lm_datamodules.cli.report import main
from lm_datamodules.errors import ConfigError
from tests.support.data import documents, write_jsonl
from tests.support.training import Recorder, tiny_gpt, trainer


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "forwards.jsonl", documents("A", 60))
    write_jsonl(tmp_path / "backwards.jsonl", documents("A", 60)[::-1])


def fit(name, stage=(), **settings):
    stage = {"source": f"{name}.jsonl", "tokens_per_epoch": 256, "val_fraction": 0.2, **dict(stage)}
    data = StageDataModule(name="a", seq_len=16, batch_size=2, epochs=1, tokenizer="bytes", **stage)
    trainer(name, log_every_n_steps=2, **settings).fit(tiny_gpt(), data)
    return data.history


def titles(figure):
    return [axes.get_title("left") or axes.get_title() for axes in figure.axes]


def test_sets_of_one_name_and_other_documents_are_not_ranked(capsys):
    for name in ("forwards", "backwards"):
        fit(name, {"val_docs": 2})
    main(["forwards", "backwards"])
    printed = capsys.readouterr().out
    assert "are not ranked" in printed
    assert [line.split()[3:].count("-") for line in printed.splitlines()[2:4]] == [1, 1]
    assert titles(draw(load_runs(["forwards", "backwards"])))[:2] == [
        "a [A]: validation",
        "a [B]: validation",
    ]


def test_the_same_documents_are_one_set_and_an_older_file_gets_a_note():
    for name in ("forwards", "backwards"):
        fit(name, {"val_docs": None})
    comparison = load_runs(["forwards", "backwards"])
    assert comparison.sets == ["a"]
    assert "cut into other rows" in comparison.notes[0]
    file = Path("backwards/curriculum.json")
    file.write_text(
        json.dumps({key: each for key, each in json.loads(file.read_text()).items() if key != "sets"})
    )
    [note] = load_runs(["forwards", "backwards"]).notes
    assert "An earlier release recorded 'backwards'" in note


def test_training_loss_and_learning_rate_are_recorded_and_drawn():
    class Losses(Callback):
        seen = ()

        def on_before_backward(self, trainer, module, loss):
            self.seen += (loss.item(),)

    recorder, losses = Recorder(), Losses()
    history = fit("forwards", callbacks=[recorder, losses], accumulate_grad_batches=2)
    whole = {n: pytest.approx(sum(losses.seen[2 * n - 2 : 2 * n])) for n in (2, 4)}
    assert history.training == [(n, 64 * n, whole[n], recorder.rates[n - 1]) for n in (2, 4)]
    figure = draw(load_runs(["forwards"]), ["lr", "loss"])
    assert titles(figure) == ["Training loss", "Learning rate"]
    assert figure.axes[1].lines[-1].get_ydata().tolist() == [recorder.rates[1], recorder.rates[3]]


@pytest.mark.parametrize(
    ("name", "opening"), [("f.svg", b"<?xml"), ("f.PDF", b"%PDF"), ("f.png", b"\x89PNG")]
)
def test_the_figure_alone_with_chosen_panels(name, opening):
    fit("forwards")
    main(["forwards", "--output", f"out/{name}", "--panels", "validation, LR"])
    [file] = Path("out").iterdir()
    assert file.read_bytes().startswith(opening)
    if name == "f.svg":
        assert ("Learning rate" in file.read_text(), "Training loss" in file.read_text()) == (True, False)
    with pytest.raises(ConfigError, match="`panels`"):
        report(["forwards"], panels=["lost"])
