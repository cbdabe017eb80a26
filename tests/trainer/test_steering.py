"""`set_mix`, `end_stage` and `skip`, and a stage's own rules."""

import csv
import json
import logging
from collections import Counter
from functools import partial
from itertools import chain, islice

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lm_datamodules import Corpus, LMDataError, LMDataWarning, RandomTokenSource, inspect, plan, report
from lm_datamodules.analysis.report.figure import draw
from lm_datamodules.analysis.report.runs import load_runs
from lm_datamodules.sampling.budget import Signal, next_shares
from tests.support import numbered
from tests.support.data import letter_of, ready, stage
from tests.support.numbered import corpus, curriculum, name_of
from tests.support.reading import lines_run
from tests.support.steering import Script, plain_steps
from tests.support.training import Recorder, recipe, three_stages, tiny_gpt, trainer, write_corpora

LONG = {"a": {"tokens_per_epoch": 480}, "b": {"tokens_per_epoch": 640}, "c": {"tokens_per_epoch": 800}}


@pytest.fixture
def fit(tmp_path):
    write_corpora(tmp_path)

    def run(data=(), *callbacks, model=None, checkpoint=None, **settings):
        """By default, stages of 20, 2 x 20 and 20 steps."""
        if isinstance(data, dict | tuple):
            data = dict(data)
            data = three_stages(
                tmp_path, **data | {name: own | data.get(name, {}) for name, own in LONG.items()}
            )
        recorder = Recorder()
        recorder.trainer, recorder.data = (
            trainer(tmp_path, callbacks=[recorder, *callbacks], **settings),
            data,
        )
        recorder.trainer.fit(model or tiny_gpt(), data, ckpt_path=checkpoint)
        return recorder

    return run


def ends(run):
    return [(end.stage, end.step) for end in run.data.history.stage_ends()]


def letters(run, steps):
    return Counter(letter_of(row) for step in steps for row in run.steps[step])


def logged(folder):
    return list(csv.DictReader(next(folder.rglob("metrics.csv")).read_text().splitlines()))


def mixing(tokens=4000, **settings):
    corpora = [corpus(name, tokens=4001, **settings.pop(name, {})) for name in "abc"]
    return ready(
        curriculum(numbered.stage("s", mix={"a": 1}, tokens_per_epoch=tokens, **settings), corpora=corpora)
    )


