"""Every stage setting, seen in the batches."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lm_datamodules import (
    FileSource,
    IterableSource,
    LMDataError,
    LMDataWarning,
    StageDataModule,
    TokenArraySource,
)
from tests.support.data import EOS, documents, rows, stage, texts, tokens, write_jsonl


def counting(count=101, **settings):
    """A stage whose token at position p is p."""
    defaults = {"seq_len": 10, "batch_size": 1, "val_fraction": 0, "shuffle": False}
    if "tokens_per_batch" in settings:
        del defaults["batch_size"]
    return stage(source=TokenArraySource(np.arange(count)), **defaults | settings)


def firsts(loader):
    return [row[0] for row in rows(loader)]


def targets(loader):
    return [label for row in rows(loader, "labels") for label in row if label != -100]


class TestBatches:
    def test_the_default_is_a_dict_with_shifted_labels(self):
        batch = next(iter(counting(seq_len=3, batch_size=2).train_dataloader()))
        assert {key: value.tolist() for key, value in batch.items()} == {
            "input_ids": [[0, 1, 2], [3, 4, 5]],
            "labels": [[1, 2, 3], [4, 5, 6]],
        }
        assert all(value.dtype == torch.int64 and value.is_contiguous() for value in batch.values())

    def test_tuple_and_hf(self):
        x, y = next(iter(counting(seq_len=3, batch_format="tuple").train_dataloader()))
        assert (x.tolist(), y.tolist()) == ([[0, 1, 2]], [[1, 2, 3]])
        loader = counting(6, seq_len=4, batch_format="hf", drop_last=False).train_dataloader()
        assert rows(loader, "labels") == [(0, 1, 2, 3), (4, 5, -100, -100)]

    def test_without_drop_last_the_last_window_and_batch_are_padded(self):
        loader = counting(9, seq_len=3, batch_size=2, drop_last=False).train_dataloader()
        assert rows(loader, "labels") == [(1, 2, 3), (4, 5, 6), (7, 8, -100), (-100, -100, -100)]

    def test_workers_and_pickles_serve_the_same_batches(self):
        loader = counting(shuffle=True).train_dataloader()
        assert rows(counting(shuffle=True, num_workers=2).train_dataloader()) == rows(loader)
        assert torch.equal(
            pickle.loads(pickle.dumps(loader.dataset))[3]["labels"], loader.dataset[3]["labels"]
        )

    def test_iterating_leaves_the_global_generator_alone(self):
        loader, before = counting(num_workers=1).train_dataloader(), torch.get_rng_state()
        assert rows(loader) == rows(loader)
        assert torch.equal(before, torch.get_rng_state())

    def test_batches_run_on_across_blocks_of_addresses(self):
        data = stage(
            source=TokenArraySource(np.arange(60_001) % 251),
            seq_len=2,
            batch_size=999,
            val_fraction=0,
            shuffle=False,
            drop_last=False,
        )
        assert targets(data.train_dataloader()) == (np.arange(1, 60_001) % 251).tolist()

    @pytest.mark.gpu
    def test_batches_are_pinned_when_there_is_a_gpu(self):
        assert next(iter(counting().train_dataloader()))["input_ids"].is_pinned()


class TestWindows:
    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(st.integers(2, 250), st.integers(1, 20), st.integers(1, 5), st.integers(0, 3))
    def test_every_token_is_a_target_once_per_pass(self, count, seq_len, batch_size, epoch):
        data = counting(count, seq_len=seq_len, batch_size=batch_size, shuffle=True, drop_last=False)
        assert sorted(targets(data.train_dataloader(epoch=epoch))) == list(range(1, count))

    def test_stride(self):
        assert firsts(counting(14, stride=1).train_dataloader()) == [0, 1, 2, 3]
        assert firsts(counting(45, stride=20).train_dataloader()) == [0, 20]
        assert firsts(counting(45, stride=20, drop_last=False).train_dataloader()) == [0, 20, 40]

    def test_each_epoch_and_seed_has_its_own_order_whatever_the_batch_size(self):
        orders = [
            firsts(counting(shuffle=True, seed=seed).train_dataloader(epoch=e))
            for seed in (0, 1)
            for e in (0, 1)
        ]
        assert len(set(map(tuple, orders))) == 4
        assert firsts(counting(shuffle=True, batch_size=5).train_dataloader(epoch=1)) == orders[1]

    def test_a_list_of_lengths_gives_the_epochs_and_validation_uses_the_last(self):
        data = counting(seq_len=[4, 8], val_fraction=0.2)
        assert [len(rows(data.train_dataloader(epoch=e))[0]) for e in range(data.num_epochs)] == [4, 8]
        assert len(rows(data.val_dataloader())[0]) == 8
        with pytest.raises(LMDataError, match="no epoch 2"):
            data.train_dataloader(epoch=2)

    def test_tokens_per_batch_rounds_down_to_rows(self):
        data = counting(seq_len=[4, 10], tokens_per_batch=25)
        assert [next(iter(data.train_dataloader(epoch=e)))["labels"].shape for e in (0, 1)] == [
            (6, 4),
            (2, 10),
        ]

    def test_tokens_per_epoch_carries_on_through_the_shuffle(self):
        whole, short = counting(shuffle=True), counting(shuffle=True, tokens_per_epoch=45)
        passes = firsts(whole.train_dataloader(epoch=0)) + firsts(whole.train_dataloader(epoch=1))
        assert [first for e in range(5) for first in firsts(short.train_dataloader(epoch=e))] == passes

    def test_max_tokens_is_exact(self, tmp_path):
        source = write_jsonl(tmp_path / "a.jsonl", documents("A", 200))
        assert tokens(stage(source=source, max_tokens=333)) == tokens(stage(source=source))[:333]
        with pytest.warns(LMDataWarning, match="`max_tokens` is 99,999, but the source has only"):
            stage(source=source, max_tokens=99_999)


class TestEvaluation:
    def test_each_target_is_scored_once(self):
        data = counting(val_fraction=0.25, val_batch_size=2)
        assert targets(data.val_dataloader()) == list(range(76, 101))
        assert max(targets(data.train_dataloader())) < 75

    def test_val_tokens_spreads_its_windows_evenly(self):
        data = counting(242, val_fraction=0.5, val_tokens=35)
        assert firsts(data.val_dataloader()) == [141, 181, 221]

    def test_own_splits_replace_the_holdout_and_the_test_set_is_whole(self, tmp_path):
        files = {letter: write_jsonl(tmp_path / f"{letter}.jsonl", documents(letter, 20)) for letter in "AVT"}
        data = stage(
            source=files["A"], val_source=files["V"], test_source=files["T"], val_docs=3, val_tokens=16
        )
        assert texts(tokens(data)) == documents("A", 20)
        assert texts(tokens(data, split="val")) == documents("V", 3)
        assert texts([ord("T"), *targets(data.test_dataloader())]) == documents("T", 20)

    def test_a_stage_without_a_split_has_no_loader_for_it(self):
        data = counting()
        assert data.val_dataloader() == data.test_dataloader() == []


class TestDocuments:
    def of(self, *texts, **settings):
        source = IterableSource(list(texts), cache_key=repr(texts))
        defaults = {
            "val_fraction": 0,
            "shuffle": False,
            "drop_last": False,
            "position_ids": True,
            "batch_size": 1,
        }
        return stage(source=source, **defaults | settings).train_dataloader()

    def test_positions_restart_at_each_document_and_row(self):
        loader = self.of("ab", "cdefg", "h", seq_len=6)
        assert rows(loader, "position_ids") == [(0, 1, 2, 0, 1, 2), (0, 1, 2, 0, 1, 0)]

    def test_best_fit_rows(self):
        a, b, c, d = b"abcd"
        loader = self.of("aa", "bbb", "c", "ddddddddd", seq_len=6, packing="best_fit")
        assert rows(loader)[0] == (d,) * 6
        assert Counter(targets(loader)) == {a: 1, b: 2, d: 8, EOS: 4}
        assert list(zip(rows(loader), rows(loader, "labels"), rows(loader, "position_ids"), strict=True))[
            1:
        ] == [
            ((b, b, b, EOS, 0, 0), (b, b, EOS, -100, -100, -100), (0, 1, 2, 3, 0, 1)),
            ((c, EOS, d, d, d, EOS), (EOS, -100, d, d, EOS, -100), (0, 1, 0, 1, 2, 3)),
            ((a, a, EOS, 0, 0, 0), (a, EOS, -100, -100, -100, -100), (0, 1, 2, 0, 1, 2)),
        ]

    @pytest.mark.parametrize("packing", ["concat", "best_fit"])
    def test_only_the_assistant_is_a_target(self, tmp_path, packing):
        turns = '[{"role": "user", "content": "%s?"}, {"role": "assistant", "content": "%s!"}]'
        (tmp_path / "c.jsonl").write_text("".join('{"messages": %s}\n' % (turns % (n, n)) for n in "xyz"))
        source = FileSource(tmp_path / "c.jsonl", assistant_only=True)
        data = stage(
            source=source, packing=packing, seq_len=40, val_fraction=0, drop_last=False, shuffle=False
        )
        assert sorted(texts(targets(data.train_dataloader()))) == ["x!", "y!", "z!"]


class TestMistakes:
    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"name": "a/b"}, "letters, digits"),
            ({"seq_len": 0}, "`seq_len` must be a whole number"),
            ({"seq_len": []}, "empty list"),
            ({"seq_len": [4, 8], "epochs": 3}, "lists 2 lengths"),
            ({"batch_size": 2.5}, "`batch_size` must be a whole number"),
            ({"batch_size": None}, "Set `batch_size`"),
            ({"tokens_per_batch": 64}, "both set the batch"),
            ({"batch_size": None, "tokens_per_batch": 3}, "less than one row"),
            ({"stride": 1, "packing": "best_fit"}, "`stride` slides"),
            ({"packing": "tight"}, "`packing` must be one of"),
            ({"val_fraction": 1}, "`val_fraction` must be a fraction"),
            ({"replay_ratio": 0.1}, "needs `replay_from`"),
            ({"replay_from": ["b"]}, "needs `replay_ratio`"),
            ({"replay_from": "b", "replay_ratio": 0.1}, "is a list"),
            ({"replay_from": ["b"], "replay_ratio": 0.1, "mix": {"c": 0.1}}, "Use one form"),
            ({"mix": {"b": 0.7, "c": 0.3}}, "sum to under 1"),
            ({"mix": {"a": 0.1}}, "not the stage itself"),
            ({"position_ids": True, "batch_format": "tuple"}, "no place for `position_ids`"),
            ({"batch_format": "list"}, "`batch_format` must be one of"),
            ({"source": 3}, "Stage 'a': `source`"),
        ],
    )
    def test_constructors_refuse_them_without_io(self, settings, message):
        good = {
            "name": "a",
            "source": "missing.txt",
            "seq_len": 8,
            "batch_size": 2,
            "tokenizer": "missing/model",
        }
        StageDataModule(**good)
        with pytest.raises(LMDataError, match=message):
            StageDataModule(**good | settings)

    def test_a_custom_source_cannot_hide_a_method_by_accident(self):
        source = IterableSource([], cache_key="a")
        source.contents = ["text"]
        with pytest.raises(LMDataError, match="`contents` is a method"):
            StageDataModule(name="a", source=source, seq_len=8, batch_size=2)

    def test_too_few_tokens(self):
        with pytest.raises(LMDataError, match=r"Stage 'a': .* 10 row.*101 training tokens.* takes 11"):
            counting(batch_size=11)
        with pytest.raises(LMDataError, match="has 10 training tokens, and a window takes 11"):
            counting(10)

    def test_steps_out_of_order(self, tmp_path):
        source = write_jsonl(tmp_path / "a.jsonl", documents("A", 20))
        data = StageDataModule(name="a", source=source, seq_len=8, batch_size=2, tokenizer="bytes")
        assert data.vocab_size == 258
        with pytest.raises(LMDataError, match="Call prepare_data"):
            data.setup("fit")
        with pytest.raises(LMDataError, match="aren't open yet"):
            data.train_dataloader()
        with pytest.raises(LMDataError, match="Set `tokenizer`"):
            StageDataModule(name="a", source=source, seq_len=8, batch_size=2).prepare_data()
