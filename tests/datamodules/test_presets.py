"""The presets and their shipped configs, against a loopback Hub that has the real repositories' layouts."""

import csv
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lm_datamodules import (
    BabyLMDataModule,
    CurriculumDataModule,
    FileSource,
    FineWebEduDataModule,
    HubSource,
    LMDataError,
    LMDataWarning,
    OpenWebTextDataModule,
    ShakespeareDataModule,
    SimpleWikiDataModule,
    StageDataModule,
    TinyStoriesDataModule,
    WikiTextDataModule,
)
from lm_datamodules.cli.config import load_data
from lm_datamodules.config.parser import config_parser
from lm_datamodules.sources.hub import client as hub_client
from lm_datamodules.sources.hub import pieces as hub_pieces
from tests.support import hub_corpora
from tests.support.hub import hub_fixture, parquet  # noqa: F401

CONFIGS = Path(__file__).parents[2] / "configs"
BOS, EOS = 256, 257
# Every token, in order, so that a split can be read back as text.
IN_ORDER = {"tokenizer": "bytes", "shuffle": False, "drop_last": False}
PRESETS = [
    TinyStoriesDataModule,
    BabyLMDataModule,
    SimpleWikiDataModule,
    FineWebEduDataModule,
    ShakespeareDataModule,
    WikiTextDataModule,
    OpenWebTextDataModule,
]


@pytest.fixture
def corpora(hub, monkeypatch):
    hub_corpora.publish_corpora(hub)
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    return hub


def ready(data):
    data.prepare_data()
    data.setup("fit")
    return data


def ids(loader):
    batches = list(loader)
    targets = [id_ for batch in batches for id_ in batch["labels"].flatten().tolist() if id_ != -100]
    return [int(batches[0]["input_ids"][0, 0]), *targets]


def documents(loader, bos=True):
    """The texts in a loader of byte tokens, each of which must be wrapped as `bos` says."""
    text = "".join({BOS: "\x02", EOS: "\x03"}.get(id_) or chr(id_) for id_ in ids(loader))
    *found, rest = text.split("\x03")
    assert rest == ""
    assert all(each.startswith("\x02") == bos for each in found)
    return [each.removeprefix("\x02") for each in found]


def origins(texts):
    return {re.match(r"\[(.*) \d+\]", text)[1] for text in texts}


def test_tinystories_validates_on_its_own_split(corpora):
    data = ready(TinyStoriesDataModule(**IN_ORDER))
    stories = [hub_corpora.text("story", row) for row in range(400) if row % 100 != 7]
    assert documents(data.train_dataloader()) == stories
    assert documents(data.val_dataloader()) == [hub_corpora.text("val story", row) for row in range(60)]
    assert next(iter(data.train_dataloader()))["input_ids"].shape == (32, 256)


@pytest.mark.parametrize(
    ("settings", "seq_len", "parts"),
    [
        ({}, 384, {"CHILDES", "BNC", "Switchboard"}),
        ({"difficulty": "hard"}, 512, {"Project Gutenberg", "Simple Wikipedia", "Wikipedia"}),
        ({"data_sources": ["opensubtitles", "Ririro"]}, 384, {"OpenSubtitles", "Ririro"}),
    ],
)
def test_babylm_holds_out_from_every_part_that_it_keeps(corpora, settings, seq_len, parts):
    data = ready(BabyLMDataModule(**settings, **IN_ORDER))
    train, val = documents(data.train_dataloader()), documents(data.val_dataloader())
    assert origins(train) == origins(val) == parts
    assert len({*train, *val}) == len(train) + len(val) == 120 * len(parts)
    assert 0.02 < len(val) / (120 * len(parts)) < 0.09
    assert data.seq_len == seq_len


def test_babylm_without_its_source_column_is_an_error(hub):
    hub.push("BabyLM-community/babylm-eng", hub_corpora.babylm(column="origin"))
    with pytest.raises(LMDataError, match=r"Stage 'babylm_easy'.*no column 'data-source'.*'origin'"):
        BabyLMDataModule(tokenizer="bytes").prepare_data()


