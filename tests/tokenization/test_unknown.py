"""`max_unknown`: text that the tokenizer drops, or maps to its unknown token."""

import json
import os
import shutil
import string

import pytest

from lm_datamodules import FileSource, Source, TokenArraySource
from lm_datamodules.errors import SourceError, TokenizerError
from lm_datamodules.tokenization.huggingface import HuggingFaceTokenizer
from tests.support.data import documents, stage, tokens, write_jsonl
from tests.support.tokenizers import CHATML, hub_tokenizer_or_skip, write_tokenizer

ENGLISH = documents("A", 200)
CHINESE = [f"第{number}班渡船早上九点离开码头。" for number in range(200)]
SPECIALS = ("<|bos|>", "<|eos|>", "<|im_start|>", "<|im_end|>", "<unk>")
UNKNOWN_ID = 4
NORMALIZING = {
    "type": "Sequence",
    "normalizers": [
        {"type": "NFKD"},
        {"type": "StripAccents"},
        {"type": "Lowercase"},
        {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "},
    ],
}


def ascii_tokenizer(folder, unknown="<unk>", extra="", normalizer=None):
    """One token for each ASCII character. Others are dropped, or a run of them becomes `unknown`."""
    vocab = {token: id_ for id_, token in enumerate([*SPECIALS, *string.printable, *extra])}
    return write_tokenizer(
        folder,
        chat_template=CHATML,
        added_tokens=[{"id": vocab[token], "content": token, "special": True} for token in SPECIALS],
        normalizer=normalizer,
        pre_tokenizer=None,
        decoder={"type": "Fuse"},
        model={"type": "BPE", "vocab": vocab, "merges": [], "unk_token": unknown, "fuse_unk": True},
    )


@pytest.fixture(params=[None, "<unk>"], ids=["drops", "unknown"])
def lossy(request, tmp_path):
    return ascii_tokenizer(tmp_path / "tokenizer", request.param)


@pytest.fixture
def corpus(tmp_path):
    return lambda texts, name="a": write_jsonl(tmp_path / f"{name}.jsonl", texts)


def chats(path, answers):
    turns = ([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in answers)
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    return str(path)


def test_a_corpus_is_refused_until_the_limit_is_raised(lossy, corpus):
    settings = {"source": corpus(CHINESE), "tokenizer": lossy}
    with pytest.raises(TokenizerError, match=r"'a': .* 94\.1% of its training text .*'第'.*`max_unknown`"):
        stage(**settings)
    with pytest.raises(TokenizerError, match=r"which is 0\.9"):
        stage(**settings, max_unknown=0.9)
    assert tokens(stage(**settings, max_unknown=0.96)) == tokens(stage(**settings, max_unknown=1))


@pytest.mark.parametrize(("split", "word"), [("val", "validation"), ("test", "test")])
def test_held_out_sets_are_checked(split, word, lossy, corpus):
    with pytest.raises(TokenizerError, match=rf"of its {word} text \(.*b\.jsonl"):
        stage(source=corpus(ENGLISH), tokenizer=lossy, **{f"{split}_source": corpus(CHINESE, "b")})


def test_the_share_is_of_all_the_text_that_is_used(lossy, corpus):
    texts = [f"{number:03}" + "a" * 97 for number in range(92)] + ["a" + "码" * 33] * 8
    settings = {"source": corpus(texts), "tokenizer": lossy, "val_fraction": 0}
    with pytest.raises(TokenizerError, match=r"7\.9%"):
        stage(**settings)
    assert len(tokens(stage(**settings, max_tokens=5000, max_unknown=0))) == 5000


def test_a_loss_at_the_end_of_a_large_file_is_found(lossy, tmp_path):
    path = tmp_path / "long.txt"
    path.write_text("some words " * 110_000 + "渡船早上 " * 10_000, encoding="utf-8")
    with pytest.raises(TokenizerError, match=r" [89]\.\d% of its training"):
        stage(source=path, tokenizer=lossy, val_fraction=0)


def test_a_long_document_that_max_tokens_cuts(lossy, tmp_path):
    path = tmp_path / "long.txt"
    path.write_text("words 渡船早上 " * 30_000, encoding="utf-8")
    with pytest.raises(TokenizerError, match=r"63\.\d%"):
        stage(source=path, tokenizer=lossy, val_fraction=0, max_tokens=1000)


def test_a_template_neither_counts_nor_hides_a_loss(lossy, tmp_path):
    assert tokens(stage(source=chats(tmp_path / "a.jsonl", ENGLISH), tokenizer=lossy, max_unknown=0))
    # The template adds 17 bytes to each, and 18 are lost.
    source = chats(tmp_path / "b.jsonl", [f"{text} 渡船早上九点" for text in ENGLISH])
    with pytest.raises(TokenizerError, match="'渡'"):
        stage(source=source, tokenizer=lossy)


@pytest.mark.parametrize("unknown", [None, "<unk>"])
def test_normalizing_is_no_loss(unknown, corpus, tmp_path):
    tokenizer = ascii_tokenizer(tmp_path / "tokenizer", unknown, normalizer=NORMALIZING)
    texts = [f"{text.upper()}\n\n        Déjà \uff37\uff49\uff44\uff45 \ufb01n" for text in ENGLISH]
    assert tokens(stage(source=corpus(texts), tokenizer=tokenizer, max_unknown=0))


def test_stripped_vowel_signs_are_a_loss(corpus, tmp_path):
    tokenizer = ascii_tokenizer(tmp_path / "tokenizer", extra="कनरिाे", normalizer=NORMALIZING)
    with pytest.raises(TokenizerError, match="max_unknown"):
        stage(source=corpus([f"{number} किनारे" for number in range(200)]), tokenizer=tokenizer)


def test_spelled_special_tokens_are_no_loss(lossy, corpus):
    source = FileSource(
        corpus([f"<|im_start|>{text} <unk><|im_end|>" for text in ENGLISH]), special_tokens="parse"
    )
    assert tokens(stage(source=source, tokenizer=lossy, max_unknown=0))


def test_a_byte_level_tokenizer_needs_no_decoder(corpus, tmp_path):
    data = stage(source=corpus(CHINESE), tokenizer=write_tokenizer(tmp_path, decoder=None), max_unknown=0)
    assert "渡船" in data.tokenizer.decode(tokens(data))


def test_a_warm_start_neither_encodes_nor_decodes(lossy, corpus, monkeypatch):
    settings = {"source": corpus(ENGLISH + CHINESE), "tokenizer": lossy}
    with pytest.raises(TokenizerError):
        stage(**settings)
    expected = tokens(stage(**settings, max_unknown=0.9))
    for method in ("encode_batch", "decode"):
        monkeypatch.setattr(HuggingFaceTokenizer, method, lambda *_: pytest.fail("the tokenizer was used"))
    assert tokens(stage(**settings, max_unknown=0.9)) == expected
    with pytest.raises(TokenizerError, match="'渡'"):
        stage(**settings)


def test_a_store_is_checked_without_its_source(lossy, tmp_path, monkeypatch):
    class Vanishing(Source):
        def fingerprint(self):
            return "v1"

        def read(self, piece):
            if os.getenv("SERVER_IS_GONE"):
                raise SourceError("The server is gone.")
            return CHINESE

    data = stage(source=Vanishing(), tokenizer=lossy, val_fraction=0, max_unknown=1)
    copy = shutil.copytree(data.opened.splits["a"]["train"].store.folder.path, tmp_path / "copy")
    monkeypatch.setenv("SERVER_IS_GONE", "1")
    for source in (Vanishing(), copy):
        with pytest.raises(TokenizerError, match=r"94\.1%"):
            stage(source=source, tokenizer=lossy, val_fraction=0)


def test_ready_made_tokens_are_judged_by_their_unknown_tokens(tmp_path):
    tokenizer = ascii_tokenizer(tmp_path / "tokenizer")
    source = TokenArraySource([20, 21, 22, UNKNOWN_ID] * 100)
    with pytest.raises(TokenizerError, match=r"25\.0%"):
        stage(source=source, tokenizer=tokenizer, val_fraction=0)
    assert len(tokens(stage(source=source, tokenizer=tokenizer, val_fraction=0, max_unknown=0.3))) == 400


def test_t5_is_refused_for_chinese_and_not_for_indented_english(corpus):
    t5 = hub_tokenizer_or_skip("google-t5/t5-small")
    with pytest.raises(TokenizerError, match="max_unknown"):
        stage(source=corpus(CHINESE), tokenizer=t5)
    assert tokens(stage(source=corpus([f"{text}\n{' ' * 20}<" for text in ENGLISH], "b"), tokenizer=t5))
