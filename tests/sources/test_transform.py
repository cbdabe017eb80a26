"""`transform` on every source, and how it meets the other settings."""

import json
import multiprocessing
import os
import sqlite3
import subprocess
import sys
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from lm_datamodules import (
    CurriculumDataModule,
    DatasetSource,
    FileSource,
    FineWebEduDataModule,
    HubSource,
    IterableSource,
    PythonDocsSource,
    StageDataModule,
)
from lm_datamodules.cli import main
from lm_datamodules.errors import BadRecordError, ConfigError, SourceError
from lm_datamodules.sources.formats import text
from tests.support import data as support
from tests.support.hub import hub_fixture  # noqa: F401
from tests.support.reading import items, skipped, texts, write

ROWS = [{"title": f"Title {n}", "body": f"body {n}", "score": 9 - n} for n in range(6)]
JOINED = [f"Title {n}: body {n}" for n in range(6)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def join(record):
    return f"{record['title']}: {record['body']}"


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.jsonl", JSONL)


def trained(source):
    return support.texts(support.tokens(support.stage(source=source, val_fraction=0, seq_len=4)))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "list", "dataset", "stream", "hub"])
def test_every_source_hands_over_all_its_columns(kind, path, request):
    write(path.with_suffix(".csv"), "title,body\n" + "".join(f"Title {n},body {n}\n" for n in range(6)))
    # A reader that finds `text` would load that column alone.
    rows = [row | {"text": "unused"} for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet := path.with_suffix(".parquet"))
    if kind == "hub":
        request.getfixturevalue("hub").push("owner/corpus", {"train.parquet": parquet.read_bytes()})
    dataset = datasets.Dataset.from_list(rows)
    make = {
        "list": partial(IterableSource, ROWS, cache_key="v1"),
        "dataset": partial(DatasetSource, dataset),
        "stream": partial(DatasetSource, dataset.to_iterable_dataset()),
        "hub": partial(HubSource, "owner/corpus"),
    }.get(kind) or partial(FileSource, path.with_suffix(f".{kind}"))
    assert trained(make(transform=join)) == JOINED


