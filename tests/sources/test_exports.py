"""Files as pandas, wikiextractor and `split` write them."""

import bz2
import json
from pathlib import Path

import pandas
import pytest

from lm_datamodules import FileSource, HubSource
from lm_datamodules.errors import SourceError
from lm_datamodules.sources import files
from tests.support.hub import card, hub_fixture  # noqa: F401
from tests.support.reading import items, texts, write

RECORDS = Path(__file__).parents[1] / "fixtures" / "records"
SENTENCES = {
    "Heron": "A heron is a wading bird.",
    "Otter": "An otter swims in rivers.",
    "Moth": "A moth flies at night.",
}
ARTICLES = [f"{title}\n\n{sentence}" for title, sentence in SENTENCES.items()]
WIKI = (RECORDS / "wiki_doc/AA/wiki_00").read_text()


def test_what_pandas_writes_by_default_gives_its_rows():
    chats = texts(FileSource(RECORDS / "pandas_default.json"))
    assert [chat.texts() for chat in chats] == [
        ["Name a moth.", "The cinnabar."],
        ["Name a bird.", "The heron."],
    ]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_every_orient_keeps_the_frames_order(tmp_path, orient, indent):
    frame = pandas.DataFrame({"text": list("abcd"), "n": [1, 0, 1, 1]}, index=[10, 7, 2, 30])
    frame.to_json(path := tmp_path / "a.json", orient=orient, indent=indent)
    assert texts(FileSource(path, filters={"n": {"equals": 1}})) == list("acd")
    assert texts(FileSource(path, fraction_range=(0.5, 1))) == list("cd")


def test_records_that_look_like_tables_stay_records(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"turn": {"0": "a", "1": "b"}}\n{"turn": {"0": "c", "1": "d"}}\n')
    assert texts(FileSource(path, text_column="turn.1")) == ["b", "d"]


def test_a_card_may_name_the_field_of_a_tables_rows(hub):
    table = pandas.DataFrame({"text": ["a", "b"]}).to_json(orient="table").encode()
    readme = card({"default": {"train": "a.json"}}, field="data")
    hub.push("owner/corpus", {"a.json": table, "README.md": readme})
    assert texts(HubSource("owner/corpus")) == ["a", "b"]


def test_wikiextractors_folders_give_their_articles():
    assert texts(FileSource(RECORDS / "wiki_json")) == list(SENTENCES.values())
    assert texts(FileSource(RECORDS / "wiki_doc")) == ARTICLES
    assert [item.line for item in items(FileSource(RECORDS / "wiki_doc"))] == [2, 8, 14]


def test_articles_are_found_under_any_name_and_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 50)
    path = write(tmp_path / "wiki.txt", WIKI)
    assert texts(FileSource(path)) == texts(FileSource(path, format="text")) == ARTICLES
    assert texts(FileSource(write(tmp_path / "wiki_00.bz2", bz2.compress(WIKI.encode())))) == ARTICLES
    assert texts(FileSource(path, split="lines")) == [line for pair in SENTENCES.items() for line in pair]
    assert texts(FileSource(path, filters={"title": {"equals": "Otter"}})) == ARTICLES[1:2]
    assert texts(FileSource(path, split="file")) == [WIKI]


@pytest.mark.parametrize(
    ("broken", "message"),
    [(WIKI[:-10], "line 13: .*never closed"), (WIKI.replace("</doc>", "", 1), "line 1: .*never closed"),
     (WIKI + "stray\n", "line 19: .*in no <doc>")],
)  # fmt: skip
def test_broken_markup_is_refused(tmp_path, broken, message):
    with pytest.raises(SourceError, match=message):
        texts(FileSource(write(tmp_path / "wiki_00", broken)))


def test_shards_with_no_extension_are_read_and_what_comes_with_them_is_not(tmp_path):
    shards = ["a.jsonl", "b.jsonl.001", "part-00000", "sub/xaa"]
    for name in shards:
        write(tmp_path / name, json.dumps({"text": name}) + "\n")
    for name in (
        "sub/_SUCCESS",
        "sub/LICENSE",
        "SHA256SUMS",
        "Makefile",
        "a.jsonl.idx",
        "plot.png",
        "get.py",
    ):
        write(tmp_path / name, "not data")
    assert texts(FileSource(tmp_path)) == shards


@pytest.mark.parametrize("others", [["b.html"], ["b.pdf"], ["b.en"], [f"{n}.py" for n in range(6)]])
def test_a_folder_with_text_of_no_known_format_is_refused(tmp_path, others):
    for name in ("a.txt", *others):
        write(tmp_path / name, "text\n")
    with pytest.raises(SourceError, match=rf"no known format.*{others[0]}.*\*\*/\*\.txt.*format"):
        texts(FileSource(tmp_path))
    assert len(texts(FileSource(f"{tmp_path}/**/*.txt"))) == 1
    assert len(texts(FileSource(tmp_path, format="text"))) == 1 + len(others)
