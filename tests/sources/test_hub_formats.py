"""Whatever format a Hub data set is kept in, its text arrives unchanged."""

import gzip
import io
import json
import tarfile
import zipfile

import pytest
import zstandard

from lm_datamodules.documents import Chat, Message
from lm_datamodules.errors import SourceError
from lm_datamodules.sources import FileSource
from lm_datamodules.sources.formats import text as text_format
from lm_datamodules.sources.hub import HubSource
from lm_datamodules.sources.hub.corpora import WikiTextArticles
from tests.support.hub import card, hub_fixture, parquet, texts  # noqa: F401
from tests.support.hub_corpora import article, wikitext

TEXTS = ["007", "2020-01-01", "NA", "null", "1e3", "naïve"]
RECORDS = [{"text": text} for text in TEXTS]
LINES = "".join(f"{text}\n" for text in TEXTS).encode()
JSONL = "".join(f"{json.dumps(record)}\n" for record in RECORDS).encode()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def webdataset():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for number, text in enumerate(TEXTS):
            member = tarfile.TarInfo(f"{number}.text")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def arrow():
    import pyarrow as pa

    buffer, table = io.BytesIO(), pa.Table.from_pylist(RECORDS)
    with pa.ipc.new_stream(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def push(hub, name, content, **options):
    hub.push("owner/corpus", {"README.md": card({"default": {"train": name}}, **options), name: content})


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", lambda: JSONL, {}),
        ("with space #1.jsonl", lambda: JSONL, {}),
        ("a.jsonl.zst", lambda: zstandard.compress(JSONL), {}),
        ("a.json.gz", lambda: gzip.compress(JSONL), {}),
        ("array.json", lambda: json.dumps(RECORDS, indent=1).encode(), {}),
        ("field.json", lambda: json.dumps({"version": 1, "data": RECORDS}).encode(), {"field": "data"}),
        ("a.zip", lambda: zipped({"in/a.jsonl": JSONL, "LICENSE": b"x", "__MACOSX/a.jsonl": b"\0"}), {}),
        ("a.csv", lambda: b"Text\n" + LINES, {}),
        ("a.tsv", lambda: b"text\tid\n" + LINES.replace(b"\n", b"\t1\n"), {}),
        ("headless.csv", lambda: LINES, {"column_names": ["text"]}),
        ("a.txt", lambda: LINES, {}),
        ("cp1252.txt", lambda: LINES.decode().encode("cp1252"), {"encoding": "cp1252"}),
        ("paragraphs.txt", lambda: LINES.replace(b"\n", b"\n\n"), {"sample_by": "paragraph"}),
        ("a.arrow", arrow, {}),
        ("a.tar", webdataset, {}),
        ("cols.parquet", lambda: parquet([{"messages": "no"} | r for r in RECORDS]), {"columns": ["text"]}),
    ],
)
def test_text_stays_text(hub, name, content, options):
    push(hub, name, content(), **options)
    assert texts(HubSource("owner/corpus")) == TEXTS


def test_chats(hub):
    push(hub, "a.parquet", parquet([{"messages": [{"role": "user", "content": "Hi"}]}]))
    assert texts(HubSource("owner/corpus")) == [Chat((Message("user", "Hi"),))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.zst", lambda: zstandard.compress(JSONL * 100)[:-3]),
        ("a.parquet", lambda: parquet(RECORDS)[:-30]),
        ("a.zip", lambda: zipped({"a.jsonl": JSONL}).replace(b"007", b"008")),
    ],
)
def test_a_damaged_file_is_an_error_that_names_it(hub, name, content):
    push(hub, name, content())
    with pytest.raises(SourceError, match=rf"owner/corpus@\w{{8}}/{name}"):
        texts(HubSource("owner/corpus"))


def test_broken_json_names_its_line_or_is_skipped(hub):
    push(hub, "a.jsonl", JSONL + b'{"text": \n' + JSONL)
    with pytest.raises(SourceError, match=r"a\.jsonl, line 7: broken JSON"):
        texts(HubSource("owner/corpus"))
    assert texts(HubSource("owner/corpus", on_error="skip")) == TEXTS * 2


@pytest.mark.parametrize("config", ["wikitext-2-raw-v1", "wikitext-103-raw-v1"])
def test_wikitext_rows_are_regrouped_into_articles(hub, config):
    hub.push("Salesforce/wikitext", wikitext())
    lines = HubSource("Salesforce/wikitext", config=config, test_split="test")
    articles = WikiTextArticles(lines)
    assert texts(articles) == [article("train", number) for number in range(40)]
    assert texts(articles.own_split("test")) == [article("test", number) for number in range(5)]
    assert articles.identity() != lines.identity()


@pytest.mark.parametrize("split", ["auto", "lines", "paragraphs"])
@pytest.mark.parametrize("long_text_bytes", [50, 1 << 20])
def test_a_wikitext_file_gives_the_same_articles(tmp_path, monkeypatch, split, long_text_bytes):
    monkeypatch.setattr(text_format, "LONG_TEXT_BYTES", long_text_bytes)
    path = tmp_path / "wiki.train.raw"
    path.write_text("".join(f" \n{article('train', number)} \n" for number in range(3)))
    assert texts(WikiTextArticles(FileSource(path, split=split))) == [article("train", n) for n in range(3)]
