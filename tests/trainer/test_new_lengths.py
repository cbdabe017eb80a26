"""A run whose length changes on its way: `accept_changes`, and the learning rate."""

from itertools import islice, pairwise

import numpy as np
import pytest

from lm_datamodules import LMDataError, plan
from tests.support import numbered
from tests.support.data import ready, rows
from tests.support.steering import Script
from tests.support.training import three_stages, tiny_gpt
from tests.trainer.test_steering import LONG, ends, letters
from tests.trainer.test_steering import fit as fit

SCHEDULES = {
    "cosine": {},
    "wsd": {"schedule": "wsd"},
    "decay in b": {"schedule": "wsd", "decay_stage": "b"},
    "decay in c": {"schedule": "wsd", "decay_stage": "c", "warmup_fraction": 0.3},
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_learning_rate_has_no_jump_and_reaches_its_floor(fit, schedule):
    calls = {10: [("end_stage",)], 14: [("skip", 5)], 25: [("end_stage",)], 30: [("skip", 3)]}
    run = fit((), Script(calls), model=tiny_gpt(learning_rate=1e-2, **SCHEDULES[schedule]))
    rates = np.array(list(run.rates.values())) / 1e-2
    assert rates[-1] == pytest.approx(0.1) and rates.max() == pytest.approx(1, abs=0.01)
    moves = np.abs(np.diff(rates))
    assert all(moves[step - 1] <= max(1.2 * moves[step - 2], 1.2 * moves[step]) for step in calls)
    assert all(later <= earlier for earlier, later in pairwise(rates[rates.argmax() :]))


class TestAcceptChanges:
    @pytest.fixture
    def resume(self, fit, tmp_path):
        def run(step, data, model=dict, calls=(), **settings):
            first = fit((), Script(dict(calls)), model=tiny_gpt(**model()), max_steps=step)
            first.trainer.save_checkpoint(tmp_path / "old.ckpt", weights_only=False)
            second = fit(data, model=tiny_gpt(**model()), checkpoint=tmp_path / "old.ckpt", **settings)
            second.steps, second.rates = first.steps | second.steps, first.rates | second.rates
            return second

        return run

    def test_without_it_the_refusal_names_it_and_other_changes_stay_refused(self, resume):
        with pytest.raises(LMDataError, match=r"`epochs` was 2 and is 3\. Set `accept_changes`"):
            resume(25, {"b": {"epochs": 3}})
        for change, message in [
            ({"seed": 1}, "`seed` was 0"),
            ({"a": {"tokens_per_epoch": 240}}, "stage 'a', `tokens_per_epoch`"),
            ({"b": {"seq_len": 8, "epochs": 3}}, "`seq_len` was"),
            ({"b": {"max_tokens": 900}}, "number of training tokens"),
            ({"b": {"epochs": 1}}, "2 have begun"),
        ]:
            with pytest.raises(LMDataError, match=message):
                resume(45, change | {"accept_changes": True})

    @pytest.mark.parametrize(
        ("step", "change", "expected"),
        [
            (25, {"b": {"replay_ratio": 0.5}}, [20, 60, 80]),
            (25, {"b": {"tokens_per_epoch": 960}}, [20, 80, 100]),
            (35, {"b": {"tokens_per_epoch": 320}}, [20, 45, 65]),
            (55, {"b": {"tokens_per_epoch": 320}}, [20, 55, 75]),
            (40, {"b": {"tokens_per_epoch": 960}}, [20, 70, 90]),
            (40, {"b": {"epochs": 1}}, [20, 40, 60]),
            (60, {"b": {"epochs": 3}}, [20, 80, 100]),
            (20, {"a": {"tokens_per_epoch": 720}}, [30, 70, 90]),
            (80, {"c": {"epochs": 2}}, [20, 60, 100]),
        ],
    )
    def test_the_stage_goes_on_with_its_new_settings(self, resume, fit, tmp_path, step, change, expected):
        change = change | {"accept_changes": True}
        run = resume(step, change, max_steps=step + 3)
        assert [each.kind for each in run.data.history.decisions] == ["accept_changes"]
        run.trainer.save_checkpoint(tmp_path / "new.ckpt", weights_only=False)
        whole = fit(change, checkpoint=tmp_path / "old.ckpt")
        assert [step for _, step in ends(whole)] == expected
        later = fit(change | {"accept_changes": False}, checkpoint=tmp_path / "new.ckpt")
        assert later.steps == {n: each for n, each in whole.steps.items() if n >= step + 3}
        assert (later.data.history, later.rates[step + 3]) == (whole.data.history, whole.rates[step + 3])
        assert abs(run.rates[step] - run.rates[step - 1]) < 4e-4
        if "replay_ratio" in change.get("b", ()):
            assert letters(whole, range(25, 60)) == {"A": 35, "B": 35}
        stages = three_stages(
            tmp_path, **change | {name: own | change.get(name, {}) for name, own in LONG.items()}
        )
        assert plan(stages, ckpt_path=tmp_path / "old.ckpt").total_steps == expected[-1]

    def test_a_longer_stable_phase_stays_at_the_peak_and_keeps_an_earlier_mix(self, resume):
        def model():
            return {"schedule": "wsd", "decay_stage": "c", "warmup_fraction": 0.4}

        run = resume(30, {"b": {"epochs": 4}, "accept_changes": True}, model, {25: [("set_mix", {"a": 0.5})]})
        assert {run.rates[n] for n in range(24, 100)} == {1e-2} and run.rates[119] == pytest.approx(1e-3)
        assert letters(run, range(25, 100)) == {"A": 75, "B": 75}

    @pytest.mark.parametrize("before", [{}, {"epochs": 2}])
    @pytest.mark.parametrize("after", [{"epochs": 3}, {"tokens_per_epoch": 200}])
    def test_a_plain_loop_of_a_lone_stage_goes_on_through_its_text(self, before, after):
        def lone(**settings):
            shared = {"tokenizer": numbered.tokenizer(), "accept_changes": True, "tokens_per_epoch": 100}
            return ready(numbered.stage("a", "a", **shared | settings))

        loader = lone(**before).train_dataloader(1)
        list(islice(loader, 4))
        data = lone(**after)
        resumed = data.train_dataloader(1)
        resumed.load_state_dict(loader.state_dict())
        served = rows(resumed) + rows(data.train_dataloader(2))
        assert len(served) == (16 if "epochs" in after else 36)
        assert served == rows(lone(tokens_per_epoch=1000).train_dataloader())[14 : 14 + len(served)]
