"""No text of a corpus comes twice until the rest has come once."""

from collections import Counter
from itertools import islice

import pytest

from lm_datamodules import Corpus, LMDataWarning, RandomTokenSource, plan
from tests.support.data import as_released, ready
from tests.support.numbered import (
    corpus,
    curriculum,
    epochs,
    epochs_as_set_up,
    name_of,
    served,
    stage,
    targets,
)

TOKENS = 4097


def text(name="a", **settings):
    return stage(name, "a", tokens=TOKENS, **settings)


def counts(rows, name="a"):
    return Counter(token for row in rows if name_of(row) == name for token in row)


UNDER_A_PASS = {
    "growing lengths": lambda **each: [text(seq_len=[16, 32, 64, 128], tokens_per_epoch=960, **each)],
    "one source in two stages": lambda **each: [
        text(seq_len=16, tokens_per_epoch=2992, **each),
        text("again", seq_len=16, tokens_per_epoch=816, **each),
    ],
    "mixed in at another length": lambda **each: [
        text(seq_len=16, tokens_per_epoch=2048, **each),
        stage("b", "b", seq_len=24, tokens_per_epoch=3600, mix={"a": 0.5}),
    ],
    "two names in one mix": lambda **each: [
        text(epochs=0, **each),
        text("again", seq_len=16, tokens_per_epoch=3840, mix={"a": 0.3}, **each),
    ],
    "lengths with no small common multiple": lambda **each: [
        text(seq_len=[29, 31, 7], tokens_per_epoch=1300, **each)
    ],
}


@pytest.mark.filterwarnings("ignore::lm_datamodules.LMDataWarning")
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("case", UNDER_A_PASS)
def test_under_a_pass_nothing_repeats(case, shuffle):
    data = curriculum(*UNDER_A_PASS[case](shuffle=shuffle))
    seen = counts(served(data))
    assert set(seen.values()) == {1} and len(seen) > 0.9 * TOKENS
    planned = plan(data).corpora[0]
    assert (planned.unique_tokens, planned.repeated_tokens, planned.estimated) == (len(seen), 0, False)


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_first_order_repeats_and_the_plan_says_so(shuffle):
    data = as_released(curriculum(*UNDER_A_PASS["growing lengths"](shuffle=shuffle)), 1)
    seen = counts(row for epoch in epochs_as_set_up(data) for row in epoch)
    with pytest.warns(LMDataWarning, match="repeated before the rest has come once"):
        (planned,) = plan(data).corpora
    assert len(seen) < 0.75 * TOKENS
    assert planned.unique_tokens == pytest.approx(len(seen), rel=0.1)


