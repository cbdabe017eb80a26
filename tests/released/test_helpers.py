"""Helpers that a release had outside its documented API, called as they were then."""

import numpy as np

from lm_datamodules import StageDataModule
from lm_datamodules.analysis.plan_run import open_run
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.documents import Chat, Message
from lm_datamodules.sources.chats import parse_chat
from lm_datamodules.sources.records import matching_columns
from lm_datamodules.tokenization.chat import Place, RenderedChat, assistant_mask


def test_parse_chat():
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?", "reasoning": "Hm"}]
    chat = parse_chat(turns, include_reasoning=True, assistant_only=True)
    assert chat == Chat((Message("user", "Hi", None), Message("assistant", "Yes?", "Hm")), True)
    assert parse_chat([{"role": "user", "content": " "}], include_reasoning=True, assistant_only=True) is None


def test_matching_columns():
    assert matching_columns(["id", " Text"], "text") == [" Text"]


def test_assistant_mask_counts_a_token_that_straddles_the_start():
    chat = RenderedChat(["a: bc d"], [(Place(0, 3), Place(0, 5))])
    probes = iter([np.array([1, 9]), np.array([1, 2, 3])])
    assert assistant_mask(chat, np.array([1, 2, 3, 4]), probes).tolist() == [0, 1, 1, 0]


def test_open_run(tmp_path):
    (text := tmp_path / "text.txt").write_text("Some words to train on. " * 200)
    data = StageDataModule(
        name="a",
        tokenizer="bytes",
        source=str(text),
        seq_len=16,
        batch_size=2,
        epochs=1,
        cache_dir=tmp_path / "cache",
    )
    assert open_run(data, RunSettings()).total_steps == len(data.train_dataloader())