def test_babylm_without_a_token_says_how_to_get_in(corpora, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(LMDataError, match=r"Stage 'babylm_hard'.*gated.*hf auth login"):
        BabyLMDataModule(difficulty="hard", tokenizer="bytes").prepare_data()


@pytest.mark.parametrize("setting", ["max_tokens", "val_docs"])
def test_babylm_warns_of_a_prefix(setting):
    with pytest.warns(LMDataWarning, match="biased sample"):
        BabyLMDataModule(**{setting: 1000})


@pytest.mark.parametrize(
    ("preset", "settings", "expected", "count"),
    [
        (SimpleWikiDataModule, {}, {"20231101.simple"}, 400),
        (FineWebEduDataModule, {}, {"web 3.0", "web 3.5", "web 4.25"}, 900),
        (FineWebEduDataModule, {"min_score": 4}, {"web 4.25"}, 300),
        (FineWebEduDataModule, {"min_score": None}, {f"web {n}" for n in (2.5, 2.75, 3.0, 3.5, 4.25)}, 1500),
        (OpenWebTextDataModule, {}, {"open web"}, 1200),
    ],
)
def test_the_right_rows_are_split_between_training_and_validation(corpora, preset, settings, expected, count):
    data = ready(preset(**settings, **IN_ORDER))
    bos = preset is not OpenWebTextDataModule
    texts = documents(data.train_dataloader(), bos) + documents(data.val_dataloader(), bos)
    assert origins(texts) == expected
    assert len(set(texts)) == len(texts) == count


@pytest.mark.parametrize("local", [False, True])
def test_shakespeare_is_characters_with_the_last_tenth_held_out(corpora, tmp_path, local):
    play = hub_corpora.PLAY
    (tmp_path / "input.txt").write_text(play)
    source = tmp_path / "input.txt" if local else None
    data = ready(ShakespeareDataModule(source=source, shuffle=False, drop_last=False))
    train, val = (
        data.tokenizer.decode(ids(each)) for each in (data.train_dataloader(), data.val_dataloader())
    )
    assert data.vocab_size == 66
    assert (train, val) == (play[: len(play) * 9 // 10], play[len(play) * 9 // 10 :])
    assert bool(corpora.requests) != local


def test_shakespeare_joins_a_curriculum_with_another_tokenizer_when_told_to():
    with pytest.raises(LMDataError, match="tokenizer"):
        CurriculumDataModule(stages=[ShakespeareDataModule()], tokenizer="bytes")
    assert (
        CurriculumDataModule(stages=[ShakespeareDataModule(tokenizer=None)], tokenizer="bytes").vocab_size
        == 258
    )


@pytest.mark.parametrize("local", [False, True])
def test_wikitext_is_articles_in_three_splits(corpora, tmp_path, local):
    sizes = {"train": 40, "validation": 6, "test": 5}
    expected = {split: [hub_corpora.article(split, n) for n in range(size)] for split, size in sizes.items()}
    sources = {}
    if local:
        for setting, split in zip(("source", "val_source", "test_source"), sizes, strict=True):
            sources[setting] = tmp_path / f"wiki.{split}.raw"
            sources[setting].write_text("".join(f" \n{article} \n" for article in expected[split]))
    data = ready(WikiTextDataModule(**sources, **IN_ORDER))
    loaders = (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    assert [documents(loader, bos=False) for loader in loaders] == list(expected.values())


def test_wikitext_counts_the_broken_lines_that_it_skips(tmp_path, caplog):
    (tmp_path / "wiki.txt").write_bytes(b" = One = \n good \n bad \xff \n more \n bad \xff")
    source = FileSource(tmp_path / "wiki.txt", split="lines", on_error="skip")
    data = ready(WikiTextDataModule(source=source, val_fraction=0, **IN_ORDER))
    assert documents(data.train_dataloader(), bos=False) == [" = One = \n good \n \n more \n"]
    assert "2 (bad UTF-8)" in caplog.text


@pytest.mark.parametrize("preset", PRESETS)
def test_defaults_give_way_in_python_and_in_yaml(corpora, tmp_path, preset):
    settings = {"name": "mine", "seq_len": 16, "tokens_per_batch": 48, "val_batch_size": 2, "add_bos": False}
    settings |= {"tokenizer": "bytes", "shuffle": False}
    config = tmp_path / "config.yaml"
    config.write_text(
        json.dumps({"data": {"class_path": f"lm_datamodules.{preset.__name__}", "init_args": settings}})
    )
    for data in preset(**settings), load_data(config_parser("plan", ""), ["--config", str(config)])[0]:
        batch = next(iter(ready(data).train_dataloader()))["input_ids"]
        assert (type(data), data.name, batch.shape) == (preset, "mine", (3, 16))
        assert BOS not in batch
        assert next(iter(data.val_dataloader()))["input_ids"].shape == (2, 16)


def test_revision_picks_the_commit(corpora):
    files = hub_corpora.openwebtext() | {
        "plain_text/train-00000-of-00004.parquet": parquet([{"text": "Tagged"}])
    }
    corpora.push("Skylion007/openwebtext", files, ref="v2")
    data = ready(OpenWebTextDataModule(revision="v2", val_fraction=0, **IN_ORDER))
    assert documents(data.train_dataloader(), bos=False)[0] == "Tagged"


def test_a_copy_gets_the_presets_filter_beside_its_own(hub, tmp_path):
    rows = [
        {"text": f"{score} {language}", "score": score, "language": language}
        for score in (2, 4)
        for language in "ab"
    ]
    (tmp_path / "web.parquet").write_bytes(parquet(rows))
    source = FileSource(tmp_path / "web.parquet", filters={"language": {"equals": "a"}})
    data = ready(FineWebEduDataModule(source=source, val_fraction=0, **IN_ORDER))
    assert documents(data.train_dataloader()) == ["4 a"]
    assert source.filters == {"language": {"equals": "a"}}
    assert hub.requests == []


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        (TinyStoriesDataModule, {"batch_size": 32, "tokens_per_batch": 4096}, "Keep one"),
        (SimpleWikiDataModule, {"source": "wiki.jsonl", "revision": "v1"}, "`revision` is for the Hub"),
        (BabyLMDataModule, {"difficulty": "medium"}, "'easy' or 'hard'"),
        (BabyLMDataModule, {"data_sources": []}, "at least one value"),
        (BabyLMDataModule, {"data_sources": "CHILDES"}, "takes a list"),
        (
            FineWebEduDataModule,
            {"source": HubSource("a/b", filters={"score": {"at_most": 4}})},
            "both filter",
        ),
    ],
)
def test_bad_settings_are_refused(preset, settings, message):
    with pytest.raises(LMDataError, match=f"^Stage '.*{message}"):
        preset(**settings)


def large_stage(**settings):
    return StageDataModule(
        name="web", source=HubSource("owner/large"), seq_len=512, batch_size=64, **settings, **IN_ORDER
    )


def push_large(hub, rows):
    """Eight files, of a kilobyte a row."""
    files = {
        f"train-{part}.parquet": parquet([{"text": f"{part} {row} " + "x" * 1000} for row in range(rows)])
        for part in range(8)
    }
    hub.push("owner/large", files)


def test_max_tokens_downloads_little_and_a_warm_cache_works_offline(hub):
    push_large(hub, 2000)
    settings = {"max_tokens": 200_000, "val_docs": 5}
    first = ids(ready(large_stage(**settings)).train_dataloader())
    assert len(first) == 200_000
    assert hub.sent.total() < 4_000_000
    hub.push("owner/large", {"train.txt": b"A new commit\n"})
    hub.requests.clear()
    assert ids(ready(large_stage(**settings)).train_dataloader()) == first
    assert hub.requests == []


@pytest.mark.parametrize("broken", ["train-0.parquet", "train-5.parquet"])
def test_a_dropped_connection_loses_no_finished_piece(hub, monkeypatch, tmp_path, broken):
    push_large(hub, 500)
    monkeypatch.setattr(hub_client, "DOWNLOAD", (0, 20.0))
    hub.fault = lambda path: "drop" if path == broken and hub.sent[path] > 100_000 else None
    with pytest.raises(LMDataError, match=f"Stage 'web'.*{broken} can't be reached"):
        large_stage().prepare_data()
    with pytest.raises(LMDataError):
        large_stage().setup("fit")
    hub.fault = lambda path: None
    hub.sent.clear()
    resumed = ready(large_stage())
    assert set(hub.sent) == {f"train-{part}.parquet" for part in range(int(broken[6]), 8)}
    clean = ready(large_stage(cache_dir=tmp_path / "clean"))
    for ours, theirs in zip(resumed.train_dataloader(), clean.train_dataloader(), strict=True):
        assert ours["labels"].equal(theirs["labels"])
    assert ids(resumed.val_dataloader()) == ids(clean.val_dataloader())


def test_pieces_without_a_row_group_change_no_token(corpora, monkeypatch, tmp_path):
    whole = ids(ready(SimpleWikiDataModule(**IN_ORDER)).train_dataloader())
    monkeypatch.setattr(hub_pieces, "PIECE_BYTES", 5000)
    assert (
        ids(ready(SimpleWikiDataModule(cache_dir=tmp_path / "cut", **IN_ORDER)).train_dataloader()) == whole
    )


def test_the_curriculum_config_has_the_five_stages():
    data, _ = load_data(config_parser("plan", ""), ["--config", "curriculum"])
    settings = [stage._settings for stage in data.stages]
    assert [(each.name, each.seq_len, each.val_docs, each.val_fraction) for each in settings] == [
        ("s0", 256, "auto", 0.01),
        ("s0b", 384, "auto", 0.05),
        ("s0c", 512, "auto", 0.05),
        ("s1", 512, "auto", 0.05),
        ("s2", 512, "auto", 0.01),
    ]
    assert data.shared.decontaminate == "near"
    assert {(each.add_bos, each.add_eos, each.val_batch_size) for each in settings} == {(True, True, 16)}
    assert [set(each.drawn[1:]) for each in settings] == [{s.name for s in settings[:n]} for n in range(5)]


def fit(folder, *args):
    """Run `lightning fit` with a tiny model, and return the rows that it logged."""
    tiny = ["--model.layers=1", "--model.heads=1", "--model.width=16", "--model.learning_rate=0.02"]
    trainer = ["accelerator=cpu", "precision=32", "enable_progress_bar=false", "val_check_interval=1.0"]
    command = [Path(sys.executable).with_name("lightning"), "fit", *args, *tiny]
    command += [f"--trainer.{option}" for option in trainer]
    command += [
        "--trainer.logger=CSVLogger",
        "--trainer.logger.save_dir=logs",
        "--trainer.log_every_n_steps=1",
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    with next(folder.glob("logs/*/*/metrics.csv")).open() as file:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ("tinystories", ["--data.tokenizer=bytes", "--data.batch_size=2"]),
        ("shakespeare", ["--data.tokens_per_epoch=7680"]),
    ],
)
def test_a_lone_stages_config_trains(corpora, tmp_path, config, overrides):
    rows = fit(tmp_path, "--config", config, *overrides)
    last = [row for row in rows if "val/loss" in row][-1]
    assert last[f"val/{config}/loss"] < 0.8 * next(row["train/loss"] for row in rows if "train/loss" in row)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overlay", [[], ["--config", "multi_gpu", "--trainer.devices=2"]], ids=["one process", "multi_gpu"]
)
def test_the_curriculum_config_runs_all_five_stages(corpora, tmp_path, overlay):
    stages = ["s0", "s0b", "s0c", "s1", "s2"]
    overrides = [
        "--data.tokenizer=bytes",
        "--data.stages.s0.max_tokens=20000",
        "--data.stages.s2.max_tokens=20000",
    ]
    for setting in ("batch_size=2", "tokens_per_epoch=16384", "val_tokens=1024"):
        overrides += [f"--data.stages.{stage}.{setting}" for stage in stages]
    rows = fit(tmp_path, "--config", CONFIGS / "curriculum.yaml", *overlay, *overrides)
    validations = [row for row in rows if "val/loss" in row]
    assert len(validations) == len(stages)
    for stage in stages:
        losses = [row[f"val/{stage}/loss"] for row in validations]
        assert all(map(math.isfinite, losses))
        assert losses[-1] < losses[0]
    assert "val/s1/forgetting" in validations[-1]