def test_plain_text_of_any_length_is_the_column_text(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LONG_TEXT_BYTES", 4)
    path = write(tmp_path / "a.txt", "ab\nabcdefgh\n")
    assert texts(FileSource(path, split="lines", transform=lambda r: r["text"].upper())) == ["AB", "ABCDEFGH"]
    assert texts(PythonDocsSource("reference", max_docs=1, transform=lambda r: r["text"][:0] + "x")) == ["x"]


def test_a_record_becomes_none_one_or_many(path):
    def parts(record):
        results = [None, [], "a", {"text": "b"}, ["c", None, {"text": "d"}], iter("ef")]
        return results[9 - record["score"]]

    source = FileSource(path, transform=parts)
    assert texts(source) == list("abcdef")
    assert skipped(source) == ["dropped by transform"] * 2
    assert [item.line for item in items(source)[2:]] == [3, 4, 5, 5, 6, 6]
    assert texts(FileSource(path, transform=parts, max_docs=3)) == list("abc")
    assert texts(FileSource(path, transform=parts, fraction_range=(0.5, 1))) == list("bcdef")


def test_a_list_of_messages_is_one_chat(path):
    def chat(record):
        return [
            {"role": "user", "content": record["title"]},
            {"role": "assistant", "content": record["body"]},
        ]

    chats = texts(FileSource(path, transform=chat))
    assert [each.texts() for each in chats] == [[row["title"], row["body"]] for row in ROWS]
    assert texts(FileSource(path, transform=lambda record: [chat(record)] * 2))[::2] == chats


def test_filters_see_the_result_and_then_the_original(path):
    filters = {"score": {"at_least": 6}, "text": {"not_matches": "1: body"}}
    assert texts(FileSource(path, transform=join, filters=filters)) == [JOINED[n] for n in (0, 2, 3)]
    negated = FileSource(
        path, transform=lambda r: {"text": r["body"], "score": -r["score"]}, filters={"score": {"above": -5}}
    )
    assert texts(negated) == ["body 5"]


def test_a_preset_filters_a_transformed_copy(path):
    source = FileSource(path, transform=join)
    data = FineWebEduDataModule(
        source=source, min_score=7, tokenizer="bytes", seq_len=8, batch_size=1, val_fraction=0
    )
    assert support.texts(support.tokens(support.ready(data), "fineweb_edu")) == JOINED[:3]


@pytest.mark.parametrize("transform", [join, lambda r: {"text": join(r), "score": r["score"] / 2}])
def test_a_corpus_is_ordered_by_a_column_of_either(path, transform):
    source = FileSource(path, transform=transform)
    settings = {"val_fraction": 0, "batch_size": 1, "drop_last": False, "order_bins": 2, "seq_len": 8}
    data = support.stage(source=source, order_by="column:score", **settings)
    rows = support.rows(data.train_dataloader())
    first_half = {chr(token) for row in rows[: len(rows) // 2 - 1] for token in row}
    assert first_half & set("012345") == set("345")


def test_a_record_in_memory_is_not_edited():
    def shout(record):
        record["parts"].append("!")
        return "".join(record["parts"])

    source = IterableSource([{"parts": ["a"]}, {"parts": ["b"]}], cache_key="v1", transform=shout)
    assert texts(source, pickled=False) == texts(source, pickled=False) == ["a!", "b!"]


def test_a_function_that_remembers_records_is_refused(path):
    seen = set()

    def first_only(record):
        is_new = record["body"] not in seen
        seen.add(record["body"])
        return record["body"] if is_new else None

    with pytest.raises(ConfigError, match=r"two different results.*dedup"):
        trained(FileSource(path, transform=first_only))


def test_a_failure_names_the_record_and_the_line_of_code(path):
    def fussy(record):
        return str(1 // (record["score"] - 7))

    with pytest.raises(BadRecordError, match=r"a.jsonl, line 3: .*ZeroDivisionError.*test_transform.py:\d+"):
        texts(FileSource(path, transform=fussy))
    assert skipped(FileSource(path, transform=fussy, on_error="skip")) == [
        "transform raised ZeroDivisionError"
    ]
    with pytest.raises(BadRecordError, match=r"gave True \(bool\)"):
        texts(FileSource(path, transform=lambda record: True))
    with pytest.raises(SourceError, match="FileNotFoundError"):
        texts(FileSource(path, transform=lambda r: (path.parent / "absent").read_text(), on_error="skip"))
    with pytest.raises(SourceError, match="6 dropped by transform"):
        trained(FileSource(path, transform=lambda record: None))


@pytest.mark.parametrize(
    ("given", "message"),
    [("absent.clean", "be imported"), ("lambda r: r", "be imported"), ("json", "must be a function"),
     (3, "must be a function"), (lambda a, b: a, "one argument")],
)  # fmt: skip
def test_what_is_no_transform_is_refused(given, message):
    with pytest.raises(ConfigError, match=message):
        FileSource("a.jsonl", transform=given)


def test_a_lambda_runs_on_an_executor(path):
    source = FileSource(path, transform=lambda record: record["body"])
    data = StageDataModule(
        name="a", source=source, tokenizer="bytes", seq_len=4, batch_size=1, val_fraction=0
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        data.prepare_data(executor=executor)
    data.setup("fit")
    assert support.texts(support.tokens(data)) == [row["body"] for row in ROWS]


def test_corpora_that_rewrite_one_file_differently_cannot_each_hold_part_of_it_out(path):
    sources = {"a": FileSource(path, transform=join), "b": FileSource(path, text_column="body")}
    stages = [StageDataModule(name=name, source=sources[name], seq_len=4, batch_size=1) for name in sources]
    with pytest.raises(ConfigError, match=r"share a source.*`transform`"):
        CurriculumDataModule(stages=stages, tokenizer="bytes").prepare_data()


MODULE = """
import re
from functools import lru_cache

import helpers

STOP = {"a", "the", "of", "body"}
DIGIT = re.compile("[0-9]")


@lru_cache
def kept(word):
    return word not in STOP


def clean(record, joint=" "):
    words = filter(kept, record["body"].split())
    return helpers.mark(DIGIT.sub("#", joint.join(words)))


def unused():
    return 1
"""
HELPERS = "def mark(text):\n    return text + '.'\n"


def key_of(folder, module=MODULE, helpers=HELPERS):
    write(folder / "tidying.py", module)
    write(folder / "helpers.py", helpers)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        key = IterableSource(iter([]), cache_key="v1", transform="tidying.clean").identity()["transform"]
    del sys.modules["tidying"], sys.modules["helpers"]
    return key


@pytest.mark.parametrize(
    ("old", "new", "is_new_store"),
    [('"#"', '"?"', True), ('"of", ', "", True), ("0-9", "0-8", True), ("not in", "in", True),
     ('joint=" "', 'joint="-"', True), ("'.'", "'!'", True), ("return 1", "return 2", False),
     ("    words =", '    """Cleans."""\n\n    # Why.\n    words =', False),
     ("(word)", "(word: str)", False)],
)  # fmt: skip
def test_the_key_follows_all_that_the_function_uses(tmp_path, old, new, is_new_store):
    edited = key_of(tmp_path / "edited", MODULE.replace(old, new), HELPERS.replace(old, new))
    assert (edited != key_of(tmp_path / "first")) == is_new_store


def test_the_key_is_the_same_in_another_process(tmp_path):
    key = key_of(tmp_path)
    script = (
        "from lm_datamodules.sources import IterableSource as S;"
        "print(S(iter([]), cache_key='v1', transform='tidying:clean').identity()['transform'])"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": "7"}, text=True
    )
    assert printed.strip() == key


def test_code_that_was_edited_after_its_import_keeps_off_the_new_codes_store(tmp_path, monkeypatch):
    edited = MODULE.replace('"#"', '"???"')
    key_of(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    source = IterableSource(iter([]), cache_key="v1", transform="tidying.clean")
    del sys.modules["tidying"], sys.modules["helpers"]
    write(tmp_path / "tidying.py", edited)
    assert source.identity()["transform"] != key_of(tmp_path / "edited", edited)


def test_lambdas_closures_and_objects_are_told_apart(path):
    class Pick:
        def __init__(self, column):
            self.column = column

        def __call__(self, record):
            return record[self.column]

    def closure(column):
        return lambda record: record[column]

    def pick(record, column):
        return record[column]

    for pair in (
        (lambda record: record["title"], lambda record: record["body"]),
        (closure("title"), closure("body")),
        (Pick("title"), Pick("body")),
        (partial(pick, column="title"), partial(pick, column="body")),
    ):
        assert [trained(FileSource(path, transform=each))[0] for each in pair] == ["Title 0", "body 0"]


def test_only_the_arguments_that_it_names_count(path):
    def key(**values):
        arguments = Namespace(**values)
        return FileSource(path, transform=lambda record: record[arguments.column]).identity()

    assert key(column="body", rank=0) == key(column="body", rank=1) != key(column="title", rank=0)


def test_an_object_that_cannot_be_hashed_needs_a_cache_key(path):
    database = sqlite3.connect(":memory:")

    def upper(record):
        return database.execute("select upper(?)", [record["body"]]).fetchone()[0]

    with pytest.raises(ConfigError, match=r"sqlite3.Connection.*cache_key"):
        trained(FileSource(path, transform=upper))
    first, second = (FileSource(path, transform=upper, cache_key=key) for key in ("v1", "v2"))
    assert trained(first)[0] == "BODY 0"
    assert first.identity() != second.identity()
    database.close()


def test_a_config_names_it_and_the_saved_config_runs_on_the_same_store(path, tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    arguments = {"path": "a.jsonl", "transform": f"{__name__}.join", "filters": {"text": {"matches": r"\d"}}}
    source = {"class_path": "lm_datamodules.FileSource", "init_args": arguments}
    stage = {"name": "a", "source": source, "seq_len": 8, "batch_size": 2, "val_fraction": 0}
    config = {
        "trainer": {"accelerator": "cpu", "max_steps": 1},
        "model": {"layers": 1, "heads": 1, "width": 4},
        "data": {"tokenizer": "bytes", "stages": [stage]},
    }
    main(["fit", "--config", str(write(tmp_path / "run.yaml", json.dumps(config)))])
    (saved,) = tmp_path.rglob("config.yaml")
    assert f"transform: {__name__}.join" in saved.read_text()
    main(["prepare", "--config", str(saved)])
    assert trained(FileSource(**arguments | {"transform": join})) == JOINED
    assert len(list((cache / "stores").glob("*/manifest.json"))) == 1
