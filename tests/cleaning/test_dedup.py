"""`dedup` keeps the first of equal documents, and `plan` counts the copies either way."""

import json
import random

import pytest

from lm_datamodules import plan
from tests.support.data import stage, texts, tokens
from tests.support.prose import book

TEXTS = [f"text {number}" for number in random.Random(0).choices(range(400), k=1000)]
FIRSTS = list(dict.fromkeys(TEXTS))


@pytest.mark.parametrize("at_once", [64, 10**6])
def test_the_first_of_each_stays(file, monkeypatch, at_once):
    monkeypatch.setattr("lm_datamodules.cleaning.copies.DOCUMENTS_AT_ONCE", at_once)
    assert texts(tokens(stage(source=file(TEXTS), val_fraction=0, dedup=True))) == FIRSTS


@pytest.mark.parametrize("dedup", [False, True])
def test_plan_counts_the_copies(file, dedup):
    (corpus,) = plan(stage(source=file(TEXTS), val_fraction=0, dedup=dedup)).corpora
    assert (corpus.copies, corpus.copy_share) == (1000 - len(FIRSTS), (1000 - len(FIRSTS)) / 1000)
    assert corpus.documents == (len(FIRSTS) if dedup else 1000)


def test_long_documents_too(file):
    data = stage(source=file([book(1), book(2), book(1)]), dedup=True)
    assert [text[:99] for text in texts(tokens(data))] == [book(1)[:99], book(2)[:99]]


def test_an_order_by_a_column_keeps_each_documents_score(tmp_path):
    records = [{"text": text, "level": int(text.split()[1])} for text in TEXTS]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    order = {"order_by": "column:level", "order_bins": 4, "shuffle": False, "drop_last": False}
    data = stage(source=str(path), val_fraction=0, dedup=True, **order)
    served = texts(
        [
            token
            for batch in data.train_dataloader()
            for token in batch["labels"].flatten().tolist()
            if token >= 0
        ]
    )
    levels = [int(text.split()[1]) for text in served]
    assert sorted(levels) == sorted(int(text.split()[1]) for text in FIRSTS)
    assert max(levels[:80]) < min(levels[100:]) and max(levels[:-100]) < min(levels[-80:])
