"""The benchmarks' own checks and plumbing. Nothing here is timed, and nothing needs a peer."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import jobs, run
from benchmarks.bench import Bench
from benchmarks.contenders import bare, common, ours, training
from benchmarks.environments import link_packages
from benchmarks.results import Result, Target, interleave, require_same_ids, targets_table
from benchmarks.text import Inputs, read_documents
from benchmarks.worker import BenchmarkError, Workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


@pytest.fixture
def prose(tmp_path):
    folder = tmp_path / "prose"
    folder.mkdir()
    for file in range(4):
        own = [
            f"Café {file}, line {line}, has {line * 7919 + file} words to its name." for line in range(900)
        ]
        (folder / f"{file}.txt").write_text("\n\n".join(["A licence.", "<|endoftext|>", *own]), "utf-8")
    return folder


@pytest.fixture
def inputs(prose, tmp_path):
    return Inputs(read_documents([prose], 10**9), tmp_path / "inputs", parts=2)


class InProcess:
    """Stands in for the workers, and for a GPU's name."""

    def call(self, environment, function, **arguments):
        if function == "training.gpu_name":
            return "NVIDIA H100 PCIe"
        arguments = json.loads(json.dumps(arguments, default=os.fspath))
        module, name = function.split(".")
        return getattr({"training": training, "ours": ours}[module], name)(**arguments)


def test_no_paragraph_comes_twice_and_none_is_lost(prose):
    paragraphs = "\n\n".join(read_documents([prose, prose], 10**9)).split("\n\n")
    assert len(paragraphs) == len(set(paragraphs)) == 4 * 900 + 1
    assert 30_000 < sum(len(text.encode()) for text in read_documents([prose], 50_000)) <= 50_000


def test_the_parts_hold_every_document_once(inputs):
    lines = [line for part in inputs.parts for line in part.read_bytes().splitlines()]
    assert [json.loads(line)["text"] for line in lines] == inputs.documents


def test_the_digest_ignores_the_order_of_documents_and_nothing_else():
    def digest(*documents):
        return common.digest_of(np.array([id_ for ids in documents for id_ in (*ids, common.EOS_ID)]))

    assert digest([1, 2], [3]) == digest([3], [1, 2])
    others = [digest([2, 1], [3]), digest([1], [2, 3]), digest([1, 2]), digest([1, 2], [3], [3])]
    assert digest([1, 2], [3]) not in others
    with pytest.raises(BenchmarkError, match="same ids"):
        require_same_ids({"a": [{"digest": "1"}], "b": [{"digest": "1"}, {"digest": "2"}]})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x.int(), y.int()), "not int64"),
        (lambda x, y: (x, x), "shifted"),
        (lambda x, y: (2 * x, 2 * y), "not a window"),
        (lambda x, y: (x.flip(0), y.flip(0)), "not shuffled"),
    ],
)
def test_wrong_batches_are_refused(spoil, message):
    corpus = np.arange(32 * 513, dtype="<u2")
    rows = torch.from_numpy(corpus.astype(np.int64)).view(32, 513).flip(0)
    common.check_batches([(rows[:, :-1], rows[:, 1:])], corpus.tobytes())
    with pytest.raises(ValueError, match=message):
        common.check_batches([spoil(rows[:, :-1], rows[:, 1:])], corpus.tobytes())


def test_our_batches_and_the_bare_ones_pass_the_check(inputs, tmp_path):
    tokens, text = str(tmp_path / "tokens.bin"), ([str(part) for part in inputs.parts], "bytes")
    ours.store(*text, str(tmp_path / "plain"), tokens)
    samples = [
        bare.gather(tokens, 0),
        bare.like_nanogpt(tokens, 0),
        ours.batches(tokens, 0, *text, str(tmp_path / "plain")),
        ours.replayed_batches(tokens, 0, *text, str(tmp_path / "replay")),
    ]
    assert all(sample["million_tokens_per_second"] > 0 for sample in samples)


