"""Random curricula against a reference model that is too simple to be fast."""

import random
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lm_datamodules import LMDataError, inspect, plan
from tests.support import numbered
from tests.support.data import ready, tokens
from tests.support.steering import Script, plain_steps
from tests.support.training import Recorder, tiny_gpt, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lm_datamodules.LMDataWarning")
LENGTHS = (6, 8, 12, 16, 24, 32)


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


class Config:
    """Corpora a, b and c, and stages that mix them or have one of them, or d, as their own source."""

    def __init__(self, seed):
        chooser = self.chooser = random.Random(seed)
        self.seed = seed
        self.texts = {
            name: {
                "tokens": chooser.randint(700, 4000),
                "shuffle": chooser.random() < 0.8,
                "val_fraction": chooser.choice([0, 0.1]),
            }
            for name in numbered.NAMES
        }
        self.caps = {name: chooser.choice([0.3, 1, 1.5]) for name in "bc" if chooser.random() < 0.4}
        self.stages = [self.random_stage(f"s{number}") for number in range(chooser.randint(1, 4))]

    def random_stage(self, name):
        chooser = self.chooser
        text = chooser.choice([None, None, "a", "d"])
        settings = {"name": name, "text": text, "seq_len": chooser.choices(LENGTHS, k=chooser.randint(1, 3))}
        if text is None or chooser.random() < 0.7:
            settings["tokens_per_epoch"] = chooser.randint(700, 2000)
        mixed = chooser.sample([each for each in "abc" if each != text], k=chooser.randint(0, 2))
        values = [0.1, 0.15, 0.3] if text else [1, 2, 5, 30]
        settings["mix"] = {
            each: chooser.choice([chooser.choice(values), [*chooser.choices([0, *values], k=2), values[1]]])
            for each in mixed
        }
        if text is None:  # The uncapped corpus can always fill a gap.
            settings["mix"]["a"] = chooser.choice([3, [9, 1]])
        return settings | {"position_ids": chooser.random() < 0.2}

    def build(self, stages=None, **every):
        corpora = [
            numbered.corpus(name, max_passes=self.caps.get(name), **self.texts[name]) for name in "abc"
        ]
        built = [
            numbered.stage(**each | self.texts.get(each["text"], {}) | every)
            for each in stages or self.stages
        ]
        return numbered.curriculum(*built, corpora=corpora, seed=self.seed)

    def by_stage(self, epochs):
        left = iter(epochs)
        return [
            [row for epoch in islice(left, len(each["seq_len"])) for row in epoch] for each in self.stages
        ]


def asked_shares(stage, times):
    weights = {
        name: np.interp(times, np.linspace(0, 1, np.size(values)), np.atleast_1d(values))
        for name, values in stage["mix"].items()
    }
    total = sum(weights.values(), np.zeros_like(times))
    if stage["text"]:
        return weights | {stage["text"]: 1 - total}
    return {name: weight / total for name, weight in weights.items()}


def split_tokens(data, split):
    """Each text's tokens, whichever corpus or stage has them."""
    found = [tokens(data, name, split) for name in data.opened.having(split)]
    return {numbered.name_of(each): each for each in found}


