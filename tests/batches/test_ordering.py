"""`order_by`: which text comes when, checked against scores that are worked out here."""

import csv
import json
import random
import zlib
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

from lm_datamodules import (
    Corpus,
    DatasetSource,
    FileSource,
    IterableSource,
    LMDataWarning,
    StageDataModule,
    inspect,
    plan,
)
from lm_datamodules.cli import main
from lm_datamodules.errors import BadRecordError, ConfigError, SourceError, StoreError
from lm_datamodules.sampling import bins
from lm_datamodules.tokenization.builtin import ByteTokenizer
from tests.support.data import EOS, documents, ready, rows, stage, texts, tokens, write_jsonl

LEVELS = 4


def deflated(text):
    return len(zlib.compress(text.encode(), wbits=-15)) / len(text.encode())


def level_of(text):
    return zlib.crc32(text.encode()) % 1000


SCORES = {"length": lambda text: len(text.encode()) + 1, "compression": deflated, "column:level": level_of}
TEXTS = documents("A", 300, words=(2, 14))
RECORDS = [{"text": text, "level": level_of(text)} for text in TEXTS]


def write_records(path, records=RECORDS):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@pytest.fixture
def source(tmp_path):
    return write_records(tmp_path / "a.jsonl")


def in_order(source, **settings):
    """The documents of one unshuffled pass."""
    data = stage(source=source, shuffle=False, drop_last=False, **settings)
    batches = list(data.train_dataloader())
    labels = [token for batch in batches for token in batch["labels"].flatten().tolist() if token >= 0]
    return data, texts([int(batches[0]["input_ids"][0, 0]), *labels])


def by_bin(data, found):
    found = iter(found)
    return [[next(found) for _ in range(each.documents)] for each in plan(data).corpora[0].order.bins]


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("order_by", SCORES)
def test_bins_hold_equal_tokens_in_the_order_of_their_scores(source, order_by, descending):
    data, found = in_order(source, order_by=order_by, descending=descending, order_bins=LEVELS)
    trained, binned = texts(tokens(data)), by_bin(data, found)
    assert sorted(found) == sorted(trained)
    scores = [list(map(SCORES[order_by], each)) for each in binned]
    for earlier, later in pairwise(scores[::-1] if descending else scores):
        assert max(earlier) <= min(later)
    for each, its_scores, planned in zip(binned, scores, plan(data).corpora[0].order.bins, strict=True):
        assert each == sorted(each, key=trained.index)
        assert planned.tokens == sum(map(SCORES["length"], each))
        assert abs(planned.tokens - len(tokens(data)) / LEVELS) <= max(map(SCORES["length"], trained))
        assert (planned.lowest, planned.highest) == (min(its_scores), max(its_scores))


def test_a_corpus_that_is_larger_than_the_sample_and_the_blocks_is_ordered_exactly(source, monkeypatch):
    monkeypatch.setattr(bins, "_SAMPLED_TOKENS", 60)
    monkeypatch.setattr("lm_datamodules.store.scores._BLOCK_DOCUMENTS", 37)
    monkeypatch.setattr("lm_datamodules.store.scores._DECODED_TOKENS", 50)
    monkeypatch.setattr("lm_datamodules.store.split._ENDS_AT_ONCE", 23)
    monkeypatch.setattr("lm_datamodules.batches.order_table._COPIED_PAIRS", 11)
    monkeypatch.setattr("lm_datamodules.store.piece.BATCH_CHARACTERS", 2000)
    monkeypatch.setattr("lm_datamodules.store.piece.SHARD_TOKENS", 3000)
    for order_by, score in SCORES.items():
        data, found = in_order(source, order_by=order_by, order_bins=LEVELS)
        assert len(data.opened.splits["a"]["train"].store.manifest.shards) > 2
        assert sorted(found) == sorted(texts(tokens(data)))
        for earlier, later in pairwise(by_bin(data, found)):
            assert max(map(score, earlier)) <= min(map(score, later))


