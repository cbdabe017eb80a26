"""The filters on text, lengths and unwanted values."""

import pytest

from lm_datamodules import FileSource, IterableSource
from lm_datamodules.errors import BadRecordError, ConfigError
from lm_datamodules.sources.formats import text
from tests.support.reading import texts, write

VALUES = ["en", "de", "", None, float("nan"), ["de", "fr", "it"], [{"role": "user", "content": "As an AI"}]]


def kept(values, **conditions):
    records = [{"text": str(number), "value": value} for number, value in enumerate(values)]
    return list(map(int, texts(IterableSource(records, cache_key="v1", filters={"value": conditions}))))


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"none_of": ["de", "sv"]}, [0, 2, 3, 4, 6]),
        ({"matches": "e$"}, [1, 5]),
        ({"matches": ["^en", "(?i)as an ai"]}, [0, 6]),
        ({"not_matches": "e$|AI"}, [0, 2, 3, 4]),
        ({"min_length": 2}, [0, 1, 5]),
        ({"max_length": 1}, [2, 6]),
        ({"min_length": 1, "max_length": 2, "none_of": ["en"]}, [1, 6]),
    ],
)
def test_each_operator_on_texts_nulls_and_lists(conditions, expected):
    assert kept(VALUES, **conditions) == expected


def test_numbers():
    assert kept([3, "3", 4, 31], none_of=[3]) == [2, 3]
    assert kept([3, "3", 4, 31], matches="^3") == [0, 1, 3]
    with pytest.raises(BadRecordError, match="need a text or a list in column 'value'"):
        kept([3], min_length=1)


def test_a_streamed_text_is_filtered_like_a_short_one(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LONG_TEXT_BYTES", 4)
    path = write(tmp_path / "a.txt", "äöüäö\nabcdef\n")
    for conditions in ({"max_length": 5}, {"matches": "^ä.*ö$"}, {"not_matches": "cd"}):
        assert texts(FileSource(path, split="lines", filters={"text": conditions})) == ["äöüäö"]


@pytest.mark.parametrize(
    "conditions",
    [{"matches": "("}, {"matches": 3}, {"not_matches": []}, {"none_of": "de"}, {"min_length": -1},
     {"max_length": 1.5}, {"min_length": True}, {"min_length": 3, "max_length": 2}],
)  # fmt: skip
def test_a_wrong_operand_is_refused(conditions):
    with pytest.raises(ConfigError, match="The filter on 'value'"):
        kept([], **conditions)
