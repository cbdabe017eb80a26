"""A folder or a glob that holds several splits."""

import pytest

from lm_datamodules import FileSource, WikiTextDataModule
from lm_datamodules.errors import SourceError
from tests.support import data as support
from tests.support.reading import texts, write


def filled(folder, *names):
    return [str(write(folder / name, f"The text of {name}.\n")) for name in names]


def stage(source, **settings):
    return support.stage(source=source, **{"seq_len": 4, "batch_size": 1, "val_fraction": 0} | settings)


def texts_of(data, split="train", name="a"):
    return [text[12:-2] for text in support.texts(support.tokens(data, name, split))]


@pytest.mark.parametrize("ending", ["", "/**/*.txt"])
@pytest.mark.parametrize(
    "names",
    [("wiki.train.txt", "wiki.valid.txt"), ("train/a.txt", "validation/a.txt"), ("Train-0.txt", "Val-0.txt"),
     ("corpus.txt", "test.txt"), ("dev.txt", "test.txt"), ("a-training.txt", "b-testing.txt"),
     ("trainset.txt", "validset.txt")],
)  # fmt: skip
def test_they_are_refused_unless_a_list_joins_them(tmp_path, names, ending):
    filled(tmp_path, *names)
    with pytest.raises(SourceError, match=f"several splits.*'{names[1]}'.*val_source.*resume.*a list"):
        stage(f"{tmp_path}{ending}")
    assert texts_of(stage([f"{tmp_path}{ending}"])) == list(names)


@pytest.mark.parametrize("make", [str, FileSource, lambda folder: f"{folder}/*", lambda f: f"local://{f}"])
def test_the_files_that_are_named_as_held_out_are_left_out(tmp_path, make):
    _, _, valid, test = filled(tmp_path, "train-0.txt", "train-1.txt", "valid.txt", "test.txt")
    source = make(tmp_path)
    if str(source).startswith("local"):
        valid, test = f"local://{valid}", f"local://{test}"
    with pytest.raises(SourceError, match=r"held-out text: 'test.txt'\. "):
        stage(source, val_source=valid)
    data = stage(source, val_source=valid, test_source=test)
    assert texts_of(data) == ["train-0.txt", "train-1.txt"]
    assert [texts_of(data, "val"), texts_of(data, "test")] == [["valid.txt"], ["test.txt"]]


def test_a_preset_that_regroups_its_source_leaves_them_out_too(tmp_path):
    _, valid = filled(tmp_path, "wiki.train.txt", "wiki.valid.txt")
    data = WikiTextDataModule(source=tmp_path, val_source=valid, tokenizer="bytes", seq_len=4, batch_size=1)
    assert texts_of(support.ready(data), name="wikitext") == ["wiki.train.txt"]


def test_what_is_scored_may_join_any_files_but_training_files(tmp_path):
    (train,) = filled(tmp_path, "a.txt")
    filled(tmp_path / "exams", "lambada.txt", "sums_test.txt")
    assert texts_of(stage(train, val_source=tmp_path / "exams"), "val") == ["lambada.txt", "sums_test.txt"]
    filled(tmp_path / "exams", "sums_train.txt")
    with pytest.raises(SourceError, match="several splits"):
        stage(train, val_source=tmp_path / "exams")


@pytest.mark.parametrize(
    "names", [("latest_values.txt", "train.txt"), ("test-0.txt", "test-1.txt"), ("eval.py", "train.py")]
)
def test_other_names_are_read_together(tmp_path, names):
    filled(tmp_path, *names)
    assert texts_of(stage(f"{tmp_path}/*")) == list(names)
    assert len(texts(FileSource(f"{tmp_path}/*"))) == 2
