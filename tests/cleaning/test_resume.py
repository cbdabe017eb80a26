"""A corpus that has begun keeps its documents, and what it holds of a new set isn't scored."""

import shutil
from itertools import islice

import pytest

from lm_datamodules import Corpus, CurriculumDataModule, LMDataError, LMDataWarning, StageDataModule, plan
from tests.support.data import as_released, ready, rows, texts, tokens
from tests.support.prose import edited, prose
from tests.support.training import Recorder, tiny_gpt, trainer

OLD = prose(6, "old", (20, 30))
NEW = prose(6, "new", (20, 30))
FIRST = [*prose(10, "a", (20, 30)), *OLD[:2], *NEW[:2]]
SECOND = [*prose(10, "b", (20, 30)), *OLD[2:4], *NEW[2:4]]


@pytest.fixture
def build(file):
    sources = {"a": file(FIRST), "b": file(SECOND)}

    def curriculum(dedup=False, decontaminate="exact", **sets):
        shape = {"seq_len": 64, "batch_size": 4, "val_fraction": 0, "dedup": dedup}
        return CurriculumDataModule(
            stages=[StageDataModule(name=name, source=source, **shape) for name, source in sources.items()],
            corpora=[Corpus(name=name, val_source=file(held_out)) for name, held_out in sets.items()],
            tokenizer="bytes",
            decontaminate=decontaminate,
        )

    return curriculum


@pytest.fixture
def fit(tmp_path):
    def run(data, resume=False, **settings):
        recorder = Recorder()
        fitter = trainer(tmp_path, callbacks=[recorder], **settings)
        fitter.fit(tiny_gpt(), data, ckpt_path=tmp_path / "saved.ckpt" if resume else None)
        fitter.save_checkpoint(tmp_path / "saved.ckpt", weights_only=False)
        return recorder.steps

    return run


@pytest.mark.parametrize("mode", ["exact", "near"])
def test_with_a_new_set_and_without_the_old_one_in_an_empty_cache(build, fit, cache, mode):
    whole = fit(build(old=OLD, decontaminate=mode), max_epochs=1)
    steps = fit(build(old=OLD, decontaminate=mode), max_steps=3)
    shutil.rmtree(cache)
    new = NEW if mode == "exact" else [text.upper() for text in NEW]
    for stop in ({"max_steps": 5}, {"max_epochs": 1}):
        with pytest.warns(LMDataWarning, match="'new': 2 of its validation documents are left out of the"):
            steps |= fit(data := build(new=new, decontaminate=mode), resume=True, **stop)
    assert steps == whole
    assert texts(tokens(data, "new", "val")) == new[2:]
    assert texts(tokens(data, "b")) == SECOND[:-2]


def test_in_a_plain_loop(build):
    expected = rows(ready(build(old=OLD)).train_dataloader(epoch=0))
    loader = ready(build(old=OLD)).train_dataloader(epoch=0)
    served = rows(islice(loader, 3))
    data = ready(build(old=OLD, new=NEW))
    resumed = data.train_dataloader(epoch=0)
    with pytest.warns(LMDataWarning, match="'new': 2 of its validation documents are left out of the"):
        resumed.load_state_dict(loader.state_dict())
    assert served + rows(resumed) == expected
    assert texts(tokens(data, "new", "val")) == NEW[2:]


def test_scores_from_before_a_set_lost_its_leaks_are_dropped(build, fit):
    old = [*OLD[4:], edited(OLD[0], 25) + "."]
    fit(build(old=old), max_epochs=1)
    with pytest.warns(LMDataWarning, match="earlier scores are dropped"):
        fit(data := build(old=old, decontaminate="near"), resume=True)
    assert texts(tokens(data, "old", "val")) == OLD[4:]
    assert [list(validation.sets) for validation in data.history.validations] == [[], ["old"]]


def test_validating_a_checkpoint_scores_nothing_that_it_was_trained_on(build, fit, tmp_path):
    fit(build(old=OLD))
    trainer(tmp_path).validate(tiny_gpt(), data := build(new=NEW), ckpt_path=tmp_path / "saved.ckpt")
    assert texts(tokens(data, "new", "val")) == NEW[4:]


def test_a_run_of_an_earlier_release_keeps_the_text_of_all_its_stages(build):
    data = as_released(build(old=OLD), 2)
    assert [texts(tokens(data, name)) for name in "ab"] == [FIRST, SECOND]
    assert texts(tokens(data, "old", "val")) == OLD[4:]


def test_dedup_cannot_change_for_a_corpus_that_has_begun(build, fit):
    fit(build(old=OLD), max_steps=3)
    with pytest.raises(LMDataError, match="`dedup` was False and is True"):
        fit(build(old=OLD, dedup=True), resume=True)


def test_a_set_that_has_all_been_trained_on_is_not_scored(build, fit, tmp_path):
    fit(build(old=OLD), max_steps=3)
    with pytest.warns(LMDataWarning, match="'new': all of its validation documents are left out"):
        fit(data := build(old=OLD, new=NEW[:2]), resume=True)
    assert list(data.history.validations[-1].sets) == ["old"]
    found = plan(build(old=OLD, new=NEW[:2]), ckpt_path=tmp_path / "saved.ckpt")
    assert [corpus.val_tokens > 0 for corpus in found.corpora[:2]] == [True, False]