@pytest.mark.parametrize("seed", seeds(30, 200))
def test_coverage_shares_and_holdout(seed):
    config = Config(seed)
    data = config.build()
    epochs = numbered.epochs(data)
    rows, texts = [row for epoch in epochs for row in epoch], split_tokens(data, "train")
    held_out = {token for each in split_tokens(data, "val").values() for token in each}
    assert held_out.isdisjoint(token for row in rows for token in row)

    for name, text in texts.items():
        own = [row for row in rows if numbered.name_of(row) == name]
        counts, place = np.zeros(len(text) - 1, int), {token: at for at, token in enumerate(text[1:])}
        passed_over = max(LENGTHS)  # A pass's tail, and less than a row at each change of length.
        for before, row in zip([[], *own], own, strict=False):
            start = place[row[0]]
            assert row == text[start + 1 : start + 1 + len(row)]
            passed_over += len(row) * (len(row) != len(before))
            counts[start : start + len(row)] += 1
            behind = counts.max() - 1
            assert np.maximum(behind - counts, 0).sum() <= behind * passed_over
        assert counts.sum() <= config.caps.get(name, np.inf) * len(text)

    capped = any("max_passes" in note for note in plan(data).notes if note.startswith("Stage"))
    for stage, own in zip(config.stages, config.by_stage(epochs), strict=True):
        if "tokens_per_epoch" in stage:
            assert list(map(len, own)) == [
                length for length in stage["seq_len"] for _ in range(stage["tokens_per_epoch"] // length)
            ]
        sizes = np.array(list(map(len, own)))
        middles = (sizes.cumsum() - sizes / 2) / sizes.sum()
        for name, shares in () if capped else asked_shares(stage, middles).items():
            given = np.array([numbered.name_of(row) == name for row in own])
            assert np.abs(((given - shares) * sizes).cumsum()).max() <= 4 * max(LENGTHS)


@pytest.mark.parametrize("seed", seeds(15, 100))
def test_the_plan_is_the_run(seed):
    config = Config(seed)
    data = config.build(batch_size=config.chooser.choice([1, 1, 3, 4]))
    planned, epochs = plan(data), numbered.epochs(data)
    by_stage = config.by_stage(epochs)
    assert planned.total_steps == sum(len(data.train_dataloader(epoch=n)) for n in range(len(epochs)))
    texts = {each["name"]: each["text"] for each in config.stages}
    for corpus in planned.corpora:
        name = texts.get(corpus.name, corpus.name)
        own = [[token for row in rows if numbered.name_of(row) == name for token in row] for rows in by_stage]
        assert Counter(corpus.tokens_by_stage) == Counter(dict(zip(texts, map(len, own), strict=True)))
        unique = len({token for each in own for token in each})
        assert corpus.unique_tokens + corpus.repeated_tokens == sum(map(len, own))
        assert corpus.unique_tokens == pytest.approx(unique, abs=(0.1 if corpus.estimated else 0.04) * unique)
        if corpus.repeated_tokens == 0:
            assert unique == corpus.drawn_tokens


@pytest.mark.parametrize("seed", seeds(20, 100))
def test_a_position_resumes_with_another_batch_size_and_other_later_stages(seed):
    config = Config(seed)
    data = config.build()
    epochs = numbered.epochs(data)
    epoch = config.chooser.randrange(len(epochs))
    loader, served = data.train_dataloader(epoch=epoch), config.chooser.randint(1, len(epochs[epoch]))
    list(islice(loader, served))
    owners = [number for number, each in enumerate(config.stages) for _ in each["seq_len"]]
    begun = config.stages[: owners[epoch] + 1]
    branch = [*begun, config.random_stage("other")]

    for stages, stop in ((config.stages, len(epochs)), (branch, sum(len(each["seq_len"]) for each in begun))):
        resumed = ready(config.build(stages, batch_size=3))
        first = resumed.train_dataloader(epoch=epoch)
        first.load_state_dict(loader.state_dict())
        later = [resumed.train_dataloader(epoch=number) for number in range(epoch + 1, stop)]
        for got, expected in zip(
            [first, *later], [epochs[epoch][served:], *epochs[epoch + 1 :]], strict=False
        ):
            assert numbered.targets(got) == expected[: len(expected) // 3 * 3]


@pytest.mark.parametrize("seed", seeds(3, 20))
def test_a_trainer_runs_the_plan_and_resumes_anywhere(seed, tmp_path):
    config = Config(seed)
    settings = {"accumulate_grad_batches": config.chooser.choice([1, 2])}

    def fit(*callbacks, checkpoint=None):
        recorder, data = Recorder(), config.build(batch_size=4)
        fitter = trainer(tmp_path, callbacks=[recorder, *callbacks], **settings)
        fitter.fit(tiny_gpt(heads=1, width=2), data, ckpt_path=checkpoint)
        return recorder.steps, data.history.stages

    planned = plan(config.build(batch_size=4), **settings)
    stop = config.chooser.randrange(planned.total_steps // 2, planned.total_steps)
    steps, stages = fit(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=stop, save_top_k=-1))
    assert len(steps) == planned.total_steps
    assert [each.tokens for each in stages] == [
        {part.corpus: part.tokens for part in each.mix} for each in planned.stages
    ]
    assert fit(checkpoint=tmp_path / f"step={stop}.ckpt") == (
        {step: rows for step, rows in steps.items() if step >= stop},
        stages,
    )


def steered(seed, one_length=False, skips=True, **every):
    """A random curriculum under random decisions: those that it took, and each step's rows and state."""
    config, calls = Config(seed), {}
    chooser = config.chooser
    for each in config.stages if one_length else ():
        each["seq_len"] = [12] * len(each["seq_len"])
    data = ready(config.build(**every))
    owners = [each for each in config.stages for _ in each["seq_len"]]

    def decide(step, loader):
        text, values = owners[loader.epoch]["text"], [0, 0.05, 0.3, [0, 0.4], [0.3, 0.1, 0.2]]
        while chooser.random() < 0.1:
            mix = {name: chooser.choice(values) for name in chooser.sample("bc", chooser.randint(0, 2))}
            choices = [("set_mix", mix if text else mix | {"a": 0.4}), ("skip", chooser.randint(1, 30))]
            (call,) = chooser.choices([*choices, ("end_stage",)], [10, 3 * skips, 1])
            try:
                getattr(data, call[0])(*call[1:])
                calls.setdefault(step, []).append(call)
            except LMDataError as error:
                assert "max_passes" in str(error)
        return ()

    steps = [(rows, loader.state_dict()) for rows, loader in plain_steps(data, decide)]
    return config, data, calls, steps


@pytest.mark.parametrize("seed", seeds(4, 24))
def test_a_steered_run_resumes_anywhere_and_no_decision_moves_an_earlier_row(seed):
    config, data, calls, steps = steered(seed, batch_size=3)
    rows = [each for each, _ in steps]
    assert data.total_steps == plan(data).total_steps == len(steps)
    assert [row for each in rows for row in each] == [
        row for epoch in range(data.num_epochs) for row in numbered.targets(data.train_dataloader(epoch))
    ]
    for stop in config.chooser.sample(range(1, len(steps) + 1), min(2, len(steps))):
        resumed = plain_steps(ready(config.build(batch_size=3)), calls, steps[stop - 1][1], stop)
        assert [each for each, _ in resumed] == rows[stop:]


@pytest.mark.parametrize("one_length", [True, False])
@pytest.mark.parametrize("seed", seeds(3, 16))
def test_steering_repeats_and_loses_no_text(seed, one_length):
    config, data, _, steps = steered(seed, one_length, skips=False)
    texts = {each["name"]: each["text"] for each in config.stages}
    cut_short = [texts.get(name, name) for name in data.state.plan.order.cut_short()]
    for name, text in split_tokens(data, "train").items():
        own = [row for rows, _ in steps for row in rows if numbered.name_of(row) == name]
        counts, place = np.zeros(len(text) - 1, int), {token: at for at, token in enumerate(text[1:])}
        for row in own:
            start = place[row[0]]
            assert row == text[start + 1 : start + 1 + len(row)]
            counts[start : start + len(row)] += 1
            if counts.max() > 1 and one_length:
                assert np.ptp(counts[: len(counts) // 12 * 12]) <= 1
            elif counts.max() > 1 and name not in cut_short:
                assert (counts == 0).sum() <= 0.04 * len(text) + max(LENGTHS) * (data.num_epochs + 2)
        assert counts.sum() <= config.caps.get(name, np.inf) * len(text)


@pytest.mark.parametrize("seed", seeds(2, 5))
def test_a_trainer_steers_as_a_plain_loop_does_and_its_checkpoint_tells_all(seed, tmp_path):
    config, _, calls, steps = steered(seed, batch_size=4)
    recorder, data = Recorder(), config.build(batch_size=2)
    fitter = trainer(
        tmp_path, callbacks=[recorder, Script(calls, during=seed % 2)], accumulate_grad_batches=2
    )
    fitter.fit(tiny_gpt(heads=1, width=2), data)
    assert [[row[1:] for row in rows] for rows in recorder.steps.values()] == [
        [row[:-1] for row in rows] for rows, _ in steps
    ]
    fitter.save_checkpoint(tmp_path / "end.ckpt", weights_only=False)
    planned = plan(config.build(batch_size=4), ckpt_path=tmp_path / "end.ckpt")
    assert (planned.total_steps, planned.decisions) == (len(steps), data.history.decisions)
    assert [+Counter(each.tokens) for each in data.history.stages] == [
        +Counter({part.corpus: part.tokens for part in each.mix}) for each in planned.stages
    ]
    step = config.chooser.randrange(len(steps))
    (batch,) = inspect(config.build(batch_size=4), step, ckpt_path=tmp_path / "end.ckpt").batches
    assert [row.labels for row in batch.rows] == steps[step][0]


@pytest.mark.parametrize("seed", seeds(4, 20))
def test_accepted_changes_go_on_from_the_saved_row(seed):
    config, _, _, steps = steered(seed, one_length=True, skips=False)
    chooser = config.chooser
    stop = chooser.randrange(len(steps))
    served, state = [row for rows, _ in steps[: stop + 1] for row in rows], steps[stop][1]
    stage = [each for each in config.stages for _ in each["seq_len"]][state["epoch"]]
    for _ in range(2):
        for setting in chooser.sample(["mix", "seq_len", "tokens_per_epoch"], chooser.randint(1, 2)):
            stage[setting] = {
                "mix": {"b": chooser.choice([0.1, 0.2, [0.3, 0]])} | ({} if stage["text"] else {"a": 1}),
                "seq_len": [*stage["seq_len"], 12],
                "tokens_per_epoch": chooser.randint(300, 3000),
            }[setting]
        data = config.build()
        data.shared = replace(data.shared, accept_changes=True)
        later = [(rows, loader.state_dict()) for rows, loader in plain_steps(ready(data), {}, state)]
        whole = [
            row for epoch in range(data.num_epochs) for row in numbered.targets(data.train_dataloader(epoch))
        ]
        assert whole == served + [row for rows, _ in later for row in rows]
        for name, text in split_tokens(data, "train").items():
            counts = Counter(row[0] for row in whole if numbered.name_of(row) == name)
            assert max(counts.values(), default=0) <= -(-counts.total() // ((len(text) - 1) // 12))
            assert 12 * counts.total() <= config.caps.get(name, np.inf) * len(text)
        if not later or later[0][1]["identity"]["begun"][-1] != stage["name"]:
            break
        served, state = served + later[0][0], later[0][1]
        assert [rows for rows, _ in plain_steps(ready(config.build()), {}, state)] == [
            rows for rows, _ in later[1:]
        ]
