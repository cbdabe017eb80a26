"""Weights, ramps, caps and the length warm-up, counted in the batches."""

from collections import Counter

import numpy as np
import pytest
import torch

from lm_datamodules import (
    Corpus,
    CurriculumDataModule,
    LMDataError,
    LMDataWarning,
    RandomTokenSource,
    inspect,
    plan,
)
from tests.support.data import as_released, ready
from tests.support.numbered import corpus, curriculum, epochs, epochs_as_set_up, name_of, served, stage
from tests.support.reading import lines_run

pytestmark = pytest.mark.filterwarnings("ignore:.*times over")


def mixing(*stages, **caps):
    return curriculum(*stages, corpora=[corpus(name, max_passes=caps.get(name)) for name in "abc"])


def count(rows):
    return Counter(map(name_of, rows))


def running(rows, name):
    return np.cumsum([name_of(row) == name for row in rows])


def test_weights_are_relative():
    rows = served(mixing(stage("s", mix={"a": 70, "b": 20, "c": 10}, tokens_per_epoch="2k")))
    assert count(rows) == {"a": 140, "b": 40, "c": 20}
    assert rows == served(mixing(stage("s", mix={"c": 0.1, "b": 0.2, "a": 0.7}, tokens_per_epoch=2e3)))


@pytest.mark.parametrize("split", [1, 7])
def test_every_prefix_of_a_ramp_is_within_three_rows_of_the_integral(split):
    mix = {"a": [70, 0], "b": 20, "c": [0, 90, 10]}
    ramp = stage("s", mix=mix, seq_len=2, batch_size=500, tokens_per_epoch=42_000 // split, epochs=split)
    rows = served(mixing(ramp))
    times = (np.arange(21_000) + 0.5) / 21_000
    weights = {"a": 70 * (1 - times), "b": 20 + 0 * times, "c": np.interp(times, [0, 0.5, 1], mix["c"])}
    for name, weight in weights.items():
        assert np.abs(running(rows, name) - np.cumsum(weight / sum(weights.values()))).max() <= 3


def test_a_replay_ramp_keeps_an_epoch_at_one_pass_over_the_stages_own_text():
    data = curriculum(stage("a", "a"), stage("b", "b", epochs=2, replay_from=["a"], replay_ratio=[0, 0.5]))
    _, early, late = epochs(data)
    assert count(early)["b"] == count(late)["b"] == 200
    total = len(early + late)
    expected = np.cumsum(0.5 * (np.arange(total) + 0.5) / total)
    assert np.abs(running(early + late, "a") - expected).max() <= 3


class TestASmallShare:
    def test_its_remainder_carries_over_epochs_and_stages(self):
        settings = {"mix": {"a": 999, "b": 1}, "tokens_per_epoch": 6000, "batch_size": 100}
        assert count(served(mixing(stage("s", epochs=20, **settings))))["b"] == 12
        with pytest.warns(LMDataWarning, match="too short to give it a row"):
            assert count(served(mixing(*(stage(f"s{n}", **settings) for n in range(10)))))["b"] == 6

    @pytest.mark.filterwarnings("error::lm_datamodules.LMDataWarning", "ignore:.*times over")
    @pytest.mark.parametrize(("share", "rows"), [(0.014, 28), ([0.014, 0.014], 28), (0.004, 8)])
    def test_so_it_does_in_a_stage_with_a_source(self, share, rows):
        data = mixing(stage("d", "d", mix={"b": share}, tokens_per_epoch=1000, batch_size=100, epochs=20))
        assert count(served(data)) == {"b": rows, "d": 2000 - rows}

    @pytest.mark.parametrize("every", [7, 100, 250])
    @pytest.mark.parametrize(("share", "rows"), [(0.014, 28), (0.004, 8)])
    def test_and_across_new_mixes(self, share, rows, every):
        data = ready(mixing(stage("d", "d", mix={"b": share}, tokens_per_epoch=1000, epochs=20)))
        batches = (batch for epoch in range(20) for batch in data.train_dataloader(epoch=epoch))
        names = Counter()
        for step, batch in enumerate(batches):
            names += count(batch["labels"].tolist())
            if step % every == 0:
                data.set_mix({"b": share})
        assert names["b"] == rows

    def test_and_where_each_epoch_is_one_pass_over_the_stages_own_text(self):
        by_epoch = list(map(count, epochs(mixing(stage("d", "d", mix={"b": 0.002}, epochs=20)))))
        assert {rows["d"] for rows in by_epoch} == {200}
        assert sum(rows["b"] for rows in by_epoch) == 8

    def test_a_run_of_an_earlier_release_goes_on_rounding_each_epoch(self):
        data = mixing(stage("d", "d", mix={"b": 0.014}, tokens_per_epoch=1000, batch_size=100, epochs=20))
        assert [count(rows)["b"] for rows in epochs_as_set_up(as_released(data, 2))] == [1] * 20


class TestCaps:
    def test_the_share_is_scaled_evenly_and_the_others_grow_in_proportion(self):
        data = mixing(stage("s", mix={"a": 3, "b": 1, "c": 4}, tokens_per_epoch=10_000), c=1)
        with pytest.warns(
            LMDataWarning, match="'c' gets a share of 0.2, not the 0.5 asked.*`max_passes` of 1"
        ):
            rows = served(data)
        assert count(rows) == {"a": 600, "b": 200, "c": 200}
        assert np.abs(running(rows, "c") - np.arange(1, 1001) / 5).max() <= 2

    @pytest.mark.filterwarnings("ignore:.*max_passes")
    def test_it_holds_over_the_whole_run_and_keeps_a_ramps_shape(self):
        first = stage("one", mix={"a": 1, "b": 1}, tokens_per_epoch=4000)
        second = stage("two", mix={"a": [1, 0], "b": [0, 1]}, tokens_per_epoch=8000)
        third = stage("three", mix={"a": 1, "b": 1}, tokens_per_epoch=1000)
        one, two, three = epochs(mixing(first, second, third, b=1.5))
        assert [count(rows)["b"] for rows in (one, two, three)] == [200, 100, 0]
        assert count(two[:400])["b"] == pytest.approx(25, abs=2)

    @pytest.mark.filterwarnings("ignore:.*max_passes")
    def test_growing_into_another_cap_respects_that_one_too(self):
        data = mixing(stage("s", mix={"a": 1, "b": 2, "c": 7}, tokens_per_epoch=10_000), b=1.5, c=1)
        assert count(served(data)) == {"a": 500, "b": 300, "c": 200}

    @pytest.mark.parametrize("mix", [{"a": 1}, {"a": 1, "b": 1}, {"a": 1, "c": [0, 0, 1]}])
    def test_a_gap_that_nothing_can_fill_is_an_error(self, mix):
        with pytest.raises(LMDataError, match=r"Stage 's': `max_passes` of .*a.* Raise the cap"):
            ready(mixing(stage("s", mix=mix, tokens_per_epoch=9000), a=1, b=1))

    def test_a_resume_names_a_changed_cap_only_if_it_changes_rows(self):
        def loader(cap):
            return ready(
                mixing(stage("s", mix={"a": 1, "b": 1}, tokens_per_epoch=4000), b=cap)
            ).train_dataloader()

        state = loader(2).state_dict()
        loader(3).load_state_dict(state)
        with pytest.warns(LMDataWarning), pytest.raises(LMDataError, match="rows of 'b' from 200 to 100"):
            loader(0.5).load_state_dict(state)


class TestWarmUp:
    def data(self, **settings):
        settings = {
            "mix": {"a": 1, "b": 1},
            "seq_len": 32,
            "batch_size": 2,
            "tokens_per_epoch": 640,
        } | settings
        return ready(mixing(stage("s", epochs=2, **settings)))

    def batches(self, data):
        return [batch for epoch in (0, 1) for batch in data.train_dataloader(epoch=epoch)]

    def test_lengths_double_in_equal_shares_and_each_step_keeps_its_tokens(self):
        plain, warm = self.batches(self.data()), self.batches(self.data(warmup_seq_len=4, warmup_tokens=768))
        shapes = [(16, 4)] * 4 + [(8, 8)] * 4 + [(4, 16)] * 4 + [(2, 32)] * 8
        assert [batch["input_ids"].shape for batch in warm] == shapes
        for ours, theirs in zip(warm, plain, strict=True):
            assert all(torch.equal(ours[key].flatten(), theirs[key].flatten()) for key in theirs)

    def test_positions_restart_in_each_shorter_row(self):
        plain = self.batches(self.data(position_ids=True))[0]["position_ids"].reshape(-1, 8)
        warm = self.batches(self.data(position_ids=True, warmup_seq_len=8, warmup_tokens=256))[0][
            "position_ids"
        ]
        starts = (plain == 0) | (torch.arange(8) == 0)
        assert torch.equal(warm == 0, starts)
        assert (warm.diff()[~starts[:, 1:]] == 1).all()

    def test_plan_and_inspect_show_the_shorter_rows(self):
        data = self.data(warmup_seq_len=8, warmup_tokens=512)
        phases = plan(data, accumulate_grad_batches=2).stages[0].warmup
        assert [(each.seq_len, each.first_step, each.steps) for each in phases] == [(8, 0, 2), (16, 2, 2)]
        for step, batch in enumerate(self.batches(data)):
            (shown,) = inspect(data, step).batches
            assert [row.input_ids for row in shown.rows] == batch["input_ids"].tolist()
            assert [row.labels for row in shown.rows] == batch["labels"].tolist()

    def test_one_longer_than_its_stage_is_an_error(self):
        with pytest.raises(LMDataError, match="Stage 's': `warmup_tokens` is 2,000, but the stage has 1,280"):
            self.data(warmup_seq_len=8, warmup_tokens="2k")


@pytest.mark.slow
def test_a_trillion_tokens_over_300_ramped_corpora_start_without_a_step_for_each_row():
    corpora = [
        Corpus(name=f"c{n}", source=RandomTokenSource(tokens=20_000 + n, seed=n), val_fraction=0)
        for n in range(300)
    ]
    mix = {f"c{n}": [n + 1, 300 - n] if n else [3000, 0] for n in range(300)}
    huge = stage("s", mix=mix, seq_len=2048, batch_size=8, tokens_per_epoch="1T")
    data = CurriculumDataModule(corpora=corpora, stages=[huge], tokenizer="bytes")
    data.prepare_data()
    batches = []
    lines = lines_run(lambda: (data.setup("fit"), batches.append(next(iter(data.train_dataloader())))))
    assert lines < 10**12 // 2048 // 100 and batches[0]["input_ids"].shape == (8, 2048)
    assert data.total_steps == 10**12 // (8 * 2048)


@pytest.mark.slow
def test_planning_takes_work_in_proportion_to_the_stages():
    def lines(count):
        replay = {"replay_ratio": 0.2, "tokens_per_epoch": 200, "val_fraction": 0.1}
        later = [stage(f"s{n}", "a", replay_from=[f"s{n - 1}"], **replay) for n in range(1, count)]
        data = curriculum(stage("s0", "a", val_fraction=0.1), *later)
        return lines_run(lambda: plan(data))

    lines(2)  # Tokenizes.
    assert lines(500) < 15 * lines(50)
