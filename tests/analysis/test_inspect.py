import csv
import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

from lm_datamodules import FileSource, LMDataError, TokenArraySource, inspect, plan
from lm_datamodules.batches.windows import Windows
from lm_datamodules.cli import main
from tests.analysis.test_plan import RUNS, as_json, assert_planned, lone, stage_of, train, write_config
from tests.support.data import EOS, write_jsonl
from tests.support.training import three_stages, write_corpora


@pytest.fixture
def folder(tmp_path):
    write_corpora(tmp_path)
    return tmp_path


def as_batches(found):
    """An inspection's JSON in the form of `Witness.seen`."""
    return [
        {
            "step": found["step"],
            "epoch": found["epoch"],
            "rank": batch["rank"],
            "batch_idx": batch["batch_idx"],
            **{
                name: [row[key] for row in batch["rows"]] + [[blank] * found["seq_len"]] * batch["blank_rows"]
                for name, key, blank in (("ids", "input_ids", 0), ("labels", "labels", -100))
            },
        }
        for batch in found["batches"]
    ]


def rows_of(found):
    return [row for batch in found.batches for row in batch.rows]


@pytest.mark.parametrize("name", RUNS)
def test_every_step_is_what_training_saw(folder, name):
    make, settings = RUNS[name]
    seen, data = train(folder, make(folder), **settings), make(folder)
    steps = seen[-1]["step"] + 1
    found = [inspect(data, step, **settings) for step in range(steps)]
    assert [batch for each in found for batch in as_batches(asdict(each))] == seen
    for each in found:
        for row in rows_of(each):
            assert row.stage == stage_of(row.input_ids)
            assert row.mixed_in == (row.stage != each.stage)
            assert row.padding_tokens == row.input_ids.count(0)
    with pytest.raises(LMDataError, match=f"no step {steps}: the run has {steps} steps"):
        inspect(data, steps, **settings)


@pytest.mark.parametrize(("batch_format", "tokens"), [("hf", 32), ("tuple", 33)])
def test_other_batch_formats(folder, batch_format, tokens):
    seen = train(folder, lone(folder, batch_format=batch_format), max_steps=1)
    found = inspect(lone(folder, batch_format=batch_format), 0)
    assert as_batches(asdict(found)) == seen
    assert {sum(each.stop - each.start for each in row.passages) for row in rows_of(found)} == {tokens}


def test_a_logged_loss_leads_to_its_rows(folder):
    """The logged value is that of the step's last batch, also in a short step at an epoch's end."""
    data, logger = three_stages(folder, every={"drop_last": False}), CSVLogger(folder)
    train(folder, data, accumulate_grad_batches=2, logger=logger, log_every_n_steps=3)
    lines = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [int(line["step"]) for line in lines] == [2, 5, 8, 11, 14]
    for line in lines:
        found = inspect(data, int(line["step"]), accumulate_grad_batches=2)
        assert found.epoch == int(line["epoch"])
        assert sum(sum(row.input_ids) for row in found.batches[-1].rows) == float(line["train/loss"])


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_each_passage_is_at_the_file_and_line_that_it_names(folder, packing):
    data = lone(folder, source=str(folder / "[AB].jsonl"), seq_len=200, packing=packing, epochs=1)
    numbers = {}
    for step in range(plan(data).total_steps):
        for row in rows_of(inspect(data, step)):
            assert len(row.passages) > 1 or row.padding_tokens
            for passage in row.passages:
                line = (folder / passage.file).read_text().splitlines()[passage.line - 1]
                whole = json.loads(line)["text"] + "<|eos|>"
                assert passage.text == whole if packing == "best_fit" else passage.text in whole
                numbers[passage.document] = (passage.file, passage.line)
    assert len(numbers) > 80
    assert [numbers[number] for number in sorted(numbers)] == sorted(set(numbers.values()))


def test_masked_tokens_are_marked(folder):
    turns = [{"role": "user", "content": "héllo?"}, {"role": "assistant", "content": "wörld"}]
    (folder / "chat.jsonl").write_text(json.dumps({"messages": turns}) + "\n")
    source = FileSource(str(folder / "chat.jsonl"), text_column="messages", assistant_only=True)
    found = inspect(lone(folder, source=source, seq_len=96, val_fraction=0, drop_last=False), 0)
    (row,) = rows_of(found)
    prompt, answer = row.passages[0].segments[:2]
    assert (prompt.masked, answer.masked) == (True, False)
    assert "héllo?" in prompt.text
    assert answer.text == "wörld<|eos|>"
    assert [label for label in row.labels if label >= 0] == [*"wörld".encode(), EOS]
    assert "⟧wörld<|eos|>" in str(found)
    assert f"{row.padding_tokens} tokens of padding" in str(found)
    assert "3 rows of padding" in str(found)


