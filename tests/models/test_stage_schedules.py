"""A schedule for each stage, and no rate that a user can't have meant."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lm_models import LearningRateSchedule

from lm_datamodules import LMDataError, plan
from lm_datamodules.cli import main
from lm_datamodules.migrations.checkpoints import RATES_KEY
from tests.models.test_schedule import Bigram
from tests.support.data import stage
from tests.support.training import Recorder, three_stages, tiny_gpt, trainer
from tests.trainer.test_resume import Setup

# The stages of `three_stages` have 5, 14 and 9 steps.
OWN = {"learning_rate": 1e-3, "warmup_steps": 4, "schedule": "cosine", "final_lr_fraction": 0.5}
RECIPE = {
    "schedule": "wsd",
    "decay_stage": "b",
    "warmup_steps": 2,
    "final_lr_fraction": 0,
    "stage_schedules": {"c": OWN},
}
PLATEAU = {"end_on_plateau": 2, "plateau_delta": 9, "epochs": 4}


@pytest.fixture
def fit(tmp_path, data):
    """The rates of a fit, as fractions of the main peak. It leaves `end.ckpt`."""

    def run(model=(), stages=(), resume=False, cut=False, **settings):
        recorder = Recorder()
        own = three_stages(tmp_path, **dict(stages)) if isinstance(stages, dict | tuple) else stages
        if cut:
            own = type(own)(stages=own.stages[:2], tokenizer="bytes")
        fitter = trainer(tmp_path, callbacks=[recorder], **settings)
        fitter.fit(tiny_gpt(**dict(model)), own, ckpt_path=tmp_path / "end.ckpt" if resume else None)
        fitter.save_checkpoint(tmp_path / "end.ckpt", weights_only=False)
        run.data = own
        return [rate * 100 for rate in recorder.rates.values()]

    return run


def as_released(path):
    content = torch.load(path)
    del content[RATES_KEY]
    content["lm_datamodules"]["format"] = 3
    identity = content["lm_datamodules"]["identity"]
    identity["order"] = {"version": 2}
    for saved in identity["stages"].values():
        saved.pop("rows", None)  # Format 3 rounded the shares otherwise.
    torch.save(content, path)


class TestStageSchedules:
    def test_a_stable_phase_a_decay_to_0_and_a_new_warm_up_to_a_lower_peak(self, fit):
        rates = fit(RECIPE)
        assert rates[:19] == pytest.approx([0.5, 1, 1, 1, 1, *(n / 14 for n in range(13, -1, -1))])
        assert rates[19:23] == pytest.approx([0.025, 0.05, 0.075, 0.1])
        assert rates[23:] == pytest.approx([0.075 + 0.025 * np.cos(np.pi * n / 5) for n in range(1, 6)])

    def test_the_main_schedule_spans_the_other_stages_and_the_rest_is_inherited(self, fit):
        main_only = {"schedule": "wsd", "decay_fraction": 1.0, "warmup_steps": 0, "final_lr_fraction": 0.3}
        rates = fit(main_only | {"stage_schedules": {"b": {"learning_rate": 0.02}}})
        line = [1 - n / 20 for n in range(1, 15)]
        assert rates[:5] + rates[19:] == pytest.approx(line)
        assert rates[5:19] == pytest.approx([2 * rate for rate in line])

    def test_a_stages_own_fraction_replaces_inherited_steps(self, fit):
        rates = fit({"warmup_steps": 3, "stage_schedules": {"b": {"warmup_fraction": 0.5}}})
        assert rates[5:12] == pytest.approx([n / 7 for n in range(1, 8)])

    def test_a_decay_waits_for_the_warm_up_steps(self, fit):
        rates = fit({"schedule": "wsd", "warmup_steps": 20, "final_lr_fraction": 0})
        assert rates[19:] == pytest.approx([n / 8 for n in range(8, -1, -1)])

    @pytest.mark.parametrize("schedule", ["wsd", "cosine"])
    def test_a_run_of_one_step_gets_the_peak(self, fit, tmp_path, schedule):
        lone = stage(source=str(tmp_path / "A.jsonl"))
        assert fit({"schedule": schedule, "final_lr_fraction": 0}, lone, max_steps=1) == pytest.approx([1])

    def test_a_callback_keeps_the_groups_proportions(self, tmp_path, data):
        model = Bigram()
        schedule = LearningRateSchedule(stage_schedules={"c": {"learning_rate": 0.4}})
        trainer(tmp_path, callbacks=[schedule]).fit(model, data)
        assert [group["lr"] for group in model.trainer.optimizers[0].param_groups] == pytest.approx(
            [0.04, 0.01]
        )
        first, *_, last = plan(three_stages(tmp_path), model=schedule).rates
        assert (first.relative, last.relative, last.end) == (True, False, pytest.approx(0.04))

    def test_by_tokens_a_step_moves_the_rate_by_its_size(self, fit):
        line = {"schedule": "wsd", "decay_fraction": 1.0, "warmup_steps": 0, "final_lr_fraction": 0}
        tokens = np.cumsum([24] * 5 + [32] * 14 + [120] * 3)
        rates = fit(line | {"schedule_by": "tokens"}, {"c": {"batch_size": 6}})
        assert rates == pytest.approx(1 - tokens / tokens[-1])
        assert fit({"schedule_by": "tokens", "warmup_steps": 7})[6] == pytest.approx(1)

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"stage_schedules": {"C": {}}}, "`stage_schedules` names 'C'.*Did you mean `c`"),
            (
                {"stage_schedules": {"c": {"warmup_step": 1}}},
                "stage_schedules.c.*Did you mean `warmup_steps`",
            ),
            ({"stage_schedules": {"c": {"learning_rate": "high"}}}, "must be a number above 0"),
            ({"stage_schedules": {"c": {"decay_fraction": 0.5}}}, "need `schedule: wsd`"),
            ({"stage_schedules": {"c": 1e-4}}, "gives each stage its settings"),
            (RECIPE | {"decay_stage": "c"}, "both the `decay_stage` and in `stage_schedules`"),
            ({"warmup_steps": 28}, "the schedule has 28 step"),
            ({"warmup_steps": 10, "stage_schedules": {"c": {}}}, "stage 'c' has 9 step"),
            ({"warmup_steps": 0.1}, "whole number"),
            ({"schedule_by": "tokens", "schedule_steps": 9}, "can't go with"),
        ],
    )
    def test_mistakes(self, fit, settings, message):
        with pytest.raises(LMDataError, match=message):
            fit(settings)


class TestPlan:
    @pytest.mark.parametrize("settings", [RECIPE, {}, {"rewarm": True, "schedule_by": "tokens"}])
    def test_it_has_each_stages_start_peak_and_end(self, fit, tmp_path, settings):
        rates = np.array(fit(settings)) / 100
        planned = plan(three_stages(tmp_path), model=tiny_gpt(**settings)).rates
        for row, own in zip(planned, np.split(rates, [5, 19]), strict=True):
            assert (row.start, row.peak, row.end) == pytest.approx((own[0], own.max(), own[-1]))

    def test_from_a_checkpoint_it_has_the_rates_to_come(self, fit, tmp_path):
        fit(max_steps=22)
        longer = {"c": {"epochs": 5}, "accept_changes": True}
        (row,) = plan(
            three_stages(tmp_path, **longer), model=tiny_gpt(), ckpt_path=tmp_path / "end.ckpt"
        ).rates
        assert (row.first_step, row.start * 100) == (22, pytest.approx(fit((), longer, resume=True)[0]))

    def test_the_command(self, tmp_path, data, monkeypatch, capsys):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "path", list(sys.path))
        stages = [{"name": name, "source": "A.jsonl", "seq_len": 16, "batch_size": 4} for name in "bc"]
        config = {"model": RECIPE, "data": {"tokenizer": "bytes", "stages": stages}}
        Path("run.yaml").write_text(json.dumps(config))
        main(["plan", "--config", "run.yaml", "--model.stage_schedules.c.learning_rate", "2e-4"])
        assert ["5e-05", "0.0002", "0.0001"] in [
            line.split()[2:] for line in capsys.readouterr().out.splitlines()
        ]
        with pytest.raises(SystemExit, match="`decay_stage` is 'bb', but the stages are b, c"):
            main(["plan", "--config", "run.yaml", "--model.decay_stage", "bb"])


class TestNoStepsAtZero:
    REFUSAL = "decayed to 0 after step {}, .* stage '{}' on.*`stage_schedules"

    def test_after_the_decay_stage_or_the_schedules_steps(self, fit):
        with pytest.raises(LMDataError, match=self.REFUSAL.format(19, "c")):
            fit(RECIPE | {"stage_schedules": None})
        with pytest.raises(LMDataError, match=self.REFUSAL.format(12, "b")):
            fit({"schedule_steps": 12, "final_lr_fraction": 0})
        assert fit({"schedule_steps": 12, "final_lr_fraction": 0}, max_steps=12)[-1] == 0
        assert fit({"schedule_steps": 12})[11:] == pytest.approx([0.1] * 17)

    @pytest.mark.parametrize("released", [False, True])
    @pytest.mark.parametrize("step", [25, 27, 28])
    def test_in_a_finished_run_that_is_lengthened(self, fit, tmp_path, step, released):
        fit({"final_lr_fraction": 0}, max_steps=step)
        if released:
            as_released(tmp_path / "end.ckpt")
        longer = {"c": {"epochs": 3}, "accept_changes": True}
        with pytest.raises(LMDataError, match=self.REFUSAL.format(step, "c")):
            fit({"final_lr_fraction": 0}, longer, resume=True)
        rates = fit({"final_lr_fraction": 0, "stage_schedules": {"c": OWN}}, longer, resume=True)
        assert [*rates[:4], rates[-1]] == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.05])

    def test_a_refused_resume_saves_nothing(self, fit, tmp_path):
        fit({"final_lr_fraction": 0})
        saver = ModelCheckpoint(tmp_path / "later", save_on_exception=True)
        with pytest.raises(LMDataError, match="decayed to 0"):
            trainer(tmp_path, callbacks=[saver]).fit(
                tiny_gpt(final_lr_fraction=0),
                three_stages(tmp_path, c={"epochs": 3}, accept_changes=True),
                ckpt_path=tmp_path / "end.ckpt",
            )
        assert not list(tmp_path.glob("later/*"))


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("model", [{}, {"schedule": "wsd"}, {"schedule_by": "tokens"}, {"warmup_steps": 3}])
class TestNoJumpAtAResume:
    def both(self, fit, tmp_path, released, model, first, then):
        before = fit(model, log_every_n_steps=5, **first)
        if released:
            as_released(tmp_path / "end.ckpt")
        return before, fit(model, resume=True, **then)

    def test_a_stage_is_added_to_a_finished_run(self, fit, tmp_path, released, model):
        before, after = self.both(
            fit, tmp_path, released, model, {"cut": True}, {"stages": {"c": {"epochs": 4}}}
        )
        assert [before[-1], *after] == pytest.approx([0.1] * 37)

    def test_a_later_stage_is_made_much_longer(self, fit, tmp_path, released, model):
        longer = {"stages": {"c": {"epochs": 40}}, "max_steps": 20}
        before, after = self.both(fit, tmp_path, released, model, {"max_steps": 15}, longer)
        moves = np.diff([before[-1], *after])
        assert (moves < 0).all() and (moves > before[-1] - before[-2]).all()

    def test_a_lone_stage_gets_more_steps(self, fit, tmp_path, released, model):
        def lone(steps):
            return {"stages": stage(source=str(tmp_path / "A.jsonl")), "max_steps": steps}

        _, after = self.both(fit, tmp_path, released, model, lone(10), lone(20))
        assert after == pytest.approx([0.1] * 10)


def test_a_bent_schedule_resumes_exactly_and_ends_at_its_floor(fit, tmp_path):
    longer = {"c": {"epochs": 3}}
    fit(max_steps=10)
    (tmp_path / "first.ckpt").write_bytes((tmp_path / "end.ckpt").read_bytes())
    whole = fit((), longer, resume=True)
    (tmp_path / "first.ckpt").replace(tmp_path / "end.ckpt")
    assert fit((), longer, resume=True, max_steps=25) + fit((), longer, resume=True) == whole
    assert whole[-1] == pytest.approx(0.1)


class TestCoolDown:
    @pytest.mark.parametrize(
        "model",
        [{}, {"schedule": "wsd", "decay_fraction": 0.1}, {"schedule_steps": 99}, {"schedule_by": "tokens"}],
    )
    def test_a_plateau_in_the_last_stage_ends_it_at_the_floor(self, fit, model):
        rates = fit(model, {"c": PLATEAU}, val_check_interval=2)
        (decision,) = fit.data.history.decisions
        assert (decision.kind, decision.step, len(rates)) == ("cool_down", 25, 30)
        assert rates[24] > 0.5 and rates[-1] == pytest.approx(0.1)
        assert np.diff(rates[24:]).min() > -0.3 and np.diff(rates[24:]).max() < 0
        assert fit.data.history.finished and fit.data.history.stage_ends()[-1].step == 30

    def test_so_does_one_at_the_end_of_any_schedule_but_no_other(self, fit):
        fit({"stage_schedules": {"b": {}}}, {"a": PLATEAU, "b": PLATEAU}, val_check_interval=2)
        assert [each.kind for each in fit.data.history.decisions] == ["end_stage", "cool_down"]

    def test_a_plateau_inside_the_warm_up_still_ends_at_the_floor(self, fit):
        rates = fit({"warmup_steps": 40}, {"c": PLATEAU}, val_check_interval=2)
        assert len(rates) == 30 and rates[-1] == pytest.approx(0.1)

    def test_a_constant_rate_needs_none(self, fit):
        assert len(fit({"final_lr_fraction": 1}, {"c": PLATEAU}, val_check_interval=2)) == 25

    def test_a_stage_that_repeats(self, fit, tmp_path):
        lone = stage(
            source=str(tmp_path / "A.jsonl"),
            tokens_per_epoch=256,
            val_fraction=0.1,
            **PLATEAU | {"epochs": None},
        )
        rates = fit({"schedule_steps": 500}, lone, val_check_interval=2, max_epochs=-1)
        assert len(rates) == 11 and rates[-1] == pytest.approx(0.1)

    def test_it_resumes_from_any_checkpoint(self, tmp_path):
        ramped = PLATEAU | {"replay_ratio": [0.1, 0.5]}
        setup = Setup(tmp_path, {"c": ramped}, val_check_interval=2)
        assert setup.history.decisions[-1].kind == "cool_down"
        for path in setup.saver.paths[-14:]:
            setup.check(path)


@pytest.mark.parametrize(("steps", "where"), [(3, "inside"), (12, "after")])
def test_a_run_that_the_trainer_stops_says_where(fit, caplog, steps, where):
    fit({"warmup_steps": 6}, max_steps=steps)
    assert f"at step {steps} of 28, {where} the learning rate's warm-up" in caplog.text
    caplog.clear()
    fit()
    assert "stopped the run" not in caplog.text


@pytest.mark.parametrize(
    ("model", "said"), [({"warmup_steps": 9}, "3 of 9, inside"), ({"schedule_steps": 20}, "3 of 20, after")]
)
def test_so_does_a_lone_stage_whose_schedule_needs_more_steps(fit, tmp_path, caplog, model, said):
    fit(model, stage(source=str(tmp_path / "A.jsonl")), max_steps=3)
    assert f"at step {said}" in caplog.text
