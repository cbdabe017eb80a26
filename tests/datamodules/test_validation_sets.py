"""Which held-out text is scored, and its bits per byte."""

import json
import math
from collections import Counter

import pytest

from lm_datamodules import FileSource, LMDataWarning, SimpleWikiDataModule, plan
from tests.support.data import ready, stage, texts, tokens, write_jsonl
from tests.support.training import tiny_gpt, trainer


@pytest.fixture
def languages(tmp_path):
    for name in ("de", "en", "fr"):
        write_jsonl(tmp_path / f"{name}.jsonl", [f"{name} text {number:05}" for number in range(10_000)])
    return str(tmp_path)


def shares(data):
    scored = [
        token for batch in data.val_dataloader() for token in batch["labels"].flatten().tolist() if token >= 0
    ]
    counts = Counter(text[:2] for text in texts(scored) if len(text) == 13 and text[3:7] == "text")
    return {name: count / counts.total() for name, count in counts.items()}


class TestAnEvenSample:
    EVEN = pytest.approx(dict.fromkeys(("de", "en", "fr"), 1 / 3), abs=0.04)

    @pytest.mark.parametrize("val_tokens", [None, 20_000, 2048])
    def test_of_all_files(self, languages, val_tokens):
        assert (
            shares(stage(source=languages, val_fraction=0.2, val_tokens=val_tokens, seq_len=64)) == self.EVEN
        )

    def test_a_set_far_larger_than_a_pass_is_thinned(self, languages):
        data = stage(source=languages, val_fraction=0.2, val_tokens=2048)
        assert 1000 <= len(texts(tokens(data, split="val"))) < 2000

    def test_of_a_set_that_takes_turns(self, tmp_path, languages):
        turns = [f"{('de', 'en', 'fr')[number % 3]} text {number:05}" for number in range(3000)]
        val_source = write_jsonl(tmp_path / "turns.jsonl", turns)
        data = stage(source=f"{languages}/de.jsonl", val_source=val_source, val_tokens=1000)
        found = Counter(text[:2] for text in texts(tokens(data, split="val")))
        assert found == pytest.approx(dict.fromkeys(("de", "en", "fr"), 333), abs=10)

    def test_in_a_preset(self, languages):
        data = SimpleWikiDataModule(source=languages, val_fraction=0.2, tokenizer="bytes")
        assert shares(ready(data)) == self.EVEN

    def test_of_the_part_that_is_read(self, languages):
        found = shares(stage(source=languages, val_fraction=0.2, max_tokens=int(15_000 * 0.8 * 14)))
        assert found == pytest.approx({"de": 2 / 3, "en": 1 / 3}, abs=0.04)

    def test_a_number_means_the_first(self, languages):
        assert shares(stage(source=languages, val_fraction=0.2, val_docs=1000)) == {"de": 1}


def test_fit_and_plan_say_that_a_set_has_few_documents(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [f"text {number}" for number in range(40)])
    said = r"validated on only 3 document\(s\).*Raise `val_fraction`"
    with pytest.warns(LMDataWarning, match=said):
        data = stage(source=source, val_fraction=0.1)
    assert any("validated on only 3" in note for note in plan(data).notes)


class TestChats:
    @pytest.fixture
    def chats(self, tmp_path):
        def chat(number):
            turns = {"user": f"{number} " + "question " * (number % 9), "assistant": "é" * (1 + number % 5)}
            return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

        (path := tmp_path / "chats.jsonl").write_text("\n".join(json.dumps(chat(n)) for n in range(200)))
        return path

    @pytest.mark.parametrize("assistant_only", [False, True])
    def test_none_is_cut_by_default(self, chats, assistant_only):
        data = stage(source=FileSource(chats, assistant_only=assistant_only), seq_len=128)
        rows = [bytes(row[:5].tolist()) for batch in data.train_dataloader() for row in batch["input_ids"]]
        assert set(rows) == {b"user:"}

    @pytest.mark.parametrize("settings", [{}, {"val_tokens": 600}, {"packing": "concat"}])
    def test_bits_per_byte_are_scored_nats_over_scored_bytes(self, chats, tmp_path, settings):
        data = stage(source=FileSource(chats, assistant_only=True), seq_len=128, val_fraction=0.3, **settings)
        labels = [token for batch in data.val_dataloader() for token in batch["labels"].flatten().tolist()]
        targets = sum(token >= 0 for token in labels)
        size = sum(0 <= token < 256 for token in labels)
        fitter = trainer(tmp_path, max_steps=1)
        fitter.fit(model := tiny_gpt(), data)
        (scores,) = fitter.validate(model, data, verbose=False)
        assert scores["val/a/bpb"] == pytest.approx(scores["val/a/loss"] * targets / size / math.log(2))
