"""Stages in sequence, replay, and what a plain Trainer makes of them."""

import re
import warnings
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer

from lm_datamodules import (
    CurriculumDataModule,
    FileSource,
    IterableSource,
    LMDataError,
    LMDataWarning,
    StageDataModule,
)
from tests.support.data import documents, letter_of, ready, rows, texts, tokens
from tests.support.training import Recorder, three_stages, tiny_gpt, trainer, write_corpora


def part(name, count=300, **settings):
    source = IterableSource(documents(name.upper(), count), cache_key=f"{name}{count}")
    return StageDataModule(**{"name": name, "source": source, "seq_len": 16, "batch_size": 1} | settings)


def curriculum(*stages, **shared):
    return ready(CurriculumDataModule(stages=list(stages), tokenizer="bytes", **shared))


def letters(loader):
    return [letter_of(row) for row in rows(loader)]


class TestReplay:
    @pytest.mark.parametrize(("earlier", "later"), [(256, 384), (384, 256), (16, 16)])
    def test_it_delivers_its_share_at_any_lengths(self, earlier, later):
        replaying = part("b", 1500, seq_len=later, replay_from=["a"], replay_ratio=0.2)
        data = curriculum(part("a", seq_len=earlier), replaying)
        served = rows(data.train_dataloader(epoch=1))
        counts = Counter(map(letter_of, served))
        assert {len(row) for row in served} == {later}
        assert counts["B"] == (len(tokens(data, "b")) - 1) // later
        assert abs(counts["A"] - 0.2 * len(served)) <= 0.5

    @settings(max_examples=6, suppress_health_check=list(HealthCheck))
    @given(st.integers(1, 45), st.integers(1, 45), st.integers(0, 99))
    def test_shares_hold_throughout_and_held_out_text_is_never_trained_on(self, a, c, seed):
        held = {"val_fraction": 0.2, "val_docs": None, "seq_len": 200}
        mixing = part("b", mix={"a": a / 100, "c": c / 100}, tokens_per_epoch=60_000, **held)
        data = curriculum(part("a", **held), mixing, part("c", epochs=0, **held), seed=seed)
        mix = letters(data.train_dataloader(epoch=1))
        for start in range(0, 200, 7):
            counts = Counter(mix[start : start + 100])
            assert abs(counts["A"] - a) <= 2
            assert abs(counts["C"] - c) <= 2
        trained = b"|".join(
            bytes(min(t, 255) for t in row) for e in (0, 1) for row in rows(data.train_dataloader(epoch=e))
        )
        held_out = [text for name in "abc" for text in texts(tokens(data, name, "val"))]
        assert len(held_out) > 100
        assert not [text for text in held_out if f"{text.split()[0]} ".encode() in trained]

    def test_it_brings_fresh_windows_across_epochs_and_stages(self):
        replay = {"replay_from": ["a"], "replay_ratio": 0.5, "tokens_per_epoch": 1600}
        data = curriculum(
            part("a", max_tokens=16 * 120 + 1), part("b", epochs=2, **replay), part("c", **replay)
        )
        replayed = [
            row for e in (1, 2, 3) for row in rows(data.train_dataloader(epoch=e)) if letter_of(row) == "A"
        ]
        own = rows(data.train_dataloader(epoch=0))
        assert sorted(replayed[:120]) == sorted(own)
        assert replayed[:30] != replayed[120:]

    def test_earlier_stages_share_it_equally_and_bring_no_mix_of_their_own(self):
        b = part("b", replay_from=["a"], replay_ratio=0.5)
        c = part("c", replay_from=["b"], replay_ratio=0.2, tokens_per_epoch=1600)
        d = part("d", replay_from=["a", "b", "c"], replay_ratio=0.3, tokens_per_epoch=1600)
        data = curriculum(part("a"), b, c, d)
        assert Counter(letters(data.train_dataloader(epoch=2))) == {"C": 80, "B": 20}
        assert Counter(letters(data.train_dataloader(epoch=3))) == {"D": 70, "A": 10, "B": 10, "C": 10}

    def test_a_mixed_in_stage_keeps_its_packing(self):
        replaying = part("b", seq_len=128, replay_from=["a"], replay_ratio=0.5, position_ids=True)
        data = curriculum(part("a", packing="best_fit"), replaying)
        replayed = [row for row in rows(data.train_dataloader(epoch=1)) if letter_of(row) == "A"]
        assert len(replayed) > 50
        assert {text for row in replayed for text in texts(row)} <= set(documents("A", 300))

    def test_it_is_never_skipped_silently(self):
        with pytest.raises(LMDataError, match="Stage 'b': 'a', which it mixes in, has 40 training tokens"):
            curriculum(part("a", max_tokens=40), part("b", seq_len=64, replay_from=["a"], replay_ratio=0.1))
        with pytest.warns(
            LMDataWarning, match="Stage 'b': 'a' gets a share of 0, .* too short to give it a row"
        ):
            curriculum(part("a"), part("b", replay_from=["a"], replay_ratio=0.01, tokens_per_epoch=160))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (list, "one or more"),
        (lambda: [part("a"), part("a")], "two stages have this name"),
        (lambda: [part("a", replay_from=["b"], replay_ratio=0.1), part("b")], "a later stage"),
        (lambda: [part("a", mix={"x": 0.1})], "no stage 'x'"),
        (lambda: [part("a", tokenizer="chars")], "sets `tokenizer`"),
        (lambda: [part("a", seed=3)], "sets `seed`"),
    ],
)
def test_stages_that_contradict_each_other(stages, message):
    with pytest.raises(LMDataError, match=message):
        CurriculumDataModule(stages=stages(), tokenizer="bytes")