class TestCalls:
    def test_a_new_mix_holds_from_the_next_step_to_the_stages_end(self, fit, caplog):
        plain = fit()
        with caplog.at_level(logging.INFO, "lm_datamodules"):
            run = fit((), Script({30: [("set_mix", {"c": np.float32(0.5)})]}))
        assert [run.steps[n] for n in range(30)] == [plain.steps[n] for n in range(30)]
        assert all(letters(run, [n]) == {"B": 1, "C": 1} for n in range(30, 60))
        assert letters(run, range(60, 80)) == letters(plain, range(60, 80))
        assert "Step 30: stage 'b' mixes c 0.5 (called by act)" in caplog.text
        assert run.data.history.stages[1].slices == [{"b": 240, "a": 80}, {"b": 480, "a": 0, "c": 480}]

    def test_a_skip_serves_the_steps_after_it_also_in_a_warm_up_and_across_stages(self, fit, tmp_path):
        with pytest.warns(LMDataWarning, match="max_passes"):
            plain = list(fit(recipe(tmp_path)).steps.values())
            run = fit(recipe(tmp_path), Script({1: [("skip", 2)], 5: [("skip", 5)], 11: [("skip", 99)]}))
        assert list(run.steps.values()) == plain[:1] + plain[3:7] + plain[12:18]
        assert ends(run) == [("stable", 5), ("decay", 11)] and run.data.history.finished

    @pytest.mark.parametrize("interval", [1.0, 5])
    def test_an_ended_stage_is_validated_once_and_forgets_from_there(self, fit, interval):
        run = fit((), Script({5: [("end_stage",)], 12: [("end_stage",)]}), val_check_interval=interval)
        history = run.data.history
        assert ends(run) == [("a", 5), ("b", 12), ("c", 32)] and len(set(run.validated)) == len(run.validated)
        a, _, last = history.stage_ends()
        assert last.sets["a"]["forgetting"] == last.sets["a"]["loss"] - a.sets["a"]["loss"]
        assert (len(run.steps), run.data.total_steps, history.finished) == (32, 32, True)

    @pytest.mark.parametrize(("batch", "expected"), [(0, 40), (7, 47)])
    def test_a_module_that_returns_minus_one_ends_its_stage(self, fit, batch, expected):
        model = tiny_gpt()
        model.on_train_batch_start = lambda _, index: (
            -1 if (model.current_epoch, index) == (2, batch) else None
        )
        run = fit((), model=model)
        assert ends(run) == [("a", 20), ("b", expected), ("c", expected + 20)]
        assert "forgetting" in run.data.history.validations[-1].sets["b"]

    def test_a_stage_that_ends_before_its_first_step_still_has_its_row(self, fit):
        class EndAtOnce(Callback):
            def on_train_epoch_start(self, trainer, module):
                if trainer.datamodule.progress.stage != "c":
                    trainer.datamodule.end_stage()

        assert ends(fit((), EndAtOnce())) == [("a", 0), ("b", 0), ("c", 20)]

    def test_calls_at_a_stages_end_leave_the_next_alone(self, fit):
        class Late(Callback):
            def on_train_epoch_end(self, trainer, module):
                if trainer.current_epoch == 0:
                    trainer.datamodule.set_mix({"c": 0.5})
                    trainer.datamodule.end_stage()

        run = fit((), Late(), Script({20: [("set_mix", {"c": 0.5}), ("end_stage",)]}))
        assert run.steps == fit().steps and not run.data.history.decisions

    def test_a_lone_stage_skips_and_ends_in_any_epoch(self, fit, tmp_path):
        def lone():
            return stage(source=str(tmp_path / "A.jsonl"), tokens_per_epoch=256, val_fraction=0.1)

        plain = list(fit(lone(), max_steps=30).steps.values())
        run = fit(lone(), Script({6: [("skip", 7)], 14: [("end_stage",)]}), max_steps=30)
        assert list(run.steps.values()) == plain[:6] + plain[13:21] and ends(run) == [("a", 14)]
        run.trainer.save_checkpoint(tmp_path / "end.ckpt", weights_only=False)
        assert plan(lone(), ckpt_path=tmp_path / "end.ckpt").total_steps == 14
        assert not fit(lone(), checkpoint=tmp_path / "end.ckpt", max_steps=30).steps

    def test_a_shortened_epoch_is_still_validated_and_steps_its_scheduler(self, fit):
        model = tiny_gpt()

        def configure():
            optimizer = torch.optim.SGD(model.parameters(), 1.0)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)]

        model.configure_optimizers = configure
        run = fit((), Script({5: [("end_stage",)], 6: [("skip", 10)]}), model=model)
        assert run.validated == [5, 15, 35, 55]
        assert [run.rates[n] for n in (4, 5, 14, 15)] == pytest.approx([1, 0.1, 0.1, 0.01])

    def test_mistakes_are_named_and_change_nothing(self):
        data = mixing(b={"max_passes": 0.1})
        for mix, message in [
            ({"aa": 1}, "Did you mean `a`"),
            ({"a": -1}, "weight of 0 or more"),
            ({"a": float("nan")}, "weight of 0 or more"),
            ({}, "needs a corpus"),
            (0.3, "give each name its share"),
            ({"b": 1}, "`max_passes`"),
        ]:
            with pytest.raises(LMDataError, match=message):
                data.set_mix(mix)
        with pytest.raises(LMDataError, match="`steps` must be"):
            data.skip(-1)
        assert data.state.plan.decisions == () and numbered.targets(
            data.train_dataloader()
        ) == numbered.served(mixing())
        with pytest.raises(LMDataError, match="no run to steer"):
            data.stages[0].end_stage()

    @pytest.mark.parametrize("setting", ["mix", "replay_ratio"])
    def test_setting_a_stages_share_names_set_mix(self, tmp_path, setting):
        with pytest.raises(LMDataError, match="`set_mix`"):
            setattr(three_stages(tmp_path).stages[1], setting, 0.5)

    def test_a_decision_that_a_checkpoint_has_just_missed_is_warned_of(self, fit, tmp_path, recwarn):
        model, saver = tiny_gpt(), ModelCheckpoint(tmp_path, every_n_train_steps=1)
        fit((), Script({1: [("skip", 1)], 2: [("skip", 1)]}), saver, max_steps=3)
        assert not [each for each in recwarn if "would miss" in str(each.message)]
        model.on_train_batch_end = lambda *_: model.trainer.datamodule.skip(1)
        with pytest.warns(LMDataWarning, match="a resume from that one would miss"):
            fit((), ModelCheckpoint(tmp_path, every_n_train_steps=1), model=model, max_steps=1)

    def test_a_fit_warns_of_decisions_made_before_it(self, fit, tmp_path):
        data = ready(three_stages(tmp_path))
        data.skip(1)
        with pytest.warns(LMDataWarning, match="made before `fit`"):
            fit(data, max_steps=1)


