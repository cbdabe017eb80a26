import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lm_datamodules.errors import ConfigError, StoreError
from lm_datamodules.sources.tokens import RandomTokenSource
from lm_datamodules.token_files import survey
from lm_datamodules.token_files.export import FORMATS, export
from lm_datamodules.token_files.survey import Vocabulary
from tests.support import token_files
from tests.support.token_files import DOCUMENTS, ENDS, EOS, IDS, attached, ends_of, ids_of, stream_of


class Bench:
    """Makes streams, exports them and reads them back, all in one folder."""

    def __init__(self, folder):
        self.folder, self.output = folder, folder / "out"

    def stream(self, documents=DOCUMENTS, **settings):
        return self.read(token_files.datatrove(self.folder / "in.ds", documents, "<u4", **settings))

    def read(self, path):
        return stream_of(attached(path, self.folder / "cache"), 2**20)

    def export(self, stream, format, size=258, **settings):
        vocabulary = Vocabulary("gpt2", size, EOS)
        (done,) = export(
            {"s": {"train": stream}}, self.output, format=format, vocabulary=vocabulary, **settings
        )
        back = self.read(self.output / done.path)
        assert back.tokens == done.tokens
        return back


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".metadata")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.mark.parametrize(
    ("format", "size", "name", "content", "dtype"),
    [
        ("nanogpt", 100_000, "train.bin", IDS, "<u2"),
        ("llmc", 65_536, "train_000000.bin", [EOS, *IDS[:-1]], "<u2"),
        ("llmc", 65_537, "train_000000.bin", [EOS, *IDS[:-1]], "<u4"),
        ("megatron", 65_499, "train.bin", DOCUMENTS, "<u2"),
        ("megatron", 65_500, "train.bin", DOCUMENTS, "<i4"),
        ("datatrove", 65_536, "train/train.ds", DOCUMENTS, "<u2"),
        ("datatrove", 65_537, "train/train.ds", DOCUMENTS, "<u4"),
    ],
)
def test_the_bytes_are_those_of_the_specification(format, size, name, content, dtype, bench, tmp_path):
    getattr(token_files, format)(tmp_path / "expected" / "s" / name, content, dtype)
    bench.export(bench.stream(), format, size)
    assert contents(bench.output) == contents(tmp_path / "expected")


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 255), max_size=12), min_size=1, max_size=5), st.integers(1, 7))
def test_block_and_file_sizes_change_nothing(tmp_path_factory, texts, block):
    documents = [[*text, EOS] for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(survey, "BLOCK_TOKENS", block)
        patch.setattr("lm_datamodules.token_files.llmc.LLMC_SHARD_TOKENS", 16 + block)
        patch.setattr("lm_datamodules.token_files.megatron.MEGATRON_SEQUENCE_TOKENS", block + 2)
        for format in FORMATS:
            bench = Bench(tmp_path_factory.mktemp(format))
            stream = bench.stream(documents)
            back = bench.export(stream, format)
            if format == "llmc" and texts[0]:
                assert ids_of(back) == [token for text in texts for token in (EOS, *text)]
            else:
                assert ids_of(back) == ids_of(stream)
            if format != "llmc":
                assert ends_of(back) == ends_of(stream)
            if format == "megatron":
                index = (bench.output / "s" / "train.idx").read_bytes()
                lengths = np.frombuffer(index, "<i4", int.from_bytes(index[18:26], "little"), 34)
                assert lengths.max() <= block + 2


@pytest.mark.parametrize("format", ["megatron", "datatrove"])
def test_a_stream_cut_inside_documents_is_closed_at_its_end(format, bench):
    back = bench.export(bench.stream().part(1, 8), format)
    assert (ids_of(back), ends_of(back)) == (IDS[1:8], [3, 5, 7])


def test_llmc_loses_no_token_of_a_cut_stream(bench):
    assert ids_of(bench.export(bench.stream().part(0, 8), "llmc")) == [EOS, *IDS[:8]]


@pytest.mark.parametrize("start", [0, 1])
def test_llmc_tokens_are_not_shifted_twice(start, bench, tmp_path):
    ids = [EOS, 1, 2, EOS, 3]
    stream = bench.read(token_files.llmc(tmp_path / "in.bin", ids)).part(start, 5)
    assert ids_of(bench.export(stream, "llmc")) == ids[start:]


def test_llmc_shards_are_even(bench, monkeypatch):
    monkeypatch.setattr("lm_datamodules.token_files.llmc.LLMC_SHARD_TOKENS", 5)
    bench.export(bench.stream(), "llmc")
    assert sorted((len(file) - 1024) // 2 for file in contents(bench.output).values()) == [3, 4, 4]


def test_nanogpt_refuses_large_ids(bench):
    with pytest.raises(ConfigError, match=r"Stage 's': .* 65,536, and the nanogpt format ends at 65,535"):
        bench.export(bench.stream([[1, 65_536, EOS]]), "nanogpt", 70_000)
    assert not bench.output.exists()


@pytest.mark.parametrize("format", ["nanogpt", "llmc", "megatron"])
def test_a_loss_mask_is_dropped_only_on_request(format, bench):
    stream = bench.stream(loss=[0, 0] + [1] * 9)
    with pytest.raises(ConfigError, match=r"2 of its train tokens .* --drop-loss-mask"):
        bench.export(stream, format)
    assert bench.export(stream, format, drop_loss_mask=True).tokens == len(IDS)


def test_datatrove_keeps_the_loss_mask_and_names_the_tokenizer(bench):
    loss = [0, 0] + [1] * 9
    back = bench.export(bench.stream(loss=loss), "datatrove")
    assert (back.read_mask(0, 11).tolist(), ends_of(back)) == (loss, ENDS)
    assert (bench.output / "s/train/train.ds.metadata").read_text().splitlines()[:2] == ["gpt2|2", "11"]


def test_datatrove_drops_the_loss_mask_on_request(bench):
    assert not bench.export(bench.stream(loss=[0] * 11), "datatrove", drop_loss_mask=True).masked


@pytest.mark.parametrize("format", ["nanogpt", "llmc"])
def test_borders_without_eos_are_dropped_only_on_request(format, bench):
    stream = bench.stream([[1, 2], [3], [4]])
    with pytest.raises(ConfigError, match=r"2 border.*--drop-borders"):
        bench.export(stream, format)
    assert ids_of(bench.export(stream, format, drop_borders=True)) == [1, 2, 3, 4]


def test_nothing_is_overwritten(bench):
    bench.output.mkdir()
    bench.export(bench.stream(), "nanogpt")
    before = contents(bench.output)
    with pytest.raises(ConfigError, match="already exists"):
        bench.export(bench.stream([[1]]), "megatron")
    assert contents(bench.output) == before and [path.name for path in bench.output.iterdir()] == ["s"]


def test_a_failed_export_leaves_nothing(bench, tmp_path):
    stream, parent = bench.stream(), tmp_path / "exports"
    stages = {"fine": {"train": stream}, "x" * 300: {"train": stream}}
    with pytest.raises(StoreError, match="Can't write"):
        export(stages, parent / "out", format="nanogpt", vocabulary=Vocabulary("gpt2", 258, EOS))
    assert not list(parent.iterdir())


def test_a_stage_stays_inside_the_output(bench):
    with pytest.raises(ConfigError, match="name of a folder"):
        export({"../s": {}}, bench.output, format="nanogpt", vocabulary=Vocabulary("gpt2", 258, EOS))


@pytest.mark.parametrize("format", FORMATS)
def test_memory_is_bounded(format, bench, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "BLOCK_TOKENS", 1 << 16)
    source = RandomTokenSource(tokens=4_000_000)
    source.attach(tmp_path / "cache")
    stages = {"s": {"train": stream_of(source)}}
    tracemalloc.start()
    try:
        export(stages, bench.output, format=format, vocabulary=Vocabulary("gpt2", 258, EOS))
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