def test_one_file_cut_two_ways_would_leak_and_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(documents("A", 300)))
    with pytest.raises(LMDataError, match="cut it into different documents"):
        curriculum(
            part("a", source=FileSource(tmp_path / "a.txt", split="lines")),
            part("b", source=tmp_path / "a.txt"),
        )


def test_a_lone_stage_and_a_curriculum_of_one_serve_the_same_batches():
    alone = ready(part("a", tokenizer="bytes"))
    assert rows(alone.train_dataloader(epoch=1)) == rows(
        curriculum(part("a", epochs=2)).train_dataloader(epoch=1)
    )


class Bigram(LightningModule):
    """Someone else's module, which knows nothing of this library."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(258, 258)
        self.validated = set()

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(
            self.table(batch["input_ids"]).transpose(1, 2), batch["labels"]
        )

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated.add((self.current_epoch, dataloader_idx, letter_of(batch["input_ids"][0].tolist())))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class TestUnderATrainer:
    @pytest.fixture(autouse=True)
    def corpora(self, tmp_path, monkeypatch):
        write_corpora(tmp_path)
        monkeypatch.chdir(tmp_path)

    def fit(self, folder, data=None, **settings):
        recorder, data = Recorder(), data or three_stages(folder)
        trainer(folder, callbacks=[recorder], **settings).fit(tiny_gpt(), data)
        return recorder

    def test_a_plain_trainer_runs_every_stage_and_stops(self, tmp_path):
        recorder, model, data = Recorder(), Bigram(), three_stages(tmp_path)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fitter = Trainer(callbacks=[recorder])
            fitter.fit(model, data)
        assert not [each for each in caught if re.search("max_epochs|workers|repeats", str(each.message))]
        assert (fitter.current_epoch, fitter.global_step, data.total_steps) == (4, 28, 28)
        expected = [row for epoch in range(4) for row in rows(data.train_dataloader(epoch=epoch))]
        assert [tuple(row) for step in recorder.steps.values() for row in step] == expected
        assert model.validated == {(epoch, n, letter) for epoch in range(4) for n, letter in enumerate("ABC")}
        assert fitter.progress_bar_metrics["stage"] == "c"

    def test_one_loader_used_for_several_epochs_gets_a_warning(self, tmp_path):
        with pytest.warns(LMDataWarning, match="repeats the same batches"):
            trainer(tmp_path, max_epochs=2).fit(Bigram(), ready(three_stages(tmp_path)).train_dataloader(0))

    def test_stages_with_no_epochs_are_only_validated_and_stages_with_no_split_are_left_out(self, tmp_path):
        data = three_stages(tmp_path, a={"epochs": 0}, b={"val_fraction": 0})
        assert len(self.fit(tmp_path, data).steps) == 23
        assert list(data.val_dataloader()) == ["a", "c"]

    @pytest.mark.parametrize(
        ("settings", "steps"),
        [
            ({"check_val_every_n_epoch": 10}, [5, 19, 28]),
            ({"val_check_interval": 4}, [4, 5, 9, 16, 19, 23, 27, 28]),
            ({"val_check_interval": 10, "check_val_every_n_epoch": None}, [5, 10, 19, 20, 28]),
            ({"limit_val_batches": 0}, []),
        ],
    )
    def test_validation_also_runs_at_each_stages_end(self, tmp_path, settings, steps):
        assert self.fit(tmp_path, **settings).validated == steps

    @pytest.mark.parametrize(
        "settings", [{"accumulate_grad_batches": 2}, {"limit_train_batches": 0.5}, {"limit_train_batches": 6}]
    )
    def test_total_steps_is_the_true_count(self, tmp_path, settings):
        data = three_stages(tmp_path)
        assert len(self.fit(tmp_path, data, **settings).steps) == data.total_steps < 28

    def test_the_trainers_limits_still_apply(self, tmp_path):
        assert len(self.fit(tmp_path, max_epochs=2).steps) == 12
        assert len(self.fit(tmp_path, max_steps=7).steps) == 7
        assert len(self.fit(tmp_path, fast_dev_run=True).steps) == 1

    @pytest.mark.parametrize(
        ("flag", "message"), [("max_epochs", "1000.* after 4"), ("max_steps", "1000.* after 28")]
    )
    def test_a_limit_that_cannot_be_reached_gets_a_warning(self, tmp_path, flag, message):
        with pytest.warns(LMDataWarning, match=message):
            assert len(self.fit(tmp_path, **{flag: 1000}).steps) == 28

    def test_a_lone_stage_repeats_until_stopped_unless_it_has_epochs(self, tmp_path):
        settings = {"tokenizer": "bytes", "tokens_per_epoch": 48}
        assert len(self.fit(tmp_path, part("a", **settings), max_steps=10).steps) == 10
        assert len(self.fit(tmp_path, part("a", **settings), max_epochs=5).steps) == 15
        assert len(self.fit(tmp_path, part("a", epochs=2, val_fraction=0, **settings)).steps) == 6

    def test_what_would_fail_in_a_later_stage_fails_up_front(self, tmp_path):
        with pytest.raises(LMDataError, match="Stage 'c': `val_check_interval` is 5, but its epoch has 2"):
            self.fit(tmp_path, three_stages(tmp_path, c={"batch_size": 9}), val_check_interval=5)

    def test_a_transformers_model_must_choose_its_batch_format(self, tmp_path):
        transformers = pytest.importorskip("transformers")
        model = Bigram()
        model.inner = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=258)
        )
        with pytest.raises(LMDataError, match="Set batch_format='hf'"):
            trainer(tmp_path).fit(model, three_stages(tmp_path))
        trainer(tmp_path, max_steps=1).fit(model, three_stages(tmp_path, batch_format="dict"))
