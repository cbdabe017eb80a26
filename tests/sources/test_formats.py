import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from lm_datamodules.errors import BadRecordError, SourceError
from lm_datamodules.sources import FileSource, files
from lm_datamodules.sources.formats import streams
from tests.support.reading import items, skipped, texts, write

TEXTS = ["Café, please; now.", 'She said "hi"\nand left.', "007", "2020-01-01", "null", "a\u2028b"]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
COMPRESSORS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}


def table(delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([ROWS[0], *map(dict.values, ROWS)])
    return out.getvalue()


def columnar(new_writer):
    out, data = io.BytesIO(), pa.Table.from_pylist(ROWS)
    with new_writer(out, data.schema) as writer:
        writer.write_table(data, 2)
    return out.getvalue()


TEXTUAL = {
    "a.txt": "\n<|endoftext|>\n".join(TEXTS) + "\n",
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False) + "\n",
    "a.csv": table(","),
    "semicolons.csv": table(";"),
    "a.tsv": table("\t"),
}
BINARY = {
    "a.parquet": columnar(pq.ParquetWriter),
    "file.arrow": columnar(pa.ipc.new_file),
    "stream.arrow": columnar(pa.ipc.new_stream),
}
SAMPLES = {name: text.encode() for name, text in TEXTUAL.items()} | BINARY
SPELLINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: f"\n \n{text}\n\n",
    "no final newline": lambda text: text[:-1],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_reads_plain_compressed_and_without_an_extension(tmp_path, name):
    copies = {name: SAMPLES[name], name.upper(): SAMPLES[name], "data": SAMPLES[name]}
    copies |= {f"{name}.{suffix}": compress(SAMPLES[name]) for suffix, compress in COMPRESSORS.items()}
    for copy, data in copies.items():
        assert texts(FileSource(write(tmp_path / copy, data))) == TEXTS, copy


@pytest.mark.parametrize("name", TEXTUAL)
def test_other_spellings_give_the_clean_files_documents(tmp_path, name):
    for spelling, respell in SPELLINGS.items():
        assert texts(FileSource(write(tmp_path / name, respell(TEXTUAL[name])))) == TEXTS, spelling


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.json", '{"text": "a"}\n{"text": "b"}\n'),
        ("array.jsonl", '[{"text": "a"}, {"text": "b"}]\n'),
        ("strings.json", '["a", "b"]'),
        ("pretty.jsonl", '{\n "text": "a"\n}\n{\n "text": "b"\n}'),
        ("nan.jsonl", '{"text": "a", "score": NaN}\n\ufeff{"text": "b"}'),
        ("padded.csv", '"id", "text"\n1, a\n2, "b"'),
        ("hint.csv", "sep=;\nid;text\n1;a\n;\n2;b;\n"),
        ("title.csv", "My export,\n\nid, Text\n1,a\nid, Text\n2,b"),
    ],
)
def test_layouts_that_exports_have(tmp_path, name, content):
    assert texts(FileSource(write(tmp_path / name, content))) == ["a", "b"]


def test_tables_keep_commas_quotes_and_long_fields(tmp_path):
    assert texts(FileSource(write(tmp_path / "a.csv", 'text\na, b\n"c, d"\n'))) == ["a, b", "c, d"]
    assert texts(FileSource(write(tmp_path / "a.tsv", 'n\ttext\n1\t"Hi," I said\n'))) == ['"Hi," I said']
    assert texts(FileSource(write(tmp_path / "b.csv", "n,text\n1," + "a" * 200_000))) == ["a" * 200_000]


def test_a_value_called_text_is_not_taken_for_the_header(tmp_path):
    with pytest.raises(BadRecordError, match="'kind', 'body'"):
        texts(FileSource(write(tmp_path / "a.csv", "kind,body\ntext,a\ntext,b\n")))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [("\n a\nb\n \n\n--\nc\n", 1)]),
        ({"split": "lines"}, [(" a", 2), ("b", 3), ("--", 6), ("c", 7)]),
        ({"split": "paragraphs"}, [(" a\nb", 2), ("--\nc", 6)]),
        ({"separator": "--"}, [(" a\nb", 2), ("c", 7)]),
    ],
)
def test_text_is_cut_as_asked(tmp_path, settings, expected):
    source = FileSource(write(tmp_path / "a.txt", "\n a\nb\n \n\n--\nc"), **settings)
    assert [(item.content, item.line) for item in items(source)] == expected