def test_equal_scores_are_not_ordered_by_their_place_in_the_source(tmp_path):
    source = write_records(tmp_path / "a.jsonl", [{"text": text, "level": 1} for text in TEXTS])
    data, found = in_order(source, order_by="column:level", order_bins=2)
    for each in by_bin(data, found):
        assert 0.4 < np.mean([TEXTS.index(text) < len(TEXTS) / 2 for text in each]) < 0.6


@pytest.mark.parametrize("order_by", SCORES)
def test_an_order_tokenizes_nothing_and_moves_neither_the_holdout_nor_the_rows(source, order_by, monkeypatch):
    common = {"source": source, "val_fraction": 0.1, "val_docs": 9}
    mixed = stage(**common)
    monkeypatch.setattr(ByteTokenizer, "encode_batch", lambda *_: pytest.fail("tokenized"))
    for descending in (False, True):
        data = stage(**common, order_by=order_by, descending=descending)
        assert rows(data.val_dataloader()) == rows(mixed.val_dataloader())
        assert tokens(data) == tokens(mixed)
        assert len(rows(data.train_dataloader())) == len(rows(mixed.train_dataloader()))


@pytest.mark.parametrize("batch_format", ["dict", "hf"])
def test_rows_are_those_of_a_sorted_copy_with_its_positions_and_loss_masks(tmp_path, batch_format):
    def chat(text):
        return {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}]}

    def batches(records, **order):
        source = FileSource(write_records(tmp_path / f"{len(order)}.jsonl", records), assistant_only=True)
        settings = {"position_ids": True, "batch_format": batch_format, "seq_len": 256, "val_fraction": 0}
        data = stage(source=source, shuffle=False, drop_last=False, packing="concat", **settings | order)
        return [{key: each.tolist() for key, each in batch.items()} for batch in data.train_dataloader()]

    chats = [chat(f"{number:03} " + "word " * (number // 2 % 7)) for number in range(112)]
    levelled = [each | {"level": number % 2} for number, each in enumerate(chats)]
    assert batches(levelled, order_by="column:level", order_bins=2) == batches(chats[::2] + chats[1::2])


@pytest.mark.parametrize("packing", ["best_fit", "whole"])
def test_a_packed_row_holds_whole_documents_of_one_bin(source, packing):
    order = {"order_by": "column:level", "order_bins": LEVELS}
    bin_of = {text: n for n, each in enumerate(by_bin(*in_order(source, **order))) for text in each}
    found = {}
    for descending in (False, True):
        data = stage(
            source=source, packing=packing, seq_len=128, batch_size=1, descending=descending, **order
        )
        found[descending] = [texts(row) for row in rows(data.train_dataloader())]
        assert sorted(text for row in found[descending] for text in row) == sorted(bin_of)
        numbers = [{bin_of[text] for text in row} for row in found[descending]]
        assert {len(each) for each in numbers} == {1}
        assert list(map(min, numbers)) == sorted(map(min, numbers), reverse=descending)
    assert sorted(found[False]) == sorted(found[True])


def test_a_document_that_is_cut_or_very_long_has_one_score(tmp_path):
    long = " ".join(random.Random(0).choices(TEXTS, k=2500))
    records = [*RECORDS, {"text": long, "level": -1}]
    settings = {"order_by": "column:level", "order_bins": 2, "max_tokens": 30_000, "val_fraction": 0}
    data = stage(source=write_records(tmp_path / "a.jsonl", records), **settings)
    order = plan(data).corpora[0].order
    assert sum(each.tokens for each in order.bins) == 30_000
    assert sum(each.documents for each in order.bins) == len(records)
    assert order.bins[0].lowest == -1


def test_ready_made_tokens_are_ordered_between_their_eos_tokens(tmp_path):
    np.save(tmp_path / "a.npy", np.array([t for text in TEXTS for t in [*text.encode(), EOS]], np.uint16))
    common = {"val_fraction": 0, "order_by": "compression"}
    assert (
        in_order(str(tmp_path / "a.npy"), **common)[1]
        == in_order(write_jsonl(tmp_path / "a.jsonl", TEXTS), **common)[1]
    )
    with pytest.raises(ConfigError, match="ready-made tokens, which have no column 'level'"):
        stage(source=str(tmp_path / "a.npy"), order_by="column:level")


@pytest.mark.parametrize("kind", ["csv", "parquet", "dataset", "generator", "nested"])
def test_a_column_is_read_from_any_source(tmp_path, source, kind):
    expected, column = in_order(source, order_by="column:level")[1], "LEVEL"
    if kind == "csv":
        with (other := tmp_path / "a.csv").open("w") as file:
            csv.writer(file).writerows([RECORDS[0], *(each.values() for each in RECORDS)])
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(RECORDS), other := tmp_path / "a.parquet")
    elif kind == "dataset":
        other = DatasetSource(Dataset.from_list(RECORDS))
    elif kind == "generator":
        other = IterableSource((each for each in RECORDS), cache_key="v1")
    else:
        nested, column = [{"text": text, "meta": {"level": level_of(text)}} for text in TEXTS], "meta.level"
        other = write_records(tmp_path / "b.jsonl", nested)
    assert in_order(other, order_by=f"column:{column}")[1] == expected


def test_scores_stay_with_their_records_among_filtered_empty_and_broken_ones(tmp_path):
    path = tmp_path / "a.jsonl"
    write_records(path, [record | {"text": ""} if n % 7 == 0 else record for n, record in enumerate(RECORDS)])
    path.write_text("{broken\n" + path.read_text())
    settings = {"filters": {"level": {"above": 200}}, "fraction_range": (0, 0.9), "max_docs": 150}
    source = FileSource(path, on_error="skip", **settings)
    data, found = in_order(source, order_by="column:level", val_fraction=0.2)
    for earlier, later in pairwise(by_bin(data, found)):
        assert max(map(level_of, earlier)) <= min(map(level_of, later))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, "no column 'level' to order by. The columns are 'text'"),
        ({"level": None}, "needs a number like 3.5 in column 'level', which holds None"),
        ({"level": "hard"}, "which holds 'hard'"),
        ({"level": "nan"}, "which holds 'nan'"),
        ({"level": [1]}, r"which holds \[1\]"),
    ],
)
def test_a_record_with_no_score_is_a_bad_record(tmp_path, change, cause):
    records = [{"text": each["text"]} | change if n % 5 == 4 else each for n, each in enumerate(RECORDS)]
    path, common = write_records(tmp_path / "a.jsonl", records), {"val_fraction": 0.2}
    with pytest.raises(BadRecordError, match=f"a.jsonl, line 5: .*{cause}.*on_error"):
        stage(source=path, order_by="column:level", **common)
    with pytest.warns(LMDataWarning, match=r"\d+ of \d+ training documents have no score"):
        data, found = in_order(FileSource(path, on_error="skip"), order_by="column:level", **common)
    assert sorted(found) == sorted(set(texts(tokens(data))) - set(TEXTS[4::5]))
    assert rows(data.val_dataloader()) == rows(stage(source=path, **common).val_dataloader())