def test_a_batch_of_short_rows_does_not_come_from_one_place():
    first, _ = epochs(curriculum(text(seq_len=[4, 128], tokens_per_epoch=2048)))
    chunks = [row[0] // 128 for row in first[:16]]
    assert len(set(chunks)) > 6


def test_many_lengths_are_still_shuffled_where_the_text_is_ample():
    lengths = list(range(2, 33, 2))
    one, other = (
        epochs(curriculum(text(seq_len=lengths, tokens_per_epoch=96), seed=seed)) for seed in (0, 1)
    )
    assert set(counts(row for epoch in one for row in epoch).values()) == {1}
    assert max(row[0] for epoch in one[:4] for row in epoch) > TOKENS / 2
    assert all(ours[0] != theirs[0] for ours, theirs in zip(one, other, strict=True))


def test_rows_from_few_stretches_are_shuffled_among_themselves_and_warned_of():
    with pytest.warns(LMDataWarning, match="rows of 'a' come from about 1 stretch"):
        first, _ = epochs(curriculum(text(seq_len=[100, 103], tokens_per_epoch=2500)))
    assert first != sorted(first)


def test_a_padded_last_window_is_not_cut_into_rows_without_text():
    data = curriculum(stage("a", "a", tokens=1030, seq_len=[256, 8], tokens_per_epoch=512, drop_last=False))
    assert list(map(len, epochs(data))) == [2, 64]


@pytest.mark.filterwarnings("ignore::lm_datamodules.LMDataWarning")
def test_a_draw_that_opens_two_passes_resumes_alike():
    def data():
        draws = [(1000, "1.999M"), (1023, "100k"), (2048, "100k"), (1000, "1M")]
        stages = [
            stage(f"s{n}", mix={"a": 1}, seq_len=length, tokens_per_epoch=tokens)
            for n, (length, tokens) in enumerate(draws)
        ]
        source = RandomTokenSource(tokens=2_000_001)
        return ready(curriculum(*stages, corpora=[Corpus(name="a", source=source, val_fraction=0)]))

    loader, resumed = data().train_dataloader(epoch=0), data().train_dataloader(epoch=0)
    resumed.load_state_dict(loader.state_dict())
    assert targets(resumed) == targets(loader)


def test_sliding_windows_keep_their_own_position_and_the_plan_counts_their_repeats():
    data = curriculum(text(seq_len=16, stride=4, tokens_per_epoch=3200))
    seen = counts(served(data))
    with pytest.warns(LMDataWarning, match="Sliding windows"):
        (planned,) = plan(data).corpora
    assert planned.repeated_tokens == pytest.approx(3200 - len(seen), rel=0.2)


def test_one_source_with_other_data_settings_is_another_corpus_and_the_plan_says_so():
    data = curriculum(text(tokens_per_epoch=500), text("again", tokens_per_epoch=500, shuffle=False))
    with pytest.warns(LMDataWarning, match="read one source with different data settings"):
        assert [each.name for each in plan(data).corpora] == ["a", "again"]


class TestBranching:
    def branch(self, first_tokens, *later):
        """The stable stage is trained alone. `later` stages are added at its end."""
        stable = {"mix": {"a": 1}, "seq_len": 16, "tokens_per_epoch": first_tokens}
        corpora = [corpus("a", tokens=TOKENS)]
        loader = ready(curriculum(stage("stable", **stable), corpora=corpora)).train_dataloader(epoch=0)
        before = targets(loader)
        data = ready(curriculum(stage("stable", **stable), *later, corpora=corpora))
        data.train_dataloader(epoch=0).load_state_dict(loader.state_dict())
        assert targets(data.train_dataloader(epoch=0)) == before
        return counts(
            before + [row for n in range(len(later)) for row in targets(data.train_dataloader(epoch=n + 1))]
        )

    @pytest.mark.parametrize(("seq_len", "tokens"), [(8, 3072), (16, 3072), (32, 1600), (64, 640)])
    def test_a_new_stage_gets_unread_text(self, seq_len, tokens):
        seen = self.branch(1024, stage("decay", mix={"a": 1}, seq_len=seq_len, tokens_per_epoch=tokens))
        assert set(seen.values()) == {1} and len(seen) == 1024 + tokens

    @pytest.mark.filterwarnings("error::lm_datamodules.LMDataWarning")
    def test_what_longer_rows_could_not_use_is_kept_for_later_short_ones(self):
        later = [
            stage(f"s{length}", mix={"a": 1}, seq_len=length, tokens_per_epoch=tokens)
            for length, tokens in ((32, 256), (64, 128), (16, 2688))
        ]
        seen = self.branch(1024, *later)
        assert set(seen.values()) == {1} and len(seen) == 4096

    def test_too_few_unread_rows_of_a_longer_length_are_warned_of(self):
        with pytest.warns(LMDataWarning, match="Corpus 'a': its open pass .* declare the later `seq_len`"):
            seen = self.branch(3072, stage("long", mix={"a": 1}, seq_len=128, tokens_per_epoch=896))
        assert max(seen.values()) == 2


def test_a_stage_resumes_that_mixes_in_a_later_one():
    def data():
        return ready(curriculum(text(mix={"b": 0.1}), stage("b", "b", seq_len=16)))

    whole, loader = targets(data().train_dataloader(epoch=0)), data().train_dataloader(epoch=0)
    list(islice(loader, 5))
    resumed = data().train_dataloader(epoch=0)
    resumed.load_state_dict(loader.state_dict())
    assert targets(resumed) == whole[5:]
