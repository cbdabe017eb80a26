import pytest
import xxhash

from lm_datamodules.errors import ConfigError, SourceError
from lm_datamodules.sources import FileSource, IterableSource
from lm_datamodules.store.checking import LONG_DOCUMENT
from lm_datamodules.store.sharing import check_shared_rules
from tests.store.helpers import build, contents, corpus, expected, ids, is_held_out
from tests.support import data
from tests.support.data import documents, write_jsonl


def sides(splits):
    return {name: data.texts(ids(split)) for name, split in splits.items()}


def of(texts, **settings):
    return sides(build(IterableSource(texts, cache_key=repr(texts)), **settings))


def lowest(texts):
    return min(texts, key=lambda text: xxhash.xxh3_64_intdigest(text.encode()))


def test_the_hash_decides(source, texts, small):
    assert contents(build(source)) == expected(texts)
    assert 55 < len(sides(build(source))["val"]) < 105


def test_the_rule_is_the_same_in_every_release():
    texts = [f"text {number}" for number in range(40)]
    assert of(texts)["val"] == ["text 14", "text 15", "text 34"]


def test_duplicates_fall_on_one_side_in_any_order(texts):
    found = of(texts + texts[::-1])
    assert set(found["val"]) == set(filter(is_held_out, texts))
    assert not set(found["val"]) & set(found["train"])
    assert len(found["val"]) + len(found["train"]) == 2 * len(texts)


def test_no_fraction_or_a_validation_source_holds_nothing_out(source, texts, tmp_path):
    assert sides(build(source, val_fraction=0)) == {"train": texts}
    own = write_jsonl(tmp_path / "val.jsonl", texts[:5])
    assert sides(build(source, val_source=own, val_docs=3)) == {"train": texts, "val": texts[:3]}


@pytest.mark.parametrize("from_file", [False, True])
def test_a_long_document_gives_its_tail(tmp_path, monkeypatch, from_file):
    monkeypatch.setattr("lm_datamodules.sources.formats.text.LONG_TEXT_BYTES", 1000)
    text = " é ".join(documents("A", 4000))[:199_999] + "\n"
    (tmp_path / "book.txt").write_text(text)
    found = (
        sides(build(str(tmp_path / "book.txt"), holdout="tail")) if from_file else of([text], holdout="tail")
    )
    assert found == {"train": [text[:180_000]], "val": [text[180_000:]]}


@pytest.mark.parametrize("fraction", [0.001, 0.01, 0.1, 0.9])
@pytest.mark.parametrize("length", [70_000, 400_000])
def test_or_by_default_stretches_from_all_through_it(length, fraction):
    text = " ".join(f"é{number}" for number in range(length))[:length]
    found = of([text], val_fraction=fraction)
    starts = [text.index(stretch) for stretch in found["val"]]
    middles = [
        (start + len(stretch) / 2) / length for start, stretch in zip(starts, found["val"], strict=True)
    ]
    assert middles == pytest.approx([(number + 0.5) / len(starts) for number in range(len(starts))], abs=0.01)
    assert len(starts) >= 2 and sum(map(len, found["val"])) == pytest.approx(length * fraction, rel=0.15)
    assert all(stretch.startswith(" é") for stretch in found["val"])
    for stretch in found["val"]:
        text = text.replace(stretch, "", 1)
    assert found["train"] == [text]


@pytest.mark.parametrize("fraction", [1e-9, 0.3, 0.5, 1 - 1e-9])
def test_no_character_of_a_tiny_text_is_lost_or_doubled(fraction):
    for length in range(2, 27):
        text = "a bcd efg hijk lmnopqrstuv"[:length].strip() + "z"
        found = of([text], val_fraction=fraction)
        assert sorted("".join(found["train"] + found["val"])) == sorted(text)


def test_long_means_over_65536_characters(texts):
    whole, cut = "é" * LONG_DOCUMENT, "ü" * (LONG_DOCUMENT + 1)
    found = of([*texts, whole, cut], holdout="tail")
    assert whole in found["val" if is_held_out(whole) else "train"]
    assert (found["train"][-1], found["val"][-1]) == (cut[6554:], cut[:6554])


def test_a_long_chat_stays_whole(texts):
    chat = {"messages": [{"role": "user", "content": "x" * 100_000}]}
    found = of([*texts, chat])
    assert [text for side in found.values() for text in side if "x" * 9 in text] == [
        "user:\n" + "x" * 100_000
    ]


@pytest.mark.parametrize("fraction", [1e-9, 1 - 1e-9])
def test_a_tiny_source_holds_out_its_lowest_hash(texts, fraction, caplog):
    few = texts[:4] * 2
    held = lowest(few)
    assert of(few, val_fraction=fraction) == {"train": [t for t in few if t != held], "val": [held] * 2}
    assert "too small for `val_fraction`" in caplog.text


def test_a_single_text_gives_part_of_itself(caplog):
    twice = ["abcdefghijklmnopqrst"] * 2
    assert of(twice, holdout="tail") == {"train": ["abcdefghijklmnopqr"] * 2, "val": ["st"] * 2}
    assert of(twice) == {"train": ["abcdfghijklmnpqrst"] * 2, "val": ["e", "o"] * 2}
    assert "part of its one text" in caplog.text


@pytest.mark.parametrize("only", ["a", {"messages": [{"role": "user", "content": "Hello there"}]}])
def test_what_cannot_be_split_is_refused(only):
    with pytest.raises(SourceError, match="one document, which can't be split"):
        of([only])


@pytest.mark.parametrize("max_tokens", [None, 10, 5000, 10**9])
def test_validation_is_the_first_val_docs_whatever_the_budget(source, texts, small, max_tokens):
    splits = build(source, max_tokens=max_tokens, val_docs=50)
    assert sides(splits)["val"] == list(filter(is_held_out, texts))[:50]
    assert ids(splits["train"]) == expected(texts)["train"][0][:max_tokens]
    assert splits["val"].store.documents == 50


def test_val_docs_can_grow_and_shrink(source, texts, small):
    for count in (5, 40, 1, None, 10**6, 7):
        assert sides(build(source, val_docs=count))["val"] == list(filter(is_held_out, texts))[:count]


def test_reading_stops_once_both_needs_are_met():
    def endless():
        yield from (f"text {number}" for number in range(10**5))
        raise AssertionError("read on")

    splits = build(IterableSource(endless, cache_key="x"), max_tokens=100, val_docs=300)
    assert (splits["train"].stream.tokens, splits["val"].store.documents) == (100, 300)


def test_stages_that_share_a_source_must_share_its_rule(source, tmp_path):
    other = write_jsonl(tmp_path / "b.jsonl", documents("B", 50))
    check_shared_rules([corpus(source), corpus(source, name="b"), corpus(other, name="c", val_fraction=0.2)])
    for second in (
        corpus([other, source], name="b", val_fraction=0.2),
        corpus(FileSource(source, max_docs=9), name="b", val_fraction=0),
        corpus(source, name="b", val_source=other),
        corpus(source, name="b", holdout="tail"),
    ):
        with pytest.raises(ConfigError, match="'a' and 'b' share a source"):
            check_shared_rules([corpus(source), second])
