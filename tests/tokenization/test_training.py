import inspect
import textwrap

import pytest

from lm_datamodules.documents import Chat, Message
from lm_datamodules.errors import ConfigError, LMDataWarning, SourceError, TokenizerError
from lm_datamodules.tokenization import load_tokenizer
from lm_datamodules.tokenization.training import _SPLIT, train_bpe

rustbpe = pytest.importorskip("rustbpe")
TEXTS = [*inspect.getsource(textwrap).split("\n\n"), "日本語 <|eos|> aaaaaaa किनारे ที่นี่ " * 50]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train_bpe(iter(TEXTS), 700, folder)
    return folder


def test_it_encodes_as_the_trainer_does(trained):
    tokenizer = load_tokenizer(trained)
    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(iter(TEXTS), 695, pattern=_SPLIT)
    texts = [*TEXTS, "".join(map(chr, range(300))) + "😀"]
    encoded = tokenizer.encode_batch(texts)
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (700, 695, 696)
    assert [ids.tolist() for ids in encoded] == [trainer.encode(text) for text in texts]
    assert [tokenizer.decode(ids) for ids in encoded] == texts
    assert sum(map(len, encoded)) < sum(map(len, texts)) / 2


@pytest.mark.parametrize(
    "text", ["नाव सुबह किनारे से निकली", "เรือ ที่นี่ ตอนเช้า", "படகு காலையில் புறப்பட்டது", "cafe\u0301s nai\u0308ve"]
)
@pytest.mark.filterwarnings("ignore:The text gives only")
def test_marks_do_not_cut_words(text, tmp_path):
    train_bpe([text], 500, tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    [ids] = tokenizer.encode_batch([text])
    assert [tokenizer.decode([id_]).strip() for id_ in ids] == text.split()


def test_training_is_repeatable(trained, tmp_path):
    train_bpe(reversed(TEXTS), 700, tmp_path)
    assert (tmp_path / "tokenizer.json").read_bytes() == (trained / "tokenizer.json").read_bytes()


def test_transformers_agrees_on_ids_and_mask(trained):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(trained)
    turns = (Message("user", "Wrap it"), Message("assistant", "Done", "the width"), Message("user", "Thanks"))
    [(ids, mask)] = load_tokenizer(trained).encode_chats([Chat(turns, assistant_only=True)])
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    messages[1]["content"] = "<|thinking|>the width<|/thinking|>Done"
    expected = theirs.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    assert (ids.tolist(), mask.tolist()) == (expected["input_ids"], expected["assistant_masks"])
    assert (len(theirs), theirs.eos_token_id) == (700, 696)


def test_it_overwrites_only_when_told_and_only_on_success(tmp_path):
    def failing():
        yield "some text"
        raise SourceError("broken")

    train_bpe(TEXTS, 300, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("old")
    with pytest.raises(TokenizerError, match="--overwrite"):
        train_bpe(TEXTS, 310, tmp_path)
    with pytest.raises(SourceError, match="broken"):
        train_bpe(failing(), 310, tmp_path, overwrite=True)
    assert load_tokenizer(tmp_path).vocab_size == 300
    train_bpe(TEXTS, 310, tmp_path, overwrite=True)
    assert load_tokenizer(tmp_path).vocab_size == 310
    assert sorted(file.name for file in tmp_path.iterdir()) == ["tokenizer.json", "tokenizer_config.json"]


def test_too_little(tmp_path):
    with pytest.raises(ConfigError, match="at least 261"):
        train_bpe(TEXTS, 260, tmp_path)
    with pytest.raises(TokenizerError, match="no text"):
        train_bpe([""], 300, tmp_path)
    with pytest.warns(LMDataWarning, match="only 262 tokens"):
        train_bpe(["ab"], 300, tmp_path)
    assert load_tokenizer(tmp_path).vocab_size == 262
