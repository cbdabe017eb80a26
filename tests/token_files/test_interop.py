"""Both directions against the real datatrove and megatron-core packages: `pytest -m interop`."""

from itertools import accumulate, chain

import numpy as np
import pytest

from lm_datamodules.token_files.export import export
from lm_datamodules.token_files.survey import Vocabulary
from tests.support.token_files import attached, datatrove, ends_of, ids_of, stream_of

pytestmark = pytest.mark.interop

SIZES = [1000, 70_000]


def needs(module, package):
    return pytest.importorskip(module, reason=f"{package} is not installed", exc_type=ImportError)


def make_documents(size):
    """Of different lengths, and closed by EOS, which is the largest id."""
    return [
        [(31 * number + 7919 * at) % (size - 1) for at in range(3 + number)] + [size - 1]
        for number in range(40)
    ]


def read(path, size, tmp_path):
    return stream_of(attached(path, tmp_path / "cache"), size, size - 1)


def documents_of(stream):
    ids = ids_of(stream)
    return [ids[start:stop] for start, stop in zip([0, *ends_of(stream)], ends_of(stream), strict=False)]


def exported(format, size, tmp_path, loss=None):
    stream = read(datatrove(tmp_path / "in.ds", make_documents(size), "<u4", loss), size, tmp_path)
    export(
        {"s": {"train": stream}}, tmp_path / "out", format=format, vocabulary=Vocabulary("t", size, size - 1)
    )
    return tmp_path / "out" / "s"


@pytest.fixture
def megatron():
    return needs("megatron.core.datasets.indexed_dataset", "megatron-core")


def build_with_megatron(megatron, prefix, size, lengths):
    builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", megatron.DType.optimal_dtype(size))
    for document in make_documents(size):
        builder.add_document(document, lengths(document))
    builder.finalize(f"{prefix}.idx")
    return prefix


@pytest.mark.parametrize("size", SIZES)
def test_we_read_what_megatron_writes(megatron, size, tmp_path):
    prefix = build_with_megatron(megatron, tmp_path / "a_text_sentence", size, lambda ids: [2, len(ids) - 2])
    assert documents_of(read(prefix, size, tmp_path)) == make_documents(size)


@pytest.mark.parametrize("size", SIZES)
def test_megatron_reads_what_we_write(megatron, size, tmp_path):
    ours = exported("megatron", size, tmp_path) / "train"
    dataset = megatron.IndexedDataset(str(ours))
    assert [dataset[number].tolist() for number in range(len(dataset))] == make_documents(size)
    theirs = build_with_megatron(megatron, tmp_path / "theirs", size, lambda ids: [len(ids)])
    for suffix in (".bin", ".idx"):
        assert ours.with_suffix(suffix).read_bytes() == theirs.with_suffix(suffix).read_bytes()


def tokenize_with_datatrove(folder, size, **settings):
    """Runs its DocumentTokenizer, with each document's first word left out of the loss."""
    pipeline = needs("datatrove.pipeline.tokens", "datatrove")
    from datatrove.data import Document
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {f"w{number}": number for number in range(size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(path := str(folder.parent / "tokenizer.json"))
    texts = [" ".join(f"w{token}" for token in document[:-1]) for document in make_documents(size)]
    step = pipeline.DocumentTokenizer(
        str(folder), path, eos_token=f"w{size - 1}", save_loss_metadata=True, seed=0, **settings
    )
    step.run(Document(text, "", metadata={"no_loss_ranges": [(0, text.index(" ") + 1)]}) for text in texts)
    return folder


def first_words_masked(documents):
    return [int(at > 0) for document in documents for at in range(len(document))]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("merged", [False, True])
def test_we_read_what_datatrove_writes(size, merged, tmp_path):
    folder = tokenize_with_datatrove(tmp_path / "theirs", size, max_tokens_per_file=300)
    if merged:
        from datatrove.pipeline.tokens import DocumentTokenizerMerger

        inputs, folder = str(folder), tmp_path / "merged"
        DocumentTokenizerMerger(
            inputs, str(folder), "all", max_tokens_per_file=400, save_loss_metadata=True
        ).run()
    assert len(list(folder.glob("*.ds"))) > 1
    stream = read(folder, size, tmp_path)
    assert sorted(documents_of(stream), key=len) == make_documents(size)
    assert stream.read_mask(0, stream.tokens).tolist() == first_words_masked(documents_of(stream))


def test_we_read_datatroves_shuffled_chunks(tmp_path):
    folder = tokenize_with_datatrove(tmp_path / "theirs", 1000, shuffle_chunk_size=64)
    from datatrove.utils.dataset import DatatroveFolderDataset

    rows = DatatroveFolderDataset(str(folder), 63, "*.ds")
    expected = [token for number in range(len(rows)) for token in rows[number]["input_ids"].tolist()]
    assert ids_of(read(folder, 1000, tmp_path)) == expected


@pytest.mark.parametrize("size", SIZES)
def test_datatrove_reads_what_we_write(size, tmp_path):
    datasets = needs("datatrove.utils.dataset", "datatrove")
    documents = make_documents(size)
    ours = exported("datatrove", size, tmp_path, first_words_masked(documents)) / "train"
    width, count = (ours / "train.ds.metadata").read_text().partition("|")[2].splitlines()[:2]
    whole = datasets.DatatroveFolderDataset(
        str(ours), int(count) - 1, "*.ds", token_size=int(width), return_positions=True
    )[0]
    assert whole["input_ids"].tolist() == list(chain(*documents))
    assert np.flatnonzero(whole["positions"] == 0).tolist() == [0, *accumulate(map(len, documents[:-1]))]
    (theirs,) = tokenize_with_datatrove(tmp_path / "theirs", size, shuffle_documents=False).glob("*.ds")
    for suffix in (".ds", ".ds.index", ".ds.loss"):
        assert (ours / f"train{suffix}").read_bytes() == theirs.with_suffix(suffix).read_bytes()