def test_scores_of_other_records_than_those_stored_are_refused():
    stage(source=IterableSource(iter(RECORDS), cache_key="v1"))
    for records, cause in (
        (RECORDS[::-1], "line 1, is not what was tokenized"),
        (RECORDS[:9], "ends sooner"),
    ):
        with pytest.raises(SourceError, match=f"{cause}.*`cache_key`"):
            stage(source=IterableSource(iter(records), cache_key="v1"), order_by="column:level")


def test_too_few_documents_or_rows_for_the_bins_say_what_to_do(tmp_path, source):
    book = tmp_path / "book.txt"
    book.write_text("\n\n".join(TEXTS))
    with pytest.raises(ConfigError, match=r'1 training document.* 10 bins.*split="paragraphs".*`order_bins`'):
        stage(source=str(book), order_by="length")
    assert rows(stage(source=FileSource(book, split="paragraphs"), order_by="length").train_dataloader())
    with pytest.raises(ConfigError, match=r"301 training document.*the longest has"):
        stage(
            source=write_jsonl(tmp_path / "b.jsonl", [*TEXTS, "x" * 9000]), order_by="length", val_fraction=0
        )
    with pytest.raises(ConfigError, match=r"row\(s\) of 4,096 tokens, too few for its 10 `order_bins`"):
        stage(source=source, order_by="length", seq_len=4096, batch_size=1)
    with pytest.raises(ConfigError, match="none of its training documents has a score"):
        stage(source=FileSource(source, on_error="skip"), order_by="column:levle")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"order_by": "level"}, "must be 'length', 'compression' or 'column:NAME'"),
        ({"order_by": "column:"}, "must be 'length'"),
        ({"order_by": 3}, "must be 'length'"),
        ({"order_by": "length", "order_bins": 0}, "order_bins"),
        ({"order_by": "length", "order_bins": 10**6}, "at most 10,000"),
        ({"order_by": "length", "descending": "yes"}, "descending"),
        ({"descending": True}, "`descending` does nothing without `order_by`"),
        ({"order_by": "length", "source": None, "val_source": "a.txt"}, "`order_by` would do nothing"),
    ],
)
def test_wrong_settings_are_refused_at_once(settings, message):
    with pytest.raises(ConfigError, match=message):
        Corpus(**{"name": "a", "source": "a.txt"} | settings)


