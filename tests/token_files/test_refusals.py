"""Ready-made tokens that would train on something else than text: padding, or another tokenizer's ids."""

import json
import shutil

import numpy as np
import pytest

from lm_datamodules import TokenArraySource, TokenFileSource
from lm_datamodules.cli import main
from lm_datamodules.errors import ConfigError, SourceError
from tests.support.data import documents, rows, stage, tokens, write_jsonl
from tests.support.token_files import EOS, datatrove, llmc, megatron, nanogpt
from tests.support.tokenizers import byte_alphabet, hub_tokenizer_or_skip, write_tokenizer

DOCUMENTS = [[*text.encode(), EOS] for text in documents("A", 40, words=(1, 3))]
IDS = [id_ for document in DOCUMENTS for id_ in document]


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def padded(pad_id, left=False):
    fill = [[pad_id] * (64 - len(document)) for document in DOCUMENTS]
    return np.array([pad + ids if left else ids + pad for ids, pad in zip(DOCUMENTS, fill, strict=True)])


def saved(array):
    np.save("a.npy", array)
    return "a.npy"


def served(source, **settings):
    return tokens(stage(source=source, val_fraction=0, **settings))


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("pad_id", [0, EOS, 32, 7])
def test_padded_rows_are_refused_unless_allowed(pad_id, left):
    array = padded(pad_id, left)
    with pytest.raises(SourceError, match=rf"the id {pad_id}, which looks like padding.*allow_padding=True"):
        served(saved(array))
    assert served(TokenFileSource("a.npy", allow_padding=True)) == array.ravel().tolist()


@pytest.mark.parametrize("pad_id", [0, EOS])
@pytest.mark.parametrize("kind", ["npy", "array", "nanogpt", "llmc", "megatron", "datatrove"])
def test_padding_is_refused_in_every_form(kind, pad_id, tmp_path):
    array = padded(pad_id)
    source = {
        "npy": lambda: saved(array.ravel()),
        "array": lambda: TokenArraySource(array.ravel()),
        "nanogpt": lambda: nanogpt(tmp_path / "a.bin", array.ravel()),
        "llmc": lambda: llmc(tmp_path / "a.bin", array.ravel()),
        "megatron": lambda: megatron(tmp_path / "a.bin", array.tolist()),
        "datatrove": lambda: datatrove(tmp_path / "a.ds", array.tolist()),
    }[kind]()
    padding = array.size - len(IDS) + len(DOCUMENTS) * (pad_id == EOS)
    with pytest.raises(SourceError, match=f"{padding / array.size:.0%} of the targets"):
        served(source)
    with pytest.raises(SourceError, match="padding"):
        stage(source=TokenArraySource(IDS), val_source=source)


def test_padding_is_found_at_the_ends_of_long_rows():
    array = np.tile(np.arange(1, 8193, dtype=np.uint16) % 250 + 1, (512, 1))
    array[:, -1000:] = 0
    with pytest.raises(SourceError, match=r"1[123]% of the targets"):
        served(TokenArraySource(array.ravel()))
    assert len(served(TokenArraySource(array.ravel(), allow_padding=True))) == array.size


@pytest.mark.filterwarnings("error::lm_datamodules.LMDataWarning")
def test_what_is_not_padding(tmp_path):
    packed = np.array(IDS[:640]).reshape(10, 64)
    assert served(saved(packed)) == IDS[:640]
    indented = list(b"def f():\n        return 1\n" * 20)
    assert served(TokenArraySource(indented)) == indented
    spaces = ([0] * 8 + [20, 21]) * 20  # In "chars", id 0 is the space.
    assert served(TokenArraySource(spaces), tokenizer="chars") == spaces
    empty_documents = [1, 2, 3, EOS, EOS, EOS] * 20
    assert served(TokenArraySource(empty_documents)) == empty_documents
    array = padded(0)
    masked = datatrove(tmp_path / "a.ds", array.tolist(), loss=(array != 0).ravel().tolist())
    assert served(masked, seq_len=64, packing="best_fit") == array.ravel().tolist()


def test_the_settings_leave_a_position_valid(tmp_path):
    path = datatrove(tmp_path / "a.ds", DOCUMENTS)
    loader = stage(source=path).train_dataloader()
    expected = rows(stage(source=path).train_dataloader())
    next(iter(loader))
    source = TokenFileSource(path, allow_padding=True, check_tokenizer=False, allow_403=True)
    resumed = stage(source=source).train_dataloader()
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == expected[4:]


