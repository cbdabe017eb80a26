"""`order_by` with a scorer of the user's own."""

import math
from itertools import pairwise

import pytest

from lm_datamodules import Corpus, FileSource, Scorer, inspect, plan
from lm_datamodules.cli import main
from lm_datamodules.errors import ConfigError, ResumeError
from tests.batches.test_ordering import TEXTS, by_bin, in_order, write_records
from tests.support.data import rows, stage, write_jsonl


def letters_e(text):
    return text.count("e") / len(text)


class ShareOfE:
    """It isn't derived from `Scorer`, and has no annotations."""

    def __init__(self, version="v1", fails_after=None):
        self.version, self.fails_after, self.seen = version, fails_after, []

    def fingerprint(self):
        return self.version

    def score(self, documents, tokenizer):
        for document in documents:
            if len(self.seen) == self.fails_after:
                raise KeyboardInterrupt
            self.seen.append(tokenizer.decode(document.ids[document.is_target][:-1]))
            yield letters_e(self.seen[-1])


class Giving(Scorer):
    def __init__(self, scores, fingerprint="v1"):
        self.scores, self.given = scores, fingerprint

    def fingerprint(self):
        return self.given

    def score(self, documents, tokenizer):
        return self.scores


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


def test_its_scores_order_the_bins_and_are_shown(source):
    data, found = in_order(source, order_by=ShareOfE(), val_fraction=0)
    assert sorted(found) == sorted(TEXTS)
    for earlier, later in pairwise(by_bin(data, found)):
        assert max(map(letters_e, earlier)) <= min(map(letters_e, later))
    assert "by rising ShareOfE(v1)" in str(plan(data))
    for passage in inspect(data, 3).batches[0].rows[0].passages:
        assert passage.score == letters_e(TEXTS[passage.line - 1])


def test_it_runs_once_for_each_fingerprint(source):
    scorers = [ShareOfE(), ShareOfE(), ShareOfE("v2")]
    for scorer, bins in zip(scorers, (4, 5, 4), strict=True):
        stage(source=source, order_by=scorer, order_bins=bins, val_fraction=0)
    assert [scorer.seen for scorer in scorers] == [TEXTS, [], TEXTS]


@pytest.mark.parametrize(
    ("damage", "kept"),
    [(bytes, 120), (lambda data: data[:-5], 119), (lambda data: data[:800] + bytes(1120), 50)],
)
def test_scoring_goes_on_where_it_was_interrupted(source, cache, damage, kept, monkeypatch):
    monkeypatch.setattr("lm_datamodules.store.split._ENDS_AT_ONCE", 23)
    with pytest.raises(KeyboardInterrupt):
        stage(source=source, order_by=ShareOfE(fails_after=120), val_fraction=0)
    (journal,) = cache.rglob("*.partial")
    journal.write_bytes(damage(journal.read_bytes()))
    scorer = ShareOfE()
    resumed = stage(source=source, order_by=scorer, val_fraction=0)
    assert scorer.seen == TEXTS[kept:]
    assert not journal.exists()
    whole = stage(source=source, order_by=ShareOfE("v2"), val_fraction=0)
    assert rows(resumed.train_dataloader()) == rows(whole.train_dataloader())


def test_removing_a_store_removes_its_unfinished_scores(source, cache):
    with pytest.raises(KeyboardInterrupt):
        stage(source=source, order_by=ShareOfE(fails_after=9))
    (journal,) = cache.rglob("*.partial")
    main(["cache", "remove", journal.parent.name])
    assert not journal.exists()


def test_it_is_told_which_tokens_are_targets(tmp_path):
    chats = [
        {"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": text}]}
        for text in TEXTS
    ]
    scorer = ShareOfE()
    source = FileSource(write_records(tmp_path / "a.jsonl", chats), assistant_only=True)
    stage(source=source, order_by=scorer, val_fraction=0, seq_len=256)
    assert [text.strip() for text in scorer.seen] == TEXTS


def test_a_config_names_it_by_its_class(source, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(
        f"data: {{tokenizer: bytes, stages: [{{name: a, source: {source}, seq_len: 16, batch_size: 4, "
        f"order_by: {{class_path: {__name__}.ShareOfE, init_args: {{version: v7}}}}}}]}}"
    )
    main(["plan", "--config", str(tmp_path / "run.yaml"), "--devices", "1"])
    assert "by rising ShareOfE(v7)" in capsys.readouterr().out


def test_another_fingerprint_is_a_refused_resume(source):
    saved, other = (stage(source=source, order_by=ShareOfE(v)).train_dataloader() for v in ("v1", "v2"))
    with pytest.raises(ResumeError, match=r"`order_by` was 'ShareOfE\(v1\)' and is 'ShareOfE\(v2\)'"):
        other.load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (Giving([1, 2]), "fewer scores than there are documents"),
        (Giving([math.nan]), "Stage 'a': Giving gave nan for training document 1"),
        (Giving([math.inf]), "gave inf for training document 1"),
        (Giving(["3"]), "gave '3' for training document 1"),
        (Giving([[1, 2]]), r"gave \[1, 2\]"),
        (Giving(range(301)), "more scores than there are documents"),
        (Giving(0.5), "gave 0.5. Yield a number for each document"),
        (Giving([], fingerprint=None), r"fingerprint\(\) gave None"),
    ],
)
def test_what_is_no_score_for_each_document_is_refused_every_time(source, scorer, message):
    for _ in range(2):
        with pytest.raises(ConfigError, match=message):
            stage(source=source, order_by=scorer, val_fraction=0)


def test_scores_that_ended_too_soon_are_not_kept(source):
    with pytest.raises(ConfigError, match="fewer scores"):
        stage(source=source, order_by=Giving(range(299)), val_fraction=0)
    bins = plan(stage(source=source, order_by=Giving([7] * 300), val_fraction=0)).corpora[0].order.bins
    assert {each.lowest for each in bins} == {7}


@pytest.mark.parametrize("order_by", [ShareOfE, len])
def test_a_class_or_a_function_is_no_scorer(order_by):
    with pytest.raises(ConfigError, match="an object with the methods `fingerprint` and `score`"):
        Corpus(name="a", source="a.txt", order_by=order_by)
