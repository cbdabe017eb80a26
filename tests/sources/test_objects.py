import itertools
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

from lm_datamodules.errors import ConfigError, SourceError
from lm_datamodules.sources import (
    DatasetSource,
    FileSource,
    IterableSource,
    PythonDocsSource,
    as_source,
    objects,
)
from tests.support.reading import items, texts


@pytest.mark.parametrize("make", [list, iter, lambda values: lambda: iter(values)])
def test_every_kind_of_iterable_can_be_read_twice(tmp_path, make):
    source = IterableSource(make(["a", {"text": "b"}]), cache_key="v1")
    source.attach(tmp_path)
    assert source.identity() == IterableSource(make(["a", {"text": "b"}]), cache_key="v1").identity()
    assert source.identity() != IterableSource(make(["a", {"text": "b"}]), cache_key="v2").identity()
    assert texts(source, pickled=False) == texts(source, pickled=False) == ["a", "b"]


def test_an_endless_generator_is_read_only_as_far_as_asked():
    counter = itertools.count()
    (reader,) = IterableSource((str(n) for n in counter), cache_key="v1").readers()
    for count in (3, 5, 2):
        assert [item.content for item in itertools.islice(reader(), count)] == list("01234"[:count])
    assert next(counter) == 5


def test_a_failed_generator_never_passes_for_a_short_one():
    source = IterableSource((str(1 / n) for n in (1, 0, 2)), cache_key="v1")
    with pytest.raises(ZeroDivisionError):
        texts(source, pickled=False)
    with pytest.raises(SourceError, match="failed earlier"):
        texts(source, pickled=False)


@pytest.mark.parametrize("values", ["text", {"a", "b"}, {"text": ["a"]}, 3])
def test_what_has_no_ordered_texts_is_refused(values):
    with pytest.raises(ConfigError):
        IterableSource(values, cache_key="v1")


@pytest.fixture
def dataset():
    return datasets.Dataset.from_dict({"Text": list("abcde"), "n": range(5)})


def test_a_dataset_is_read_in_pieces_in_its_own_order(dataset, monkeypatch):
    monkeypatch.setattr(objects, "PIECE_ROWS", 2)
    backwards = dataset.select([4, 3, 2, 1, 0]).with_format("numpy")
    source = DatasetSource(backwards, filters={"n": {"at_most": 3}})
    assert len(source.readers()) == 3
    assert [(item.content, item.line) for item in items(source)] == [("d", 2), ("c", 3), ("b", 4), ("a", 5)]
    assert source.fingerprint() != DatasetSource(dataset).fingerprint()


def test_an_iterable_dataset_is_known_by_its_definition(dataset):
    source = as_source(dataset.to_iterable_dataset())
    assert source.identity() == as_source(dataset.to_iterable_dataset()).identity()
    assert source.identity() != as_source(dataset.to_iterable_dataset().skip(1)).identity()
    assert texts(source, pickled=False) == texts(source, pickled=False) == list("abcde")


@pytest.mark.slow
def test_a_streamed_file_has_one_fingerprint_in_every_process_until_it_is_edited(tmp_path):
    script = (
        "from datasets import load_dataset; from lm_datamodules.sources import as_source;"
        "print(as_source(load_dataset('text', data_files='a.txt', streaming=True)['train']).identity())"
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HOME": str(tmp_path)}

    def identity():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=offline)

    (tmp_path / "a.txt").write_text("a")
    before = identity()
    assert identity() == before
    (tmp_path / "a.txt").write_text("b")
    assert identity() != before


def test_a_saved_dataset_is_a_folder_like_any_other(dataset, tmp_path):
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path)
    assert texts(FileSource(tmp_path / "train")) == list("abcde")
    with pytest.raises(SourceError, match="'test', 'train'"):
        texts(FileSource(tmp_path))


def test_as_source(dataset):
    for value in ("absent.txt", Path("absent"), ["a.txt", Path("b.txt")]):
        source = as_source(value)
        assert isinstance(source, FileSource)
        assert as_source(source) is source
    for value in (iter("ab"), [{"text": "a"}], ["a poem\nin lines"]):
        with pytest.raises(ConfigError, match="IterableSource"):
            as_source(value)
    with pytest.raises(ConfigError, match="train"):
        as_source(datasets.DatasetDict(train=dataset))


def test_python_docs_are_three_different_corpora_of_short_documents():
    parts = {part: texts(PythonDocsSource(part)) for part in ("docstrings", "reference", "code")}
    for documents in parts.values():
        assert 300_000 < sum(map(len, documents)) < 1_500_000
        assert len(set(documents)) == len(documents) > 100
    sentence = "A decorator indicating abstract methods."
    assert [part for part, documents in parts.items() if sentence in "".join(documents)] == ["docstrings"]
    assert "def abstractmethod(funcobj):" in "".join(parts["code"])
    assert len({PythonDocsSource(part).fingerprint() for part in parts}) == 3
