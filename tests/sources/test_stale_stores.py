"""Sources that give different text never share a store."""

import sqlite3
import threading

import datasets
import numpy as np
import pytest

from lm_datamodules import DatasetSource, FileSource, IterableSource, Source
from lm_datamodules.errors import ConfigError
from tests.support import data as support
from tests.support.reading import write


def trained(source):
    return support.texts(
        support.tokens(support.stage(source=source, val_fraction=0, seq_len=2, batch_size=1))
    )


class Column(FileSource):
    def __init__(self, path, column, helper=None, **settings):
        super().__init__(path, **settings)
        self._column = column
        self.helper = helper
        self.reads = 0
        self.lock = threading.Lock()

    def read(self, piece):
        self.reads += 1
        return (row[self._column] for row in super().read(piece))


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.jsonl", '{"de": "Motte", "en": "moth"}\n')


def test_a_subclass_is_known_by_its_arguments_and_not_by_its_files_place(path):
    german = Column(path, "de")
    assert [trained(german), trained(Column(path, "en"))] == [["Motte"], ["moth"]]
    assert german.reads > 0
    assert german.identity() == Column(path.rename(path.with_name("b.jsonl")), "de").identity()


def test_a_subclass_is_known_by_its_code_and_its_parents(path):
    class Parent(FileSource):
        def pick(self, row):
            return row["de"]

    class Child(Parent):
        def read(self, piece):
            return map(self.pick, super().read(piece))

    assert trained(Child(path)) == ["Motte"]
    Parent.pick = lambda self, row: row["en"]
    assert trained(Child(path)) == ["moth"]


def test_a_subclass_with_an_object_that_cannot_be_hashed_needs_a_key_or_says_what_counts(path):
    class Stating(Column):
        def cache_state(self):
            return self._column

    database = sqlite3.connect(":memory:")
    with pytest.raises(ConfigError, match=r"Column uses a sqlite3.Connection.*cache_key"):
        trained(Column(path, "de", database))
    for column, text in (("de", "Motte"), ("en", "moth")):
        assert trained(Column(path, column, database, cache_key="v1")) == [text]
        assert trained(Stating(path, column, database)) == [text]
    database.close()


def test_a_source_around_another_is_known_by_that_one(tmp_path):
    class Upper(Source):
        def __init__(self, inner):
            self.inner = inner

        def fingerprint(self):
            return "v1"

        def read(self, piece):
            return (text.upper() for part in self.inner.pieces() for text in self.inner.read(part))

    for text in ("one\n", "two\n"):
        assert trained(Upper(FileSource(write(tmp_path / "a.txt", text)))) == [text.upper()]


@pytest.mark.parametrize("cache_key", [None, "v1"])
@pytest.mark.parametrize("make", [list, tuple, np.array, lambda texts: [{"text": text} for text in texts]])
def test_a_list_is_known_by_its_content(make, cache_key, cache):
    for texts in (["ab", "c"], ["a", "bc"], ["ab", "c"]):
        assert trained(IterableSource(make(texts), cache_key=cache_key)) == texts
    assert len(list(cache.glob("stores/*/manifest.json"))) == 2


def test_a_list_that_has_grown_is_read_again():
    texts = ["abc"]
    source = IterableSource(texts)
    assert trained(source) == ["abc"]
    texts.append("d")
    assert trained(source) == ["abc", "d"]


def test_functions_and_data_sets_under_one_key_are_told_apart():
    assert trained(IterableSource(lambda: ["one"], cache_key="v1")) == ["one"]
    assert trained(IterableSource(lambda: ["two"], cache_key="v1")) == ["two"]
    for text in ("one", "two"):
        assert trained(DatasetSource(datasets.Dataset.from_dict({"text": [text]}), cache_key="v1")) == [text]


@pytest.mark.parametrize("texts", [iter(["a"]), lambda: ["a"]])
def test_what_cannot_be_looked_into_needs_a_key(texts):
    with pytest.raises(ConfigError, match="Give it a cache_key"):
        IterableSource(texts)


def lines(path):
    return ({"text": line} for line in path.read_text().split())


@pytest.mark.parametrize(
    "wrap",
    [lambda each: each, lambda each: each.map(dict).filter(bool).take(5),
     lambda each: datasets.concatenate_datasets([each, each]).take(1)],
)  # fmt: skip
def test_a_data_set_from_a_generator_needs_a_key(tmp_path, wrap):
    path = tmp_path / "a.txt"
    dataset = wrap(datasets.IterableDataset.from_generator(lines, gen_kwargs={"path": write(path, "old")}))
    with pytest.raises(ConfigError, match=r"from a generator.*cache_key"):
        trained(dataset)
    assert trained(DatasetSource(dataset, cache_key="v1")) == ["old"]
    write(path, "new")
    assert trained(DatasetSource(dataset, cache_key="v2")) == ["new"]


SUFFIX = "!"


def mark(row):
    return {"text": row["text"] + SUFFIX}


@pytest.mark.parametrize("apply", ["map", "with_transform", "stream"])
def test_editing_an_importable_function_of_a_data_set_makes_a_new_store(monkeypatch, apply):
    for suffix in "!?":
        monkeypatch.setitem(globals(), "SUFFIX", [suffix] if apply == "with_transform" else suffix)
        dataset = datasets.Dataset.from_dict({"text": ["abc"]})
        edited = (
            dataset.to_iterable_dataset().map(mark) if apply == "stream" else getattr(dataset, apply)(mark)
        )
        assert "".join(trained(edited)) == f"abc{suffix}"