class TestPlainLoops:
    def test_a_ramp_runs_over_the_rest_of_the_stage(self):
        served = [
            rows[0]
            for rows, _ in plain_steps(mixing(epochs=2), {200: [("set_mix", {"a": [1, 0], "b": [0, 1]})]})
        ]
        quarters = [sum(name_of(row) == "b" for row in served[at : at + 200]) for at in range(0, 800, 200)]
        assert quarters == pytest.approx([0, 33, 100, 167], abs=2)

    def test_a_small_share_is_served_however_often_the_mix_is_set(self):
        steps = plain_steps(mixing(), lambda step, _: [("set_mix", {"a": 98, "b": 2})])
        assert sum(name_of(rows[0]) == "b" for rows, _ in steps) == pytest.approx(8, abs=1)

    def test_a_cap_holds_under_a_new_mix_and_says_so(self):
        with pytest.warns(LMDataWarning, match="'b' gets less than its new share"):
            steps = list(plain_steps(mixing(b={"max_passes": 0.1}), {5: [("set_mix", {"a": 1, "b": 1})]}))
        assert Counter(name_of(rows[0]) for rows, _ in steps) == {"a": 360, "b": 40}

    def test_a_packed_corpus_that_no_stage_names_can_be_mixed_in(self):
        steps = plain_steps(mixing(100, b={"packing": "best_fit"}), {5: [("set_mix", {"b": 1})]})
        assert [name_of(rows[0]) for rows, _ in steps] == list("aaaaabbbbb")

    @pytest.mark.parametrize("epoch", [0, 1])
    def test_asking_for_another_loader_in_the_loop_does_not_move_a_decision(self, epoch):
        data, calls = mixing(epochs=2), {200: [("set_mix", {"a": 1, "b": 3})]}

        def after_asking(step, loader):
            if step in calls:
                assert len(data.train_dataloader(epoch=epoch)) == 400
            return calls.get(step, ())

        served = [rows for rows, _ in plain_steps(data, after_asking)]
        assert served == [rows for rows, _ in plain_steps(mixing(epochs=2), calls)]

    @pytest.mark.parametrize("steps", [1, 400])
    def test_a_loop_that_leaves_an_epoch_decides_for_the_next_loader(self, steps):
        data = mixing(epochs=2)
        batches = iter(data.train_dataloader(epoch=0))
        assert len(list(islice(batches, steps))) == steps
        if steps == 1:
            del batches  # As a `break` does.
        loader = data.train_dataloader(epoch=1)
        data.skip(3)
        assert len(list(loader)) == 397 and [each.epoch for each in data.state.plan.decisions] == [1]

    def test_a_rule_says_that_it_needs_a_trainer(self):
        with pytest.warns(LMDataWarning, match="do nothing in a plain loop"):
            mixing(end_on_plateau=2).train_dataloader()

    @pytest.mark.slow
    def test_ten_thousand_decisions_slow_neither_batches_nor_saves(self):
        corpora = [
            Corpus(name=name, source=RandomTokenSource(tokens=10**6, seed=len(name))) for name in ("a", "bb")
        ]
        data = ready(
            curriculum(numbered.stage("s", mix={"a": 1, "bb": 1}, tokens_per_epoch="1M"), corpora=corpora)
        )
        loader = data.train_dataloader()
        batches = iter(loader)

        def lines():
            return lines_run(lambda: (list(islice(batches, 20_000)), loader.state_dict()))

        lines()  # The first batches open the stores.
        before = lines()
        for number in range(10_000):
            data.set_mix({"a": 1, "bb": 1 + number % 7})
            if number % 50 == 0:
                next(batches)
        assert lines() < 1.5 * before

    def test_a_decision_costs_little_more_in_a_stage_of_many_epochs_and_adds_as_little_to_a_resume(self):
        def lines(epochs):
            def data():
                stage = numbered.stage("s", mix={"a": 1, "b": 1}, tokens_per_epoch=1000, epochs=epochs)
                return ready(curriculum(stage, corpora=[numbered.corpus("a"), numbered.corpus("b")]))

            def steer():
                for number, _ in enumerate(islice(loader, 20)):
                    steered.set_mix({"a": 1, "b": 2 + number})

            steered = data()
            loader = steered.train_dataloader(epoch=0)
            steered.set_mix({"a": 1, "b": 1})
            after_one = loader.state_dict()
            deciding = lines_run(steer)
            resumes = [
                lines_run(partial(data().train_dataloader(epoch=0).load_state_dict, state))
                for state in (after_one, loader.state_dict())
            ]
            return np.array([deciding, resumes[1] - resumes[0]])

        assert (lines(1000) < 3 * lines(10)).all()