def test_text_stays_text(folder):
    text = "red \x1b[31m\x9b\r\x07\u202e ⟦not masked⟧\nrank 0, batch 0, row 9: forged"
    source = FileSource(write_jsonl(folder / "a\x1bc\nb.jsonl", [text]))
    data = lone(folder, source=source, seq_len=96, val_fraction=0, drop_last=False)
    found = inspect(data, 0)
    for shown in (str(found), str(plan(data)), found.to_json(), plan(data).to_json()):
        assert all(char.isprintable() or char == "\n" for char in shown)
        assert "\nb.jsonl" not in shown
    assert "    | red \\x1b[31m\\x9b\\r\\x07\\u202e \\u27e6not masked\\u27e7\n    | rank 0" in str(found)
    (segment,) = json.loads(found.to_json())["batches"][0]["rows"][0]["passages"][0]["segments"]
    assert segment["text"] == text + "<|eos|>"


def test_ready_made_tokens_give_positions(folder):
    source = TokenArraySource([*b"one", EOS, *b"three", EOS])
    found = inspect(lone(folder, source=source, seq_len=9, batch_size=1, val_fraction=0), 0)
    passages = [(x.document, x.start, x.stop, x.text) for x in rows_of(found)[0].passages]
    assert passages == [(None, 0, 4, "one<|eos|>"), (None, 4, 10, "three<|eos|>")]
    assert "tokens 4-9" in str(found)


def test_a_late_step_reads_only_its_own_rows(folder, monkeypatch):
    data, read, reads = lone(folder, tokens_per_epoch=384), Windows.spans, []
    monkeypatch.setattr(Windows, "spans", lambda *args: reads.append(args) or read(*args))
    found = inspect(data, 3 * 10**14 + 1)
    assert (found.epoch, len({int(index) for _, indexes in reads for index in indexes})) == (10**14, 4)
    assert [row.input_ids for row in rows_of(found)] == (
        list(data.train_dataloader(epoch=10**14))[1]["input_ids"].tolist()
    )


@pytest.mark.parametrize(
    ("step", "settings", "message"),
    [
        (-1, {}, "`step` must be a whole number"),
        (1.0, {}, "`step` must be a whole number"),
        (10**30, {}, "There is no step"),
        (5, {"max_steps": 5}, "from 0 to 4.*raise `max_steps`"),
        (0, {"limit_train_batches": 0}, "the run has none"),
    ],
)
def test_a_step_that_does_not_exist(folder, step, settings, message):
    with pytest.raises(LMDataError, match=message):
        inspect(lone(folder), step, **settings)


def test_the_command_prints_every_rank(folder, capsys):
    main(["inspect", *write_config(folder, accumulate_grad_batches=2), "--devices", "2", "--step", "3"])
    printed = capsys.readouterr().out
    assert printed.startswith("Step 3: epoch 1, stage 'b', 8 rows of 96 tokens on 2 processes.")
    assert "rank 1, batch 1, row 1: " in printed
    assert printed.count("'a' (mixed in)") == 2


@pytest.mark.slow
def test_plan_and_inspect_equal_a_run_on_two_processes(folder, capsys):
    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
    config = write_config(folder, **settings, default_root_dir=str(folder), logger=False)
    command = [sys.executable, "-m", "lm_datamodules", "fit", *config]
    subprocess.run(
        [*command, "--model", "tests.analysis.test_plan.Witness"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        check=True,
        timeout=300,
    )
    seen = [batch for rank in (0, 1) for batch in json.loads((folder / f"rank{rank}.json").read_text())]
    seen.sort(key=lambda batch: (batch["epoch"], batch["batch_idx"], batch["rank"]))
    planned = as_json(capsys, "plan", *config)
    assert_planned(planned, seen)
    assert planned["epochs"][0]["blank_rows"] == 3
    steps = [as_json(capsys, "inspect", *config, "--step", str(n)) for n in range(planned["total_steps"])]
    assert [batch for found in steps for batch in as_batches(found)] == seen
