"""A run that reads part of an ordered corpus takes the same share of every bin, in order."""

import json
import math
from bisect import bisect_right
from collections import Counter
from functools import cache
from itertools import accumulate, groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn, optim

from lm_datamodules import LMDataWarning, inspect, plan
from tests.support import numbered
from tests.support.data import ready
from tests.support.steering import Script, plain_steps
from tests.support.training import trainer

BINS, TOKENS = 4, 4001
ORDER = {"order_by": "length", "order_bins": BINS, "tokens": TOKENS}

pytestmark = pytest.mark.filterwarnings("ignore::lm_datamodules.LMDataWarning")


def mixing(*stages, accept_changes=False, **settings):
    corpora = [numbered.corpus("a", **ORDER | settings), numbered.corpus("b")]
    return numbered.curriculum(*stages, corpora=corpora, accept_changes=accept_changes)


def part(name, tokens, **settings):
    return numbered.stage(name, tokens_per_epoch=tokens, **{"mix": {"a": 1}} | settings)


@cache
def bin_by_token(chunk):
    """Each target is in the bin of its chunk's middle."""
    data = mixing(part("whole", TOKENS - 1, seq_len=1, batch_size=100), shuffle=False)
    borders = list(accumulate(each.tokens for each in plan(data).corpora[0].order.bins))
    middles = (place // chunk * chunk + (chunk - 1) // 2 for place in range(TOKENS - 1))
    return {
        token: bisect_right(borders, middle)
        for middle, (token,) in zip(middles, numbered.served(data), strict=True)
    }


def of_a(rows):
    return [row for row in rows if numbered.name_of(row) == "a"]


def sections(rows, chunk=1):
    """Each run of rows from one bin: that bin, and their tokens. A row is in the bin of its middle."""
    by_bin = groupby(of_a(rows), lambda row: bin_by_token(chunk)[row[(len(row) - 1) // 2]])
    return [(number, sum(map(len, its_rows))) for number, its_rows in by_bin]


def bins_in_turn(rows):
    return [number for number, _ in sections(rows)]


def assert_one_sweep(rows, within, chunk=1):
    share = pytest.approx(sum(map(len, of_a(rows))) / BINS, abs=within)
    assert sections(rows, chunk) == [(number, share) for number in range(BINS)]


def assert_nothing_twice(rows):
    assert set(Counter(token for row in of_a(rows) for token in row).values()) == {1}


@pytest.mark.parametrize("tokens", [40, 1200, 3900])
@pytest.mark.parametrize("settings", [{}, {"shuffle": False}], ids=str)
def test_part_of_a_pass_has_the_same_share_of_every_bin(tokens, settings):
    rows = numbered.served(mixing(part("s", tokens), **settings))
    assert_one_sweep(rows, within=25)
    assert_nothing_twice(rows)


def test_without_a_shuffle_the_share_is_each_bins_first_rows():
    whole = numbered.served(mixing(part("s", 4000), shuffle=False))
    numbers = list(map(whole.index, numbered.served(mixing(part("s", 400), shuffle=False))))
    assert sum(later != earlier + 1 for earlier, later in pairwise(numbers)) == BINS - 1


def test_the_last_partial_pass_is_shared_out_and_the_whole_ones_stay_as_they_are():
    rows = numbered.served(mixing(part("s", 3100, epochs=3)))
    assert rows[:800] == numbered.served(mixing(part("s", 8000)))
    for start in (0, 400, 800):
        assert_one_sweep(rows[start : start + 400], within=25)


def test_the_share_spans_epochs_stages_and_names():
    stages = [
        part("s", 500, epochs=2, mix={"a": [1, 3], "b": 1}),
        numbered.stage("own", "a", tokens_per_epoch=600, mix={"a": 0.3, "b": 0.2}, **ORDER),
        part("u", 400, mix={"b": 1}),
        part("v", 400),
    ]
    rows = numbered.served(mixing(*stages))
    assert_one_sweep(rows, within=15)
    assert_nothing_twice(rows)


@pytest.mark.parametrize("lengths", [(4, 8), (8, 4, 8), (6, 10, 15)])
@pytest.mark.parametrize("settings", [{}, {"shuffle": False}], ids=str)
def test_the_share_spans_row_lengths(lengths, settings):
    stages = (part(f"s{number}", 600, seq_len=length) for number, length in enumerate(lengths))
    rows = numbered.served(mixing(*stages, **settings))
    assert_one_sweep(rows, within=35, chunk=math.lcm(*lengths))
    assert_nothing_twice(rows)


@pytest.mark.parametrize("lengths", [(40,), (40, 80), (80, 40, 60)])
def test_packed_rows_share_out_the_bins_at_any_lengths(lengths):
    stages = (part(f"s{n}", 2000 // len(lengths), seq_len=length) for n, length in enumerate(lengths))
    rows = numbered.served(mixing(*stages, packing="best_fit"))
    assert_one_sweep(rows, within=110)
    assert_nothing_twice(rows)


def resumed(first, then, steps):
    """The rows of `first` up to a step of its first epoch, and of `then` from there on."""
    before = []
    for step, (rows, loader) in enumerate(plain_steps(ready(first), {}), start=1):
        before += rows
        if step == steps:
            state = json.loads(json.dumps(loader.state_dict()))
            break
    return before + [row for rows, _ in plain_steps(ready(then), {}, state) for row in rows]


@pytest.mark.parametrize("settings", [{}, {"shuffle": False}, {"packing": "best_fit"}], ids=str)
def test_a_stage_that_is_added_takes_the_same_share_of_what_is_unread(settings):
    def built(*tokens):
        return mixing(*(part(f"s{n}", each, seq_len=20) for n, each in enumerate(tokens)), **settings)

    rows = resumed(built(1200), built(1200, 2000), steps=7)
    assert rows[:60] == numbered.served(built(1200))
    assert_one_sweep(rows[60:], within=90)
    assert_nothing_twice(rows)


def test_a_run_that_is_lengthened_beyond_its_pass_finishes_that_first():
    rows = resumed(mixing(part("s", 1200)), mixing(part("s", 1200), part("t", 3600)), steps=120)
    assert_nothing_twice(rows[:400])
    for sweep in (rows[:120], rows[120:400], rows[400:]):
        assert_one_sweep(sweep, within=25)


@pytest.mark.parametrize("tokens", [900, 1600])
def test_a_stage_that_is_resized_at_a_resume_still_ends_in_the_last_bin(tokens):
    rows = resumed(mixing(part("s", 1200)), mixing(part("s", tokens), accept_changes=True), steps=40)
    assert rows[:40] == numbered.served(mixing(part("s", 1200)))[:40]
    assert bins_in_turn(rows) == list(range(BINS))
    (_, third), (_, last) = sections(rows)[2:]
    assert last == pytest.approx(third, abs=20)
    assert_nothing_twice(rows)


def test_a_later_stage_that_is_shortened_at_a_resume_still_gets_to_the_last_bin():
    first, then = (mixing(part("s", 600), part("t", tokens)) for tokens in (1800, 300))
    rows = resumed(first, then, steps=7)
    assert rows[:60] == numbered.served(first)[:60]
    assert bins_in_turn(rows) == list(range(BINS))


def test_a_longer_row_that_is_added_at_a_resume_warns_as_for_any_shuffled_corpus():
    short = part("short", 1400, seq_len=8)
    with pytest.warns(LMDataWarning, match="some of its text will come twice"):
        resumed(mixing(short), mixing(short, part("long", 1900, seq_len=32)), steps=175)


@pytest.mark.parametrize("share", [0.1, 0.7])
def test_after_a_new_mix_the_bins_ahead_give_less_or_more(share):
    data = ready(mixing(part("s", 3200, mix={"a": 1, "b": 1})))
    calls = {80: [("set_mix", {"a": share, "b": 1 - share})]}
    rows = [row for step, _ in plain_steps(data, calls) for row in step]
    ahead = 2400 * share / 3
    assert sections(rows) == [(n, pytest.approx(ahead if n else 400, abs=20)) for n in range(BINS)]


CALLS = [
    ("set_mix", {"a": 1}),
    ("set_mix", {"a": 1, "b": 3}),
    ("set_mix", {"b": 1}),
    ("skip", 2),
    ("end_stage",),
]


@settings(max_examples=20)
@given(
    st.sampled_from([(8, 8), (4, 8), (8, 4), (4, 16)]),
    st.sampled_from([{}, {"shuffle": False}, {"packing": "best_fit"}]),
    st.dictionaries(st.integers(1, 120), st.sampled_from(CALLS).map(lambda call: [call]), max_size=5),
    st.integers(1, 120),
)
def test_decisions_and_resumes_move_nothing_behind_them_and_repeat_nothing(lengths, order, calls, saved_at):
    def built():
        shape = {"mix": {"a": 2, "b": 1}, "batch_size": 4, "epochs": 2}
        return ready(
            mixing(*(part(f"s{n}", 800, seq_len=each, **shape) for n, each in enumerate(lengths)), **order)
        )

    data, steps, state = built(), [], None
    for rows, loader in plain_steps(data, calls):
        steps.append(rows)
        if len(steps) == saved_at:
            state = json.loads(json.dumps(loader.state_dict()))
    rows = [row for step in steps for row in step]
    assert [row for epoch in numbered.epochs_as_set_up(data) for row in epoch] == rows
    assert_nothing_twice(rows)
    if state is not None:
        assert [rows for rows, _ in plain_steps(built(), calls, state, saved_at)] == steps[saved_at:]


class Reader(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.rows = nn.Linear(1, 1), []

    def training_step(self, batch, index):
        self.rows += numbered.targets([batch])
        return self.layer.weight.sum()

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), 0)


def repeating(**settings):
    return numbered.stage("s", "a", tokenizer=numbered.tokenizer(), batch_size=4, **ORDER | settings)


def fit(folder, data, checkpoint=None, **settings):
    module = Reader()
    trainer(folder, **settings).fit(module, data, ckpt_path=checkpoint)
    return module.rows


@pytest.mark.parametrize(
    ("stage", "limit"),
    [({}, {"max_steps": 30}), ({}, {"max_steps": 130}), ({"tokens_per_epoch": 400}, {"max_epochs": 3})],
    ids=str,
)
def test_a_stage_that_repeats_ends_where_the_trainer_stops_it(tmp_path, stage, limit):
    data = repeating(**stage)
    rows = fit(tmp_path, data, **limit)
    assert_one_sweep(rows[-120:], within=15)
    for shown in (inspect(data, 29), inspect(ready(repeating(**stage)), 29, **limit)):
        assert [row.input_ids[1:] for row in shown.batches[0].rows] == [row[:-1] for row in rows[116:120]]
    firsts = [each.first_step for each in plan(repeating(**stage), **limit).corpora[0].order.bins]
    bins = [bins_in_turn([row])[0] for row in rows]
    assert firsts == [bins.index(number) // 4 for number in range(BINS)]


def test_a_stage_that_repeats_resumes_exactly_or_towards_another_end(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=10, save_top_k=-1)
    rows = fit(tmp_path, repeating(), max_steps=30, callbacks=[saver])
    assert fit(tmp_path, repeating(), tmp_path / "step=10.ckpt", max_steps=30) == rows[40:]
    assert bins_in_turn(fit(tmp_path, repeating(), tmp_path / "step=10.ckpt", max_steps=15)) == [1, 2, 3]
    more = fit(tmp_path, repeating(), tmp_path / "step=30.ckpt", max_steps=80)
    assert_one_sweep(more, within=25)
    assert_nothing_twice(rows + more)


def test_a_stage_that_repeats_keeps_its_rows_when_a_decision_ends_it(tmp_path):
    data = repeating(tokens_per_epoch=400)
    script = Script({12: [("skip", 3)], 25: [("end_stage",)]})
    rows = fit(tmp_path, data, max_steps=40, callbacks=[script])
    shown = [row for step in range(25) for row in inspect(data, step).batches[0].rows]
    assert [row.input_ids[1:] for row in shown] == [row[:-1] for row in rows]


def test_a_run_with_no_known_end_reads_whole_passes():
    loader = ready(repeating(tokens_per_epoch=1000)).train_dataloader()
    assert_one_sweep([row for _ in range(4) for row in numbered.targets(loader)], within=25)


def test_a_position_of_an_earlier_release_goes_on_through_the_first_bins():
    def loader():
        return ready(mixing(part("s", 1500))).train_dataloader()

    state = loader().state_dict()
    del state["format"]
    state["identity"]["order"] = {"version": 2, "begun": 1, "chunks": []}
    old = loader()
    old.load_state_dict(state)
    assert numbered.targets(old) == numbered.served(mixing(part("s", 4000)))[:150]
