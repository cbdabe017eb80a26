"""Real gloo jobs: the same global batches and figures on any number of ranks, and prompt failure."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import ExitStack

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from lm_datamodules import IterableSource, LMDataError
from tests.support.data import documents, ready, write_jsonl
from tests.support.ddp_job import AWKWARD, RankRecorder, collect, run_awkward
from tests.support.processes import finish, free_port, python, run_python
from tests.support.steering import Script
from tests.support.training import recipe, three_stages, tiny_gpt, trainer, write_corpora

JOB = ("-m", "tests.support.ddp_job")


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    write_corpora(tmp_path)
    monkeypatch.setenv("MASTER_PORT", str(free_port()))


@pytest.fixture
def alone(tmp_path):
    run_awkward(tmp_path)
    return collect(tmp_path)


def assert_same(many, one, ranks, tolerance=1e-6):
    assert many["ranks"] == ranks
    assert many["steps"] == one["steps"]
    assert many["history"]["stages"] == one["history"]["stages"]
    for ours, theirs in zip(many["history"]["validations"], one["history"]["validations"], strict=True):
        for name in "abc":
            assert ours["sets"][name] == pytest.approx(theirs["sets"][name], abs=tolerance, rel=tolerance)


def fit(folder, ranks, data, model=None, callbacks=(), checkpoint=None):
    os.environ["MASTER_PORT"] = str(free_port())
    strategy = "ddp_fork" if ranks > 1 else "auto"
    fitter = trainer(folder, callbacks=[RankRecorder(folder), *callbacks], devices=ranks, strategy=strategy)
    fitter.fit(model or tiny_gpt(), data, ckpt_path=checkpoint)
    return collect(folder)


@pytest.mark.parametrize("ranks", [2, 3])
def test_forked_ranks_match_one_process(tmp_path, alone, ranks):
    run_awkward(tmp_path, devices=ranks, strategy="ddp_fork")
    assert_same(collect(tmp_path), alone, ranks)


def test_two_ranks_learn_what_one_does(tmp_path):
    one = fit(tmp_path, 1, three_stages(tmp_path, batch_size=4))
    assert_same(fit(tmp_path, 2, three_stages(tmp_path, batch_size=2)), one, ranks=2, tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "torchrun"])
def test_every_launcher_matches_one_process(tmp_path, alone, launcher, ranks):
    settings = {"devices": ranks, "strategy": "ddp" if launcher == "torchrun" else launcher}
    start = torchrun(free_port(), f"--nproc-per-node={ranks}") if launcher == "torchrun" else ()
    run_python(*start, *JOB, tmp_path, json.dumps(settings))
    assert_same(collect(tmp_path), alone, ranks)


def torchrun(port, *options):
    return ("-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", *options)


@pytest.mark.slow
@pytest.mark.parametrize("caches", [("shared", "shared"), ("first", "second")], ids=["shared", "one-each"])
def test_two_nodes_match_one(tmp_path, alone, caches):
    port, settings = free_port(), json.dumps({"devices": 1, "num_nodes": 2, "strategy": "ddp"})
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                python(
                    *torchrun(port, "--nnodes=2", f"--node-rank={node}"),
                    *(*JOB, tmp_path, settings),
                    env={"LM_DATAMODULES_CACHE": str(tmp_path / cache)},
                )
            )
            for node, cache in enumerate(caches)
        ]
        for node in nodes:
            finish(node)
    assert_same(collect(tmp_path), alone, ranks=2)
    assert all(len(list((tmp_path / cache / "stores").iterdir())) == 6 for cache in caches)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads thread names from /proc")
@pytest.mark.parametrize("sigterm", [False, True], ids=["finished", "sigterm"])
def test_no_gloo_thread_is_left_to_abort_the_exit(tmp_path, sigterm):
    settings = {"devices": 2, "strategy": "ddp", "watch_threads": True, "sigterm": sigterm}
    command = *torchrun(free_port(), "--nproc-per-node=2"), *JOB, tmp_path, json.dumps(settings)
    output = run_python(*command, succeeds=not sigterm)
    assert "SIGABRT" not in output
    assert output.count("gloo threads in a user's exit handler: True") == 2, output
    assert output.count("gloo threads at exit: False") == 2, output
    assert (tmp_path / "rank0.json").exists() != sigterm


class SeedByRank(Callback):
    def on_fit_start(self, trainer, module):
        seed_everything(trainer.global_rank + 1000 * bool(trainer.ckpt_path), verbose=False)


class TestResume:
    def saver(self, folder):
        return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)

    def test_each_rank_gets_its_own_random_numbers_back(self, tmp_path):
        def run(*callbacks, **options):
            model, data = tiny_gpt(dropout=0.2), three_stages(tmp_path, batch_size=1)
            return fit(tmp_path, 2, data, model, [SeedByRank(), *callbacks], **options)

        whole = run(self.saver(tmp_path))
        for step in (5, 9):
            resumed = run(checkpoint=tmp_path / f"step={step}.ckpt")
            assert resumed["steps"] == {n: rows for n, rows in whole["steps"].items() if n >= step}
            assert (resumed["weights"], resumed["history"]) == (whole["weights"], whole["history"])

    @pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (2, 3)])
    def test_another_number_of_ranks_gets_the_same_global_batches(self, tmp_path, before, after):
        whole = fit(tmp_path, before, three_stages(tmp_path, 6 // before), callbacks=[self.saver(tmp_path)])
        resumed = fit(
            tmp_path, after, three_stages(tmp_path, 6 // after), checkpoint=tmp_path / "step=2.ckpt"
        )
        assert resumed["steps"] == {n: rows for n, rows in whole["steps"].items() if n >= 2}

    @pytest.mark.filterwarnings("ignore:.*max_passes")
    @pytest.mark.parametrize(("before", "after", "step"), [(2, 3, 1), (3, 2, 4)])
    def test_a_recipe_is_the_same_on_any_number_of_ranks(self, tmp_path, before, after, step):
        one = fit(tmp_path, 1, recipe(tmp_path, 6))
        many = fit(tmp_path, before, recipe(tmp_path, 6 // before), callbacks=[self.saver(tmp_path)])
        assert_same(many, one, before, tolerance=1e-3)
        resumed = fit(
            tmp_path, after, recipe(tmp_path, 6 // after), checkpoint=tmp_path / f"step={step}.ckpt"
        )
        assert resumed["steps"] == {n: rows for n, rows in one["steps"].items() if n >= step}
        assert resumed["history"]["stages"] == one["history"]["stages"]


class ByRank(IterableSource):
    def fingerprint(self):
        return os.environ.get("LOCAL_RANK", "0")


class TestFailure:
    def test_an_error_while_preparing_ends_every_rank_with_it(self, tmp_path):
        with (tmp_path / "B.jsonl").open("a") as file:
            file.write("{broken\n")
        with pytest.raises(Exception, match=r"Stage 'b': .*B\.jsonl, line 61"):
            fit(tmp_path, 2, three_stages(tmp_path))

    @pytest.mark.slow
    def test_an_error_on_one_rank_in_mid_run_ends_the_job_with_it(self, tmp_path):
        # `run_python` gives up long before gloo's own half hour.
        settings = json.dumps({"devices": 2, "strategy": "ddp", "lose_cache": True})
        assert "Can't map the tokens in" in run_python(*JOB, tmp_path, settings, succeeds=False)

    @pytest.mark.slow
    @pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
    def test_sigterm_to_a_spawned_rank_ends_the_parent_too(self, tmp_path, strategy):
        settings = json.dumps({"devices": 2, "strategy": strategy, "sigterm": True})
        assert "terminated with exit code 143" in run_python(*JOB, tmp_path, settings, succeeds=False)

    def test_ranks_that_would_see_different_data_stop_before_the_first_step(self, tmp_path, monkeypatch):
        def data():
            return three_stages(tmp_path, b={"source": ByRank(documents("B", 60), cache_key="b")})

        for rank in "10":
            monkeypatch.setenv("LOCAL_RANK", rank)
            data().prepare_data()
        monkeypatch.delenv("LOCAL_RANK")
        with pytest.raises(
            Exception, match=r"Ranks 0 and 1 would see different data.*stage 'b', the content"
        ):
            fit(tmp_path, 2, data())


@pytest.mark.slow
class TestCommandLine:
    def command(self, folder, source, *options):
        stage = {"name": "a", "source": source, "seq_len": 16, "batch_size": 2, "tokenizer": "bytes"}
        config = {
            "trainer": {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_steps": 6},
            "model": {"layers": 1, "width": 8},
            "data": {"class_path": "lm_datamodules.StageDataModule", "init_args": stage},
        }
        (folder / "run.yaml").write_text(json.dumps(config))
        return ("-m", "lm_datamodules", "fit", "--config", "run.yaml", *options)

    @pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
    def test_standard_input_reaches_every_rank(self, tmp_path, strategy):
        command = self.command(tmp_path, "-", "--trainer.strategy", strategy)
        with (tmp_path / "A.jsonl").open() as text:
            assert "Validation loss" in run_python(*command, cwd=tmp_path, stdin=text)

    def test_a_data_error_is_printed_without_a_traceback(self, tmp_path):
        (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{broken\n')
        output = run_python(*self.command(tmp_path, "bad.jsonl"), cwd=tmp_path, succeeds=False)
        assert "error: Stage 'a': bad.jsonl, line 2" in output
        assert "Traceback" not in output

    def test_sigterm_saves_a_checkpoint_that_resumes_exactly(self, tmp_path):
        # No saves at epoch ends: one at the signal's own step would stand in for the save under test.
        when = {"save_on_exception": True, "save_last": True, "every_n_epochs": 0}
        saver = {"class_path": "ModelCheckpoint", "init_args": when}
        write_jsonl(tmp_path / "long.jsonl", documents("A", 30))
        options = (
            "--trainer.max_steps=200",
            f"--trainer.callbacks+={json.dumps(saver)}",
            "--model.dropout=0.1",
        )
        command = self.command(tmp_path, "long.jsonl", *options)

        def last():
            newest = max(tmp_path.rglob("last.ckpt"), key=os.path.getmtime)
            return torch.load(newest, weights_only=True)

        run_python(*command, cwd=tmp_path)
        whole = last()
        shutil.rmtree(tmp_path / "lightning_logs")
        with python(*command, cwd=tmp_path) as job:
            while not list(tmp_path.rglob("curriculum.json")) and job.poll() is None:
                time.sleep(0.01)
            os.killpg(job.pid, signal.SIGTERM)  # As a scheduler does: every rank, each at its own moment.
            finish(job, succeeds=False)
        assert job.returncode == 143
        assert 0 < last()["global_step"] < 200
        run_python(*command, "--ckpt_path=last", cwd=tmp_path)
        assert all(
            torch.equal(weights, last()["state_dict"][name]) for name, weights in whole["state_dict"].items()
        )


def test_a_steered_run_resumes_on_any_number_of_ranks(tmp_path):
    def run(ranks, *callbacks, checkpoint=None):
        data = three_stages(tmp_path, **AWKWARD | {"corpus_ids": True})
        calls = {1: [("set_mix", {"c": 0.5})], 3: [("skip", 1)], 4: [("end_stage",)], 5: [("set_mix", {})]}
        return fit(
            tmp_path, ranks, data, tiny_gpt(learning_rate=0.0), [Script(calls), *callbacks], checkpoint
        )

    one = run(1)
    two = run(2, ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1))
    assert_same(two, one, 2)
    assert two["history"]["decisions"] == one["history"]["decisions"] != []
    for step in (2, 4):
        later = {number: rows for number, rows in one["steps"].items() if number >= step}
        assert_same(run(3, checkpoint=tmp_path / f"step={step}.ckpt"), one | {"steps": later}, 3)


@pytest.mark.parametrize(
    ("step", "call", "rank"),
    [(1, ("set_mix", {"b": 0.5}), 1), (1, ("end_stage",), 0), (2, ("skip", 99), 1), (1, None, 1)],
)
def test_ranks_that_decide_differently_stop(tmp_path, monkeypatch, step, call, rank):
    monkeypatch.setattr("lm_datamodules.trainer.ranks.DECISION_SECONDS", 1)
    model, data = tiny_gpt(), three_stages(tmp_path)
    if call is None:
        model.on_train_batch_start = lambda _, index: (
            -1 if (model.global_rank, index) == (rank, step) else None
        )
    with pytest.raises(Exception, match="The ranks have decided differently"):
        fit(tmp_path, 2, data, model, [Script({step: [call]} if call else {}, rank=rank)])


def steer_a_plain_loop(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    data = ready(three_stages(folder))
    data.set_mix({"b": 0.5}, reason=f"rank {rank}")
    with pytest.raises(LMDataError, match="decided differently"):
        data.skip(1 + rank)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def test_plain_loops_that_decide_differently_stop(tmp_path):
    assert (
        torch.multiprocessing.start_processes(steer_a_plain_loop, [tmp_path], 2, start_method="fork") is None
    )
