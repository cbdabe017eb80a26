"""Chats that don't fit in a row."""

import re

import pytest

from lm_datamodules.batches import coverage
from lm_datamodules.errors import ConfigError
from tests.support.chats import RECORDS, assistant, stage_of, trained, user

CHATS = [[user("Count " + "goose " * (n * 7 % 40)), assistant(f"{n}.")] for n in range(60)]


def stage(folder, source=CHATS, **settings):
    return stage_of(folder, source, stage={"seq_len": 64, **settings}, assistant_only=True)


def sizes(data):
    stream = data.opened.splits["a"]["train"].stream
    ends = stream.document_ends(0, stream.tokens).tolist()
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_the_warning_counts_long_chats_and_rows_with_no_target(tmp_path, monkeypatch, packing):
    monkeypatch.setattr(coverage, "_GROUP_TOKENS", 500)
    data = stage(tmp_path, packing=packing)
    [warning] = trained(data).warnings
    empty = sum(batch["labels"].max().item() < 0 for batch in data.train_dataloader())
    long = sum(size > 64 for size in sizes(data))
    assert min(empty, long) > 10
    assert re.search(rf"{long} of 60 training chats.* {empty} row\(s\) have no target.*'whole'", warning)


def test_a_large_corpus_is_counted_in_part_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(coverage, "_SCANNED_TOKENS", 1000)
    assert "in its first 1,000 tokens" in trained(stage(tmp_path, packing="best_fit")).warnings[0]


def test_whole_packing_skips_and_counts_them(tmp_path):
    data = stage(tmp_path, packing="whole")
    [warning] = trained(data).warnings
    short = sum(size <= 64 for size in sizes(data))
    assert f"leaves out {60 - short} of 60 training documents" in warning
    rows = [batch["labels"][0] for batch in data.train_dataloader()]
    assert all(row.max() >= 0 for row in rows)
    assert sum(data.tokenizer.decode(row[row >= 0]).count("<|im_end|>") for row in rows) == short


def test_chats_that_fit_get_no_warning(tmp_path):
    assert not trained(stage(tmp_path, seq_len=512)).warnings


def test_a_split_with_nothing_that_fits_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="no document of up to 64 tokens"):
        trained(stage(tmp_path, "long_prompt.jsonl", packing="whole"))
    with pytest.raises(ConfigError, match="none of its 1 validation document"):
        trained(stage(tmp_path, packing="whole", val_source=str(RECORDS / "long_prompt.jsonl")))


def test_long_chats_need_a_choice_of_packing(tmp_path):
    with pytest.raises(ConfigError, match=r"longer than a row of 64.*`seq_len`.*'whole'.*'best_fit'"):
        trained(stage(tmp_path))
