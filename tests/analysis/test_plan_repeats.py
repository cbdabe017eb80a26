"""`plan` warns of early repeats only if text that a pass would have served is still unread."""

import warnings

import pytest

from lm_datamodules import CurriculumDataModule, LMDataWarning, StageDataModule, plan
from tests.support.data import write_jsonl

EARLY = "repeated before the rest has come once"


@pytest.fixture
def text(tmp_path):
    """Makes stages on one text, of whose documents every third is longer than a row."""
    path = tmp_path / "text.jsonl"
    write_jsonl(path, [f"{number:03}" + "x" * (20 if number % 3 else 100) for number in range(70)])

    def stage(name="a", **settings):
        defaults = {"source": str(path), "seq_len": 64, "batch_size": 7, "val_fraction": 0}
        return StageDataModule(name=name, **defaults | settings)

    return stage


def planned(*stages, **trainer):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LMDataWarning)
        result = plan(CurriculumDataModule(stages=list(stages), tokenizer="bytes"), **trainer)
    is_noted = any(EARLY in note for note in result.notes)
    assert any(EARLY in str(warning.message) for warning in caught) == is_noted
    return result.corpora[0], is_noted


@pytest.mark.parametrize(
    ("settings", "trainer"),
    [
        ({"packing": "whole"}, {}),
        ({"packing": "whole", "shuffle": False}, {}),
        ({"packing": "best_fit", "batch_size": 40}, {}),
        ({"batch_size": 32}, {}),
        ({}, {"limit_train_batches": 3}),
        ({"packing": "whole"}, {"max_steps": 4}),
    ],
)
def test_a_second_epoch_is_no_early_repeat(text, settings, trainer):
    corpus, is_noted = planned(text(epochs=2, **settings), **trainer)
    assert corpus.repeated_tokens and not is_noted


def test_nor_is_that_of_a_stage_that_repeats_without_end(text):
    result = plan(text(tokenizer="bytes", batch_size=32), max_epochs=2)
    assert result.corpora[0].repeated_tokens
    assert not any(EARLY in note for note in result.notes)


def test_sliding_windows_repeat_early_only_before_a_whole_pass(text):
    sliding = text("again", stride=16, tokens_per_epoch=64 * 14)
    assert planned(sliding)[1]
    assert not planned(text(batch_size=32), sliding)[1]
