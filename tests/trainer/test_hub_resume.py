"""A run on a branch of the Hub resumes at the commit that it was reading."""

import pytest

from lm_datamodules import HubSource, StageDataModule
from tests.support.data import documents, letter_of
from tests.support.hub import hub_fixture, parquet  # noqa: F401
from tests.support.training import Recorder, tiny_gpt, trainer


@pytest.mark.parametrize("cache_has_moved_on", [False, True])
def test_on_another_cache(hub, tmp_path, cache_has_moved_on):
    def push(letter):
        hub.push("owner/text", {"train.parquet": parquet([{"text": each} for each in documents(letter, 40)])})

    def fit(cache, steps, checkpoint=None):
        settings = {"seq_len": 16, "batch_size": 2, "tokenizer": "bytes", "cache_dir": tmp_path / cache}
        recorder, data = Recorder(), StageDataModule(name="a", source=HubSource("owner/text"), **settings)
        fitter = trainer(tmp_path, callbacks=[recorder], max_steps=steps)
        fitter.fit(tiny_gpt(), data, ckpt_path=checkpoint)
        fitter.save_checkpoint(tmp_path / f"{cache}{steps}.ckpt", weights_only=False)
        return list(recorder.steps.values())

    push("A")
    whole, _ = fit("first", 6), fit("first", 3)
    push("B")
    if cache_has_moved_on:
        assert letter_of(fit("second", 1)[0][0]) == "B"
    assert fit("second", 6, tmp_path / "first3.ckpt") == whole[3:]
