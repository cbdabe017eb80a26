"""An ordered corpus under mixing, length changes, steering, ranks and resumes."""

from itertools import pairwise

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lm_datamodules import LMDataWarning, plan
from lm_datamodules.errors import ResumeError
from tests.support import numbered
from tests.support.data import ready
from tests.support.ddp_job import RankRecorder, collect
from tests.support.processes import free_port
from tests.support.steering import Script, plain_steps
from tests.support.training import three_stages, tiny_gpt, trainer, write_corpora

BINS, TOKENS = 4, 4001
ORDER = {"order_by": "length", "order_bins": BINS}


def corpora(**settings):
    return [numbered.corpus("a", tokens=TOKENS, **ORDER | settings), numbered.corpus("b")]


def places():
    """Each token's place in the ordered text, and the places at which bins start."""
    whole = numbered.stage("s", mix={"a": 1}, seq_len=1, tokens_per_epoch=TOKENS - 1, batch_size=100)
    data = numbered.curriculum(whole, corpora=corpora(shuffle=False))
    found = {token: place for place, (token,) in enumerate(numbered.served(data))}
    sizes = [each.tokens for each in plan(data).corpora[0].order.bins]
    return found, [sum(sizes[:count]) for count in range(1, BINS)]


def assert_one_pass_in_order(rows, slack):
    """No token comes twice, and no row of a bin after one of a later bin, but within `slack` of a border."""
    place_of, borders = places()
    assert len({token for row in rows for token in row}) == sum(map(len, rows))
    starts = [place_of[row[0]] for row in rows]
    clear = [start for start in starts if all(abs(start - border) > slack for border in borders)]
    bins = [sum(border <= start for border in borders) for start in clear]
    assert bins == sorted(bins)
    assert sum(later < earlier for earlier, later in pairwise(starts)) > len(starts) / 4  # It is shuffled.
    return bins


def of_a(rows):
    return [row for row in rows if numbered.name_of(row) == "a"]


def test_each_pass_goes_through_the_bins_in_a_fresh_shuffle():
    def passes(seed):
        stage = numbered.stage("s", mix={"a": 1, "b": 1}, tokens_per_epoch=4 * (TOKENS - 1))
        rows = of_a(numbered.served(numbered.curriculum(stage, corpora=corpora(), seed=seed)))
        return rows[:400], rows[400:]

    (first, second), (other, _) = passes(0), passes(1)
    for each in (first, second, other):
        assert set(assert_one_pass_in_order(each, slack=10)) == set(range(BINS))
        assert sorted(each) == sorted(first)
    assert second != first != other


@pytest.mark.parametrize("lengths", [(4, 16, 8), (20, 5, 10), (6, 10, 15)])
def test_one_pass_goes_on_through_stages_of_other_lengths(lengths):
    stages = [
        numbered.stage(f"s{length}", mix={"a": 2, "b": 1}, seq_len=length, tokens_per_epoch=1900)
        for length in lengths
    ]
    rows = of_a(numbered.served(numbered.curriculum(*stages, corpora=corpora())))
    assert set(assert_one_pass_in_order(rows, slack=30)) == set(range(BINS))


def test_lengths_that_blur_the_bins_are_named():
    stages = [numbered.stage(f"s{n}", mix={"a": 1}, seq_len=n, tokens_per_epoch=1900) for n in (13, 15)]
    with pytest.warns(LMDataWarning, match="stretches of 195 tokens. Those are longer than its bins"):
        ready(numbered.curriculum(*stages, corpora=corpora(order_bins=40)))


def ordered(folder, batch_size=2, **changes):
    a = {"order_by": "compression", "order_bins": 3, "max_tokens": 300}
    b = {"order_by": "length", "order_bins": 2, "descending": True, "packing": "best_fit", "max_tokens": 300}
    return three_stages(folder, batch_size, every={"position_ids": True}, a=a | changes, b=b)


def fit(folder, data, ranks=1, callbacks=(), checkpoint=None):
    callbacks = [RankRecorder(folder), Script({8: [("set_mix", {"a": 0.5})]}), *callbacks]
    strategy = "ddp_fork" if ranks > 1 else "auto"
    trainer(folder, callbacks=callbacks, devices=ranks, strategy=strategy).fit(
        tiny_gpt(), data, ckpt_path=checkpoint
    )
    return collect(folder)["steps"]