@pytest.mark.parametrize("setting", ["allow_padding", "check_tokenizer", "allow_403"])
def test_a_flag_is_not_a_word(setting):
    with pytest.raises(ConfigError, match=f"{setting} must be true or false"):
        TokenFileSource("a.bin", **{setting: "false"})


def test_any_shard_that_names_another_tokenizer_is_refused(tmp_path):
    datatrove(tmp_path / "shards" / "0.ds", DOCUMENTS)
    datatrove(tmp_path / "shards" / "1.ds", DOCUMENTS[:1], name="gpt2")
    with pytest.raises(SourceError, match=r"1\.ds says .* 'gpt2', but .* 'bytes'.*check_tokenizer=False"):
        served("shards")
    assert served(TokenFileSource("shards", check_tokenizer=False)) == IDS + DOCUMENTS[0]


@pytest.mark.parametrize(
    "name", ["org/My-BPE", "my_bpe", "/gone/my-bpe/tokenizer.json", "\ufeffmy-bpe", "Unknown Tokenizer", ""]
)
def test_other_spellings_of_the_name_are_the_same_tokenizer(name, tmp_path):
    tokenizer = write_tokenizer(tmp_path / "models" / "my-bpe")
    assert served(datatrove(tmp_path / "a.ds", DOCUMENTS, name=name), tokenizer=tokenizer) == IDS


def test_gpt2_is_known_by_its_short_name(tmp_path):
    path = datatrove(tmp_path / "a.ds", DOCUMENTS, name="gpt2")
    assert served(path, tokenizer=hub_tokenizer_or_skip("openai-community/gpt2")) == IDS


def test_a_transformers_object_is_known_by_the_name_that_it_was_loaded_from(tmp_path):
    auto = pytest.importorskip("transformers").AutoTokenizer
    loaded = auto.from_pretrained(write_tokenizer(tmp_path / "models" / "mine"))
    assert served(datatrove(tmp_path / "a.ds", DOCUMENTS, name="org/mine"), tokenizer=loaded) == IDS


def other_tokenizer(folder):
    vocab = {char: id_ for id_, char in enumerate(reversed(byte_alphabet()))}
    return write_tokenizer(folder, model={"type": "BPE", "vocab": vocab, "merges": []})


def test_a_local_tokenizer_is_compared_by_its_vocabulary_and_not_its_name(tmp_path):
    maker = write_tokenizer(tmp_path / "first" / "bpe")
    path = datatrove(tmp_path / "a.ds", DOCUMENTS, name=maker)
    assert served(path, tokenizer=write_tokenizer(tmp_path / "copy", chat_template="{{ messages }}")) == IDS
    with pytest.raises(SourceError, match="first/bpe"):
        served(path, tokenizer=other_tokenizer(tmp_path / "second" / "bpe"))


def test_files_beside_the_tokens_name_the_tokenizer_too(tmp_path):
    path = nanogpt(tmp_path / "data" / "train.bin", IDS)
    description = path.with_name("meta.json")
    description.write_text(json.dumps({"tokenizer": "gpt2"}), encoding="utf-8-sig")
    with pytest.raises(SourceError, match=r"meta\.json says .* 'gpt2'"):
        served(path)
    description.write_text(json.dumps({"tokenizer": "bytes"}))
    assert served(path) == IDS
    shutil.copy(other_tokenizer(tmp_path / "other") / "tokenizer.json", path.parent)
    with pytest.raises(SourceError, match=r"data/tokenizer\.json"):
        served(path)


def test_a_part_of_a_store_is_trained_on_only_on_request(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", documents("A", 3000))
    store = stage(source=source, max_tokens=100, val_fraction=0).opened.splits["a"]["train"].store
    count = store.manifest.tokens
    with pytest.raises(ConfigError, match=rf"only the first {count:,} .* `max_tokens` to {count}\."):
        served(str(store.folder))
    assert len(served(str(store.folder), max_tokens=count)) == count


def test_the_command_drops_borders_on_request(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    settings = {"name": "a", "source": source, "seq_len": 2, "batch_size": 1, "val_fraction": 0}
    data = json.dumps({"tokenizer": "bytes", "stages": [settings | {"add_eos": False}]})
    main(["export", "--data", data, "--format", "nanogpt", "--output", "out", "--drop-borders"])
    assert np.fromfile("out/a/train.bin", "<u2").tolist() == list(b"onetwo")