def test_tables_come_from_prepare_data_and_are_verified_and_repaired(source, cache):
    def ordered():
        settings = {"tokenizer": "bytes", "seq_len": 16, "batch_size": 4, "order_by": "compression"}
        return StageDataModule(name="a", source=source, **settings)

    stage(source=source)
    with pytest.raises(StoreError, match=r"order table .* is missing or truncated. Call prepare_data"):
        ordered().setup("fit")
    expected = rows(ready(ordered()).train_dataloader())
    tables = list(cache.rglob("*.rows"))
    assert len(tables) == 2
    for table in tables:
        table.write_bytes(b"x" * 16 + table.read_bytes()[16:])
    with pytest.raises(SystemExit):
        main(["cache", "verify"])
    assert rows(ready(ordered()).train_dataloader()) == expected


@pytest.mark.parametrize("settings", [{}, {"packing": "best_fit"}, {"stride": 8}, {"tokens_per_epoch": 1000}])
def test_plan_and_inspect_show_the_bins_that_training_gets(source, settings):
    data = stage(source=source, order_by="column:level", order_bins=LEVELS, seq_len=64, **settings)
    planned = plan(data, max_epochs=20)
    served = (rows(data.train_dataloader(epoch=epoch)) for epoch in range(20))
    served = [row for epoch in served for row in epoch]
    assert "by rising column:level" in str(planned)
    for number, each in enumerate(json.loads(planned.to_json())["corpora"][0]["order"]["bins"], start=1):
        step = each["first_step"]
        shown = inspect(data, step)
        found = shown.batches[0].rows
        assert [tuple(row.input_ids) for row in found] == served[4 * step : 4 * step + 4]
        assert found[-1].bin == number
        assert f"bin {number}" in str(shown)
        if step:
            assert inspect(data, step - 1).batches[0].rows[-1].bin == number - 1
        for passage in (passage for row in found for passage in row.passages):
            assert passage.score == RECORDS[passage.line - 1]["level"]
            assert f"line {passage.line}, score {passage.score:g}" in str(shown)


def test_the_plan_shows_the_bins_that_a_curriculum_which_the_trainer_stops_early_misses(source):
    data = stage(source=source, order_by="column:level", order_bins=LEVELS, seq_len=64, epochs=1)
    assert [each.first_step for each in plan(data, max_steps=2).corpora[0].order.bins] == [
        0,
        None,
        None,
        None,
    ]