@pytest.fixture
def saved(tmp_path):
    write_corpora(tmp_path)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=9, save_top_k=-1)
    return fit(tmp_path, ordered(tmp_path), callbacks=[saver]), tmp_path / "step=9.ckpt"


def test_a_steered_run_resumes_on_two_ranks_with_an_empty_cache(tmp_path, saved, monkeypatch):
    steps, checkpoint = saved
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setenv("LM_DATAMODULES_CACHE", str(tmp_path / "empty"))
    resumed = fit(tmp_path, ordered(tmp_path, batch_size=1), ranks=2, checkpoint=checkpoint)
    assert resumed == {step: rows for step, rows in steps.items() if step >= 9}


def test_a_changed_order_is_a_refused_resume(tmp_path, saved, monkeypatch):
    changes = {
        "`descending` was False and is True": {"descending": True},
        "`order_bins` was 3 and is 2": {"order_bins": 2},
        "`order_by` was 'compression' and is 'length'": {"order_by": "length"},
        "`order_by` was 'compression' and is None": {"order_by": None, "order_bins": 10},
    }
    for message, change in changes.items():
        with pytest.raises(ResumeError, match=f"would differ: in stage 'a', {message}\\. "):
            fit(tmp_path, ordered(tmp_path, **change), checkpoint=saved[1])
    monkeypatch.setenv("LM_DATAMODULES_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("lm_datamodules.store.scores._RAW_DEFLATE", 31)  # As another build of zlib might.
    with pytest.raises(ResumeError, match="in stage 'a', the checksum of its order"):
        fit(tmp_path, ordered(tmp_path), checkpoint=saved[1])


def test_a_corpus_that_began_unordered_is_not_resumed_in_an_order():
    def loader(**order):
        stage = numbered.stage("s", "a", **order)
        return ready(numbered.curriculum(stage)).train_dataloader()

    with pytest.raises(ResumeError, match="`order_by` was None and is 'length'"):
        loader(**ORDER).load_state_dict(loader().state_dict())


def test_a_stage_that_gets_longer_rows_at_a_resume_goes_on_through_the_bins():
    def built(seq_len, tokens):
        first = numbered.stage("first", mix={"a": 1}, seq_len=8, tokens_per_epoch=1400)
        later = numbered.stage("later", mix={"a": 1}, seq_len=seq_len, tokens_per_epoch=tokens)
        return ready(numbered.curriculum(first, later, corpora=corpora()))

    loader = built(8, 2600).train_dataloader(epoch=0)
    before = numbered.targets(loader)
    data = built(32, 1900)
    data.train_dataloader(epoch=0).load_state_dict(loader.state_dict())
    rows = before + numbered.targets(data.train_dataloader(epoch=1))
    assert set(assert_one_pass_in_order(rows, slack=32)) == set(range(BINS))


def test_loader_workers_serve_the_same_rows():
    def served(workers):
        stage = numbered.stage("s", "a", batch_size=20, **ORDER)
        return numbered.served(numbered.curriculum(stage, num_workers=workers))

    assert served(1) == served(0)


@pytest.mark.parametrize("calls", [{}, {9: [("skip", 3)], 20: [("set_mix", {"a": 1, "b": 9})]}])
def test_the_plan_gives_the_step_at_which_a_mixed_run_gets_to_each_bin(calls):
    stages = [
        numbered.stage(name, mix={"a": [3, 1], "b": 1}, seq_len=length, batch_size=4, tokens_per_epoch=3200)
        for name, length in (("s", 8), ("t", 16))
    ]
    data = ready(numbered.curriculum(*stages, corpora=corpora()))
    steps = [of_a(rows) for rows, _ in plain_steps(data, calls)]
    place_of, borders = places()
    # A chunk of 16 is in the bin of its middle.
    bins = [{sum(at < place_of[row[0]] // 16 * 16 + 8 for at in borders) for row in rows} for rows in steps]
    firsts = [
        next((step for step, each in enumerate(bins) if number in each), None) for number in range(BINS)
    ]
    assert [each.first_step for each in plan(data).corpora[0].order.bins] == firsts
    assert None not in firsts