def test_split_file_keeps_the_separator_as_text(tmp_path):
    path = write(tmp_path / "a.txt", "a<|endoftext|><|endoftext|>b\n")
    assert texts(FileSource(path, split="file")) == ["a<|endoftext|><|endoftext|>b\n"]
    assert (texts(FileSource(path)), skipped(FileSource(path))) == (["a", "b"], ["empty"])


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n{"text": "b"}', "broken JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "\xff"}\n{"text": "b"}', "bad UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n' + b"[" * 100_000 + b'\n{"text": "b"}', "nested too deeply"),
        ("a.json", b'[\n"a",\n"\xff", "b"]', "bad UTF-8"),
        ("a.txt", b"a<|endoftext|>\nfine\n\xff<|endoftext|>b", "bad UTF-8"),
        ("a.csv", b"n,text\n1,a\n2,\xff\n3,b", "bad UTF-8"),
        ("a.csv", b"n,text\n1,a\n2,one, two\n3,b", "wrong number of fields"),
        ("a.csv", b'n,text\n1,a\n2,"x"y\n3,b', "bad CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_record_names_its_line_or_is_skipped(tmp_path, name, content, reason):
    path = write(tmp_path / name, content)
    with pytest.raises(BadRecordError, match=f"{name}, line 3: .*on_error"):
        texts(FileSource(path))
    lenient = FileSource(path, on_error="skip")
    assert (texts(lenient), skipped(lenient)) == (["a", "b"], [reason])


def test_a_legacy_encoding_can_be_named(tmp_path):
    assert texts(FileSource(write(tmp_path / "a.txt", b"caf\xe9\n"), encoding="cp1252")) == ["café\n"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_damaged_archive_is_never_a_shorter_corpus(tmp_path, suffix):
    member = COMPRESSORS[suffix](SAMPLES["a.jsonl"])
    path = tmp_path / f"a.jsonl.{suffix}"
    assert texts(FileSource(write(path, member * 2))) == TEXTS * 2
    for data in (b"", member[:20], member[:-1], member + member[:-5], member + b"?" + member[1:]):
        with pytest.raises(SourceError, match="archive"):
            texts(FileSource(write(path, data), on_error="skip"))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *((name, data[:-8]) for name, data in BINARY.items()),
        ("empty.parquet", b""),
        ("empty.arrow", b""),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}'),
        ("a.json", b'[{"text": "a"},\n'),
        ("a.json", b"[" * 100_000),
        ("a.json", b'// note\n[\n"a",\n"b"\n]'),
        ("a.csv", b'n,text\n1,"a\n2,b\n'),
        ("a.txt", "abc".encode("utf-16")[:-1]),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n"),
        ("a.dat", bytes(range(128))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_to_its_end_is_an_error_even_when_skipping(tmp_path, name, data):
    with pytest.raises(SourceError, match=name):
        texts(FileSource(write(tmp_path / name, data), on_error="skip"))


def test_a_zip_archive_is_named_as_such(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "a")
    with pytest.raises(SourceError, match="zip archive"):
        texts(FileSource(tmp_path / "a.zip"))


@pytest.mark.parametrize(
    ("name", "template"), [("a.jsonl", '"a"\n"%s"\n"b"'), ("a.json", '["a",\n"%s"]'), ("a.csv", "text\n%s")]
)
def test_a_record_over_the_limit_is_refused(tmp_path, monkeypatch, name, template):
    monkeypatch.setattr(streams, "MAX_RECORD_BYTES", 100)
    with pytest.raises(SourceError, match=r"line 2: .*over the limit"):
        texts(FileSource(write(tmp_path / name, template % ("x" * 200))))


def test_parquet_is_cut_at_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 1)
    source = FileSource(write(tmp_path / "a.parquet", BINARY["a.parquet"]))
    assert len(source.readers()) == 3
    assert [(item.line, item.content) for item in items(source)] == list(enumerate(TEXTS, 1))


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
def test_long_documents_are_never_held(tmp_path, suffix):
    document = "".join(f"line é {n * n}\n" for n in range(50_000)) * 40 + "end"
    data = f"{document}\n<|endoftext|>\n{document}\n".encode()
    compress = {"": bytes, ".gz": lambda data: gzip.compress(data, 1), ".zst": zstandard.compress}[suffix]
    source = FileSource(write(tmp_path / f"a.txt{suffix}", compress(data)))
    tracemalloc.start()
    try:
        sizes = [sum(map(len, item.content.blocks())) for reader in source.readers() for item in reader()]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sizes == [len(document)] * 2
    assert peak < len(document) * 0.75
