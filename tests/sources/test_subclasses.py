"""Users' own sources, and their subclasses of ours."""

import pytest

from lm_datamodules import (
    CurriculumDataModule,
    FileSource,
    HubSource,
    PythonDocsSource,
    Source,
    StageDataModule,
)
from lm_datamodules.errors import BadRecordError, ConfigError
from tests.support import data as support
from tests.support.hub import hub_fixture  # noqa: F401
from tests.support.reading import items, texts, write

BROKEN = b'{"text": "a"}\n{"te\n{"text": "b"}\n{"te\n'


class Shouting:
    def read(self, piece):
        return (row["text"].upper() for row in super().read(piece))


class ShoutingFiles(Shouting, FileSource):
    pass


class ShoutingHub(Shouting, HubSource):
    pass


class EagerFiles(FileSource):
    def read(self, piece):
        return [row["text"].upper() for row in super().read(piece)]


@pytest.mark.parametrize("kind", [ShoutingFiles, EagerFiles, ShoutingHub])
def test_a_subclass_that_calls_super_skips_and_counts_broken_records(kind, tmp_path, request):
    where = write(tmp_path / "a.jsonl", BROKEN)
    if kind is ShoutingHub:
        request.getfixturevalue("hub").push(where := "owner/corpus", {"train.jsonl": BROKEN})
    found = sorted(item[0] for item in items(kind(where, on_error="skip")))
    assert found == ["A", "B", "broken JSON", "broken JSON"]
    with pytest.raises(BadRecordError, match=r"line 2: broken JSON.*on_error"):
        texts(kind(where))


def test_a_subclass_counts_its_own_records_for_a_range(tmp_path):
    class Twice(FileSource):
        def read(self, piece):
            return [*super().read(piece)] * 2

    path = write(tmp_path / "a.txt", "a\nb\n")
    for kind, expected in ((FileSource, ["b"]), (Twice, ["a", "b"])):
        source = kind(path, split="lines", fraction_range=(0.5, 1))
        source.attach(tmp_path)
        assert texts(source, pickled=False) == expected


def test_a_subclass_of_the_python_docs_is_read_through_its_own_method():
    class Brief(PythonDocsSource):
        def read(self, piece):
            return (text[:5] for text in super().read(piece))

    assert max(map(len, texts(Brief("reference", max_docs=3), pickled=False))) == 5


def custom(name, letter, module):
    members = {"fingerprint": lambda self: "v1", "read": lambda self, piece: support.documents(letter, 200)}
    return type(name, (Source,), members | {"__module__": module})


def two_stages(first, second, **settings):
    common = {"seq_len": 16, "batch_size": 2}
    stages = [StageDataModule(name="a", source=first, **common, val_fraction=0.3)]
    stages.append(StageDataModule(name="b", source=second, **common, **settings))
    return support.ready(CurriculumDataModule(stages=stages, tokenizer="bytes"))


@pytest.mark.filterwarnings("error::lm_datamodules.LMDataWarning")
@pytest.mark.parametrize("second_name", ["Poems", "Notes"])
def test_unrelated_sources_with_one_fingerprint_are_told_apart(second_name):
    first, second = custom("Notes", "A", "mine")(), custom(second_name, "B", "yours")()
    data = two_stages(first, second, val_fraction=0.2, test_source=custom("Exam", "C", "yours")())
    assert [support.letter_of(support.tokens(data, name)) for name in "ab"] == ["A", "B"]


def test_a_subclass_still_shares_its_parents_text():
    parent = custom("Notes", "A", "mine")

    class Upper(parent):
        def read(self, piece):
            return map(str.upper, super().read(piece))

    with pytest.raises(ConfigError, match="share a source"):
        two_stages(parent(), Upper(), val_fraction=0.2)


def test_a_store_that_a_namesake_built_is_not_taken():
    support.stage(source=custom("Notes", "A", "mine")())
    assert support.letter_of(support.tokens(support.stage(source=custom("Notes", "B", "yours")()))) == "B"