class TestRules:
    def test_a_plateau_ends_the_stage(self, fit):
        run = fit({"b": {"end_on_plateau": 2}}, model=tiny_gpt(learning_rate=0.0), val_check_interval=4)
        assert ends(run) == [("a", 20), ("b", 32), ("c", 52)]
        assert "no gain" in run.data.history.decisions[0].reason
        assert ends(fit({"a": {"end_on_plateau": 2}}, val_check_interval=4))[0] == ("a", 20)
        assert ends(fit({"a": {"end_on_plateau": 2, "plateau_delta": 5}}, val_check_interval=4))[0] == (
            "a",
            12,
        )

    def test_shares_follow_forgetting(self, fit):
        loose = fit({"b": {"max_forgetting": 5}}, val_check_interval=4)
        shares = [each.mix["a"] for each in loose.data.history.decisions]
        assert shares == sorted(shares, reverse=True) and shares[-1] == 0.005
        with pytest.warns(LMDataWarning, match="at its `max_replay` of 0.1, and 'a' still forgets"):
            tight = {"max_forgetting": 0, "max_replay": 0.1, "replay_ratio": 0.025}
            run = fit({"b": tight}, val_check_interval=2, model=tiny_gpt(learning_rate=0.03))
        assert max(each.mix["a"] for each in run.data.history.decisions) == 0.1

    @pytest.mark.parametrize("validations", [4, 16, 200])
    def test_the_rule_settles_however_often_it_acts(self, validations):
        """The loss follows a share as on the demo: 0.1 nats for a factor of e, in 1/16 of the stage."""
        share, forgetting, path = 0.05, 0.0, []
        for _ in range(validations):
            change = (-0.15 - 0.1 * np.log(share) - forgetting) * (1 - np.exp(-16 / validations))
            forgetting += change
            share = next_shares({"a": Signal(share, forgetting, change)}, 0.05, 0.5, 1 / validations)["a"]
            path.append(forgetting)
        assert path[validations * 3 // 4 :] == pytest.approx([0.05] * (validations // 4), abs=0.01)

    def test_validate_first_is_the_baseline_of_what_the_model_knew(self, fit, tmp_path):
        def data(**shared):
            every = {"mix": {"a": 9, "c": 1}, "max_forgetting": 0.1, "tokens_per_epoch": 320}
            made = recipe(tmp_path)
            return type(made)(
                corpora=list(made.corpora), stages=[numbered.stage("s", **every)], tokenizer="bytes", **shared
            )

        with pytest.raises(LMDataError, match="`validate_first`"):
            fit(data(), val_check_interval=8)
        run = fit(data(validate_first=True), val_check_interval=8, num_sanity_val_steps=1)
        first, second, *_ = run.data.history.validations
        assert (first.step, first.tokens, run.validated[:2]) == (0, 0, [0, 8])
        assert second.sets["c"]["forgetting"] == second.sets["c"]["loss"] - first.sets["c"]["loss"]
        assert sum(run.data.history.decisions[0].mix.values()) == pytest.approx(1)

    def test_a_rule_that_could_never_act_is_refused_before_the_first_step(self, fit):
        class Bare(LightningModule):
            def training_step(self, batch):
                raise AssertionError

            def validation_step(self, batch, index, loader):
                raise AssertionError

            def configure_optimizers(self):
                return torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)

        often, budget = {"val_check_interval": 4}, {"c": {"max_forgetting": 0.1}}
        for data, settings, message in [
            (budget, {}, "Stage 'c': .* validations inside the stage"),
            (budget, often | {"limit_val_batches": 0}, "validations inside the stage"),
            (budget, often | {"model": Bare()}, "CurriculumMetrics"),
            (budget | {"every": {"val_fraction": 0}}, often, "needs a validation set"),
            ({"c": {"max_forgetting": 0.1, "max_replay": 0.2}}, often, "start at 0.3, above"),
            ({"c": {"end_on_plateau": 1, "val_fraction": 0}}, often, "watches the validation loss of 'c'"),
            ({"a": {"max_forgetting": 0.1}}, often, "needs one fixed share"),
            ({"c": {"max_replay": 0.4}}, often, "does nothing without `max_forgetting`"),
        ]:
            with pytest.raises(LMDataError, match=message):
                fit(data, **settings)