@pytest.mark.parametrize("job", ["train", "gpu"])
def test_both_training_loops_end_on_the_same_loss(job, inputs, tmp_path, monkeypatch):
    shape = {"vocab_size": 258, "layers": 1, "heads": 2, "width": 16}
    tiny = {"shape": shape, "rows": 2, "length": 16, "warmup": 1, "steps": 12}
    monkeypatch.setattr(jobs, "SHAKESPEARE", tiny)
    monkeypatch.setattr(jobs, "GPT2_SMALL", tiny | {"bf16": True})
    result = jobs.JOBS[job](Bench(inputs, InProcess(), tmp_path, repeats=1))
    [looped], [trained] = result.samples["Bare loop"], result.samples["Trainer"]
    assert trained["loss"] == pytest.approx(looped["loss"], rel=1e-4)
    assert 0 < trained["data_ms"] < trained["step_ms"]
    assert trained["of_bare"] == pytest.approx(100 * looped["step_ms"] / trained["step_ms"])
    assert ("MFU is of 756 TFLOP/s" in result.markdown()) == (job == "gpu")


def test_rounds_alternate_and_the_table_shows_medians():
    values = iter([1.0, 10.0, 20.0, 2.0, 9.0, 3000.0])
    samples = interleave(dict.fromkeys("ab", lambda: {"speed": next(values)}), repeats=3)
    targets = [Target("Fast", 5, "at least", 5), Target("Brief", 0.3, "under", 0.3, " s")]
    result = Result("Job", {"speed": "MB/s"}, samples, targets, "")
    assert "| a | 2.00 | 1.00 to 9.00 |\n| b | 20.0 | 10.0 to 3,000 |" in result.markdown()
    assert targets_table([result]).splitlines()[2:] == [
        "| Fast | 5.00x | at least 5x | met |",
        "| Brief | 0.300 s | under 0.3 s | **missed** |",
    ]


def test_a_worker_reports_a_failure_and_carries_on(tmp_path):
    with closing(Workers(lambda name: Path(sys.executable), tmp_path)) as workers:
        with pytest.raises(BenchmarkError, match=r"(?s)here\.log.*AttributeError"):
            workers.call("here", "common.digest_of", tokens="no array")
        assert workers.call("here", "common.versions")["numpy"] == np.__version__


def test_linked_packages_bring_what_they_need_and_no_more(tmp_path):
    link_packages(["jinja2"], tmp_path / "linked")
    script = "import jinja2, markupsafe, importlib.util as util; print(util.find_spec('numpy'))"
    assert subprocess.check_output([sys.executable, "-Sc", script], cwd=tmp_path / "linked") == b"None\n"


def test_the_command_reports_a_failed_job_and_runs_the_rest(prose, tmp_path, monkeypatch, capsys):
    def fails(bench):
        raise BenchmarkError("wrong ids")

    def counts(bench):
        return Result("Count", {"n": "Documents"}, {"Ours": [{"n": len(bench.inputs.documents)}]}, [], "")

    monkeypatch.setattr(run, "JOBS", {"fails": fails, "counts": counts})
    assert run.main(["--text", str(prose), "--work", str(tmp_path)]) == 1
    record, printed = json.loads((tmp_path / "results.json").read_text()), capsys.readouterr().out
    assert record["failed"] == {"fails": "wrong ids"}
    assert record["jobs"]["counts"]["samples"] == {"Ours": [{"n": record["text"]["documents"]}]}
    assert all(part in printed for part in ("`fails` failed", "A trial only", "## Count", "| CPU |"))


def test_every_kind_of_batch_is_timed_against_the_plain_one(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "BATCH_SECONDS", 0)
    bench = Bench(inputs, InProcess(), tmp_path, repeats=1)
    bench.tokenizer = "bytes"
    result = jobs.kinds(bench)
    assert result.samples["Plain"][0]["of_plain"] == 1
    assert len(result.targets) == 7 and all(target.value > 0 for target in result.targets)
