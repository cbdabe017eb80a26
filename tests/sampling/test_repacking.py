"""A packed corpus has one position at all row lengths: no document comes twice until the rest have come."""

from collections import Counter
from itertools import islice

import pytest

from lm_datamodules import LMDataError, inspect, plan
from tests.support.data import ready
from tests.support.numbered import corpus, curriculum, epochs, served, stage, targets

pytestmark = pytest.mark.filterwarnings(
    "error::lm_datamodules.LMDataWarning", "ignore:.*times over", "ignore:.*leaves out", "ignore:.*padding"
)

PACKINGS = {
    "best_fit": {"packing": "best_fit"},
    "whole": {"packing": "whole"},
    "unshuffled": {"packing": "best_fit", "shuffle": False},
    "ordered": {"packing": "best_fit", "order_by": "length", "order_bins": 3},
}


def packed(*shapes, **settings):
    """A stage for each (row length, rows), over 4,000 tokens in documents of 5 to 40."""
    stages = [
        stage(f"s{number}", mix={"a": 1}, seq_len=length, tokens_per_epoch=length * rows)
        for number, (length, rows) in enumerate(shapes)
    ]
    return curriculum(*stages, corpora=[corpus("a", tokens=4000, **{"packing": "best_fit"} | settings)])


def assert_in_whole_passes(rows):
    """A row may hold text for the n-th time only once all text has come n - 1 times."""
    every = {token for row in served(packed((48, 200))) for token in row}
    seen = Counter()
    for row in rows:
        assert max(seen[token] for token in row) == min(seen[token] for token in every)
        seen.update(row)
    return seen


@pytest.mark.parametrize("packing", PACKINGS)
def test_under_a_pass_at_two_lengths_nothing_repeats_and_the_plan_agrees(packing):
    data = packed((48, 33), (96, 20), **PACKINGS[packing])
    seen = assert_in_whole_passes(served(data))
    assert set(seen.values()) == {1} and len(seen) > 4000 * 2 / 3
    assert plan(data).corpora[0].repeated_tokens == 0


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("lengths", [(48, 48, 48, 48), (48, 100, 64, 48), (128, 41, 41, 77)])
def test_over_several_passes_each_is_whole(packing, lengths):
    shapes = zip(lengths, (20, 30, 90, 110), strict=True)
    assert max(assert_in_whole_passes(served(packed(*shapes, **PACKINGS[packing]))).values()) >= 3


@pytest.mark.parametrize("lengths", [(16, 64, 9), (64, 7, 24)])
def test_the_pieces_of_documents_that_are_longer_than_a_row_come_once_too(lengths):
    assert_in_whole_passes(served(packed(*zip(lengths, (30, 30, 300), strict=True))))


def test_a_length_that_is_added_at_a_resume_gets_the_unread_documents():
    loader = ready(packed((48, 40))).train_dataloader()
    before = targets(loader)
    data = ready(packed((48, 40), (256, 12)))
    data.train_dataloader(epoch=0).load_state_dict(loader.state_dict())
    assert_in_whole_passes(before + targets(data.train_dataloader(epoch=1)))


def test_so_does_the_stage_after_one_that_a_decision_has_ended():
    data = ready(packed((48, 80), (96, 60)))
    loader = data.train_dataloader(epoch=0)
    before = targets(islice(loader, 25))
    data.end_stage()
    assert_in_whole_passes(before + targets(data.train_dataloader(epoch=1)))


def test_a_resume_and_inspect_give_the_repacked_rows():
    shapes = (48, 40), (96, 40)
    data = packed(*shapes)
    _, whole = epochs(data)
    loader = data.train_dataloader(epoch=1)
    list(islice(loader, 7))
    resumed = ready(packed(*shapes)).train_dataloader(epoch=1)
    resumed.load_state_dict(loader.state_dict())
    assert targets(resumed) == whole[7:]
    for step in (0, 7, 39):
        (row,) = inspect(packed(*shapes), 40 + step).batches[0].rows
        assert [token for token in row.labels if token >= 0] == whole[step]


def test_a_corpus_over_the_limit_is_refused_before_the_first_batch(monkeypatch):
    monkeypatch.setattr("lm_datamodules.sampling.repacking.MOST_REPACKED_SPANS", 100)
    with pytest.raises(LMDataError, match="two row lengths within one pass, which works for up to 100"):
        ready(packed((48, 40), (96, 40)))