class TestVisible:
    def test_corpus_ids_name_each_rows_corpus(self, tmp_path):
        write_corpora(tmp_path)
        with pytest.warns(LMDataWarning, match="max_passes"):
            data = ready(recipe(tmp_path, corpus_ids=True))
        for batch in chain(data.train_dataloader(epoch=0), *data.val_dataloader().values()):
            names = [data.corpus_names[index] for index in batch["corpus_ids"].tolist()]
            for name, row in zip(names, batch["input_ids"].tolist(), strict=True):
                assert {chr(token) for token in row if 65 <= token <= 90} <= {name.upper()}
        with pytest.raises(LMDataError, match="no place for `corpus_ids`"):
            recipe(tmp_path, corpus_ids=True, batch_format="tuple")

    def test_shares_and_each_corpus_loss_are_logged(self, fit, tmp_path):
        calls = Script({30: [("set_mix", {"a": 0.5})], 35: [("set_mix", {})]})
        fit({"corpus_ids": True}, calls, logger=CSVLogger(tmp_path), log_every_n_steps=1, max_steps=40)
        steps = {int(each["step"]): each for each in logged(tmp_path) if each["train/loss"]}
        assert [float(steps[n]["mix/a"]) for n in (19, 20, 29, 30, 35)] == [1, 0.25, 0.25, 0.5, 0]
        a, b, both = (float(steps[32][f"train/{key}loss"]) for key in ("a/", "b/", ""))
        assert a != b and (a + b) / 2 == pytest.approx(both)
        assert steps[36]["train/a/loss"] == ""

    def test_plan_and_inspect_say_what_they_cannot_know(self, fit, tmp_path):
        rules = {"a": {"end_on_plateau": 1, "plateau_delta": 9}, "b": {"max_forgetting": 5}}
        run = fit(rules, val_check_interval=2)
        fresh = three_stages(tmp_path, **{name: own | rules.get(name, {}) for name, own in LONG.items()})
        assert "Bound: Stage 'a' may end early" in str(plan(fresh)) and "640 tokens" in plan(fresh).bounds[1]
        with pytest.warns(LMDataWarning, match="--ckpt_path"):
            inspect(fresh, 30)
        run.trainer.save_checkpoint(tmp_path / "end.ckpt", weights_only=False)
        planned = plan(fresh, ckpt_path=tmp_path / "end.ckpt")
        assert (planned.total_steps, planned.bounds, plan(fresh).total_steps) == (64, [], 80)
        assert "stage 'a' ends" in str(planned) and json.loads(planned.to_json())["decisions"][0]["step"] == 4

    def test_the_report_marks_decisions(self, fit, tmp_path):
        class Decide(Script):
            def make(self, trainer, step):
                if step == 30:
                    trainer.datamodule.set_mix({"a": 0.5}, reason="<b>mine</b>")

        fit((), Decide({}), val_check_interval=5)
        panels = draw(load_runs([tmp_path])).axes
        marks = [[line.get_xdata() for line in axes.lines if line.get_gid()] for axes in panels]
        assert len(marks) >= 6 and marks == [[[800]]] * len(marks)
        page = report([tmp_path], tmp_path / "report.html").read_text()
        assert "mixes a 0.5" in page and "&lt;b&gt;mine" in page
