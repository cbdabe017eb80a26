"""Block size, piece size and the size at which a text counts as long never change a document."""

import gzip
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lm_datamodules.files import local
from lm_datamodules.sources import FileSource, files
from lm_datamodules.sources.formats import streams
from lm_datamodules.sources.formats import text as text_format
from tests.support.reading import items, texts, write

quick = settings(max_examples=150)
sizes = st.tuples(st.integers(1, 20), st.integers(1, 40), st.integers(0, 12))
ATOMS = ["a", "é", "😀", " ", "\t", "\n", "\n\n", "\r\n", "\r", "-", "--", "<|endoftext|>", "<|", "\xa0"]
prose = st.lists(st.sampled_from(ATOMS), max_size=30).map("".join)
modes = st.sampled_from(
    [{}, {"separator": "--"}, *({"split": way} for way in ("file", "lines", "paragraphs"))]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Each file is hashed anew here, so there is no remembered stamp to protect.
        patch.setattr(local, "_outwait_clock_tick", lambda *_: None)
        yield tmp_path_factory.mktemp("chunking")


def chunked(source, block, piece, long):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "BLOCK_BYTES", block)
        patch.setattr(files, "PIECE_BYTES", piece)
        patch.setattr(text_format, "LONG_TEXT_BYTES", long)
        return items(source)


def expected_texts(text, split="auto", separator="<|endoftext|>"):
    text = re.sub("\r\n?", "\n", text)
    if split == "file" or (split == "auto" and separator not in text):
        parts = [text.removesuffix("\n") + "\n"]
    else:
        border = {"auto": re.escape(separator), "lines": "\n", "paragraphs": "\n[ \t]*\n"}[split]
        parts = [re.sub(r"\A[ \t\n]*\n|\n[ \t\n]*\Z", "", part) for part in re.split(border, text)]
    return [part for part in parts if part.strip()]


@quick
@given(prose, modes, sizes, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans())
def test_text(folder, text, mode, sizes, encoding, compress):
    data = text.encode(encoding)
    source = FileSource(write(folder / "a.txt", gzip.compress(data) if compress else data), **mode)
    assert texts(source) == expected_texts(text, **mode)
    assert chunked(source, *sizes) == items(source)


@quick
@given(prose, prose, modes, sizes)
def test_text_with_a_bad_byte(folder, before, after, mode, sizes):
    source = FileSource(
        write(folder / "a.txt", before.encode() + b"\xc3" + after.encode()), on_error="skip", **mode
    )
    assert ("bad UTF-8",) in items(source)
    assert chunked(source, *sizes) == items(source)


@quick
@given(
    st.lists(
        prose.map(lambda text: json.dumps({"text": text}, ensure_ascii=False))
        | st.sampled_from(["", " ", '{"te']),
        max_size=8,
    ),
    st.sampled_from(["\n", "\r\n"]),
    sizes,
)
def test_jsonl(folder, lines, newline, sizes):
    source = FileSource(write(folder / "a.jsonl", newline.join(lines)), on_error="skip")
    records = [(json.loads(line)["text"], number) for number, line in enumerate(lines, 1) if "}" in line]
    documents = [(item.content, item.line) for item in items(source) if len(item) == 3]
    assert documents == [record for record in records if record[0].strip()]
    assert chunked(source, *sizes) == items(source)


@quick
@given(st.lists(prose, max_size=8), st.sampled_from([None, 1]), st.booleans(), sizes)
def test_json_array(folder, values, indent, escape, sizes):
    rows = [{"score": -1.5e-7, "text": value, "ok": False} for value in values]
    source = FileSource(write(folder / "a.json", json.dumps(rows, indent=indent, ensure_ascii=escape)))
    assert texts(source) == [value for value in values if value.strip()]
    assert chunked(source, *sizes) == items(source)
