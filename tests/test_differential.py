"""Random curricula against a reference model that is too simple to be fast."""

import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lm_datamodules import plan
from tests.support import numbered
from tests.support.data import ready, tokens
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
