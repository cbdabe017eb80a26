"""LossScorer, against losses that are worked out here, one document at a time."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lm_models import CausalLMModule, GPTModule, LossScorer, export_model

from lm_datamodules import StageDataModule, compare
from lm_datamodules.cli import main
from lm_datamodules.errors import ConfigError, ResumeError
from lm_datamodules.scorer import TokenizedDocument
from lm_datamodules.tokenization import load_tokenizer
from tests.support.data import EOS, documents, stage, write_jsonl
from tests.support.ddp_job import RankRecorder, collect
from tests.support.processes import free_port
from tests.support.tokenizers import write_tokenizer
from tests.support.training import tiny_gpt, trainer

TEXTS = documents("A", 80)
CONTEXT = 32
ROUNDED = 6e-4

pytestmark = pytest.mark.filterwarnings("ignore::lm_datamodules.LMDataWarning")


def train(folder, module, **settings):
    source = write_jsonl(folder / "a.jsonl", TEXTS)
    settings = {"seq_len": CONTEXT, "batch_size": 4, "tokenizer": "bytes", "cache_dir": folder} | settings
    fitter = trainer(folder, max_steps=20)
    fitter.fit(module, StageDataModule(name="a", source=source, **settings))
    fitter.save_checkpoint(folder / "run" / "last.ckpt")
    return folder / "run" / "last.ckpt"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return train(tmp_path_factory.mktemp("scorer"), tiny_gpt(dropout=0.2))


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


def document(text, targets_from=0):
    ids = np.array([*text.encode(), EOS])
    return TokenizedDocument(ids, np.arange(len(ids)) >= targets_from)


def scores(scorer, given=None):
    return list(scorer.score(given or map(document, TEXTS), load_tokenizer("bytes")))


@torch.no_grad()
def losses(module, ids, context=CONTEXT):
    """Of each token but the first."""
    ids = torch.tensor(ids)
    logits = torch.cat([module.eval()(window[None])[0] for window in ids[:-1].split(context)])
    return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")


def expected(module, context=CONTEXT, opener=EOS):
    means = [losses(module, [opener, *text.encode(), EOS], context).mean().item() for text in TEXTS]
    return pytest.approx(means, abs=ROUNDED)


@pytest.mark.parametrize("settings", [{}, {"tokens_per_batch": 20}, {"context": 7}], ids=str)
def test_a_score_is_the_mean_loss_over_all_windows_of_a_document(checkpoint, settings):
    module = GPTModule.load_from_checkpoint(checkpoint, map_location="cpu")
    assert max(map(len, TEXTS)) > 2 * CONTEXT
    assert scores(LossScorer(checkpoint, **settings)) == expected(module, settings.get("context", CONTEXT))


def test_only_targets_count_unless_a_document_has_none(checkpoint):
    text = max(TEXTS, key=len)
    each = losses(GPTModule.load_from_checkpoint(checkpoint, map_location="cpu"), [EOS, *text.encode(), EOS])
    found = scores(LossScorer(checkpoint), [document(text, 40), document(text, 1000)])
    assert found == pytest.approx([each[40:].mean().item(), each.mean().item()], abs=ROUNDED)


def test_a_model_that_was_trained_with_bos_gets_one_before_each_document(tmp_path):
    module = tiny_gpt()
    scorer = LossScorer(train(tmp_path, module, add_bos=True))
    bos = load_tokenizer("bytes").bos_id
    with_bos = [
        TokenizedDocument(np.append(bos, ids), np.append(True, mask)) for ids, mask in map(document, TEXTS)
    ]
    assert scores(scorer) == expected(module, opener=bos)
    assert scores(scorer, with_bos) == expected(module, opener=bos)


def test_bfloat16_gives_nearly_the_same_scores(checkpoint):
    exact, fast = scores(LossScorer(checkpoint)), scores(LossScorer(checkpoint, bfloat16=True))
    assert fast != exact
    assert fast == pytest.approx(exact, abs=0.03)


def test_the_fingerprint_follows_the_model_and_not_its_place(checkpoint, tmp_path):
    own = LossScorer(checkpoint).fingerprint()
    moved = shutil.copy(checkpoint, tmp_path / "moved [1].ckpt")
    same = [
        LossScorer(moved),
        LossScorer(checkpoint.parent),
        LossScorer(checkpoint, tokens_per_batch=9, device="cpu"),
    ]
    assert {scorer.fingerprint() for scorer in same} == {own}
    others = [
        LossScorer(train(tmp_path, tiny_gpt(1))),
        LossScorer(moved, context=8),
        LossScorer(moved, bfloat16=True),
    ]
    assert len({own, *(scorer.fingerprint() for scorer in others)}) == 4


def test_scoring_draws_no_random_number(checkpoint, source):
    before = torch.get_rng_state()
    stage(source=source, order_by=LossScorer(checkpoint))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_model_with_another_tokenizer_is_refused(checkpoint, source, tmp_path):
    write_tokenizer(tmp_path / "other")
    with pytest.raises(ConfigError, match=r"Stage 'a': .* trained with the tokenizer bytes, and the data's"):
        stage(source=source, order_by=LossScorer(checkpoint), tokenizer=str(tmp_path / "other"))


class Doubled(GPTModule):
    def forward(self, input_ids, position_ids=None):
        return 2 * super().forward(input_ids, position_ids)


def test_what_cannot_score_is_refused_with_its_cause(checkpoint, tmp_path):
    (tmp_path / "cut.ckpt").write_bytes(checkpoint.read_bytes()[:999])
    diverged = torch.load(checkpoint)
    diverged["state_dict"]["gpt.norm.weight"] *= torch.nan
    torch.save(diverged, tmp_path / "diverged.ckpt")
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty" / "config.json").write_text("{}")
    causes = {
        "There is no checkpoint at .*Did you mean": LossScorer(checkpoint.with_name("lats.ckpt")),
        "cut short or damaged": LossScorer(tmp_path / "cut.ckpt"),
        "isn't finite": LossScorer(tmp_path / "diverged.ckpt"),
        "lacks a model's weights": LossScorer(tmp_path / "empty"),
        "a `forward` of its own": LossScorer(train(tmp_path, Doubled(layers=1, heads=1, width=4))),
        "can't use the `device` 'gpu'": LossScorer(checkpoint, device="gpu"),
    }
    for cause, scorer in causes.items():
        with pytest.raises(ConfigError, match=cause):
            scores(scorer)
    with pytest.raises(ConfigError, match="Save a loaded model first"):
        LossScorer(tiny_gpt())


def fit(folder, checkpoint, ranks=1, resume=None, **settings):
    shape = {
        "seq_len": 16,
        "batch_size": 4 // ranks,
        "tokens_per_epoch": 640,
        "epochs": 1,
        "tokenizer": "bytes",
    }
    data = StageDataModule(
        name="a", source=folder / "a.jsonl", order_by=LossScorer(checkpoint), **shape | settings
    )
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=4, save_top_k=-1)
    strategy = "ddp_fork" if ranks > 1 else "auto"
    fitter = trainer(folder, callbacks=[RankRecorder(folder), saver], devices=ranks, strategy=strategy)
    fitter.fit(tiny_gpt(), data, ckpt_path=resume)
    return collect(folder)["steps"]


def test_a_run_resumes_on_two_ranks_that_score_again(checkpoint, source, tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)  # CUDA doesn't survive a fork.
    steps = fit(tmp_path, checkpoint)
    resumed = fit(tmp_path, checkpoint, 2, tmp_path / "step=4.ckpt", cache_dir=tmp_path / "empty")
    assert resumed == {step: rows for step, rows in steps.items() if step >= 4}


def test_a_machine_whose_losses_differ_resumes_or_is_told_what_to_copy(
    checkpoint, source, tmp_path, cache, monkeypatch
):
    steps = fit(tmp_path, checkpoint)
    exact = LossScorer._losses

    def resume(error):
        monkeypatch.setattr(LossScorer, "_losses", lambda *given: exact(*given) * np.float32(1 + error))
        resumed = fit(tmp_path, checkpoint, resume=tmp_path / "step=4.ckpt", cache_dir=tmp_path / str(error))
        assert resumed == {step: rows for step, rows in steps.items() if step >= 4}

    resume(2e-7)
    with pytest.raises(
        ResumeError, match=r"from one machine to another.*copy .* \.rows files into"
    ) as refusal:
        resume(1e-3)
    folder = str(refusal.value).partition("files into ")[2].partition(")")[0]
    for table in cache.rglob("*.rows"):
        shutil.copy(table, folder)
    resume(1e-3)


@pytest.fixture
def config(checkpoint, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(checkpoint, "small.ckpt")
    scorer = {"class_path": "lm_models.LossScorer", "init_args": {"model": "small.ckpt"}}
    only = {"name": "a", "source": source, "seq_len": 16, "batch_size": 4, "tokens_per_epoch": 640}
    written = {
        "trainer": {
            "accelerator": "cpu",
            "devices": 1,
            "enable_progress_bar": False,
            "default_root_dir": "run",
        },
        "model": {"layers": 1, "heads": 1, "width": 4},
        "data": {"tokenizer": "bytes", "stages": [only | {"order_by": scorer, "val_fraction": 0.1}]},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(written))
    return "run.yaml"


def test_a_saved_config_plans_and_inspects_the_run(config, tmp_path, capsys):
    main(["fit", "--config", config])
    (saved,) = (tmp_path / "run").rglob("config.yaml")
    capsys.readouterr()
    main(["plan", "--config", str(saved), "--ckpt_path", "run", "--json"])
    order = json.loads(capsys.readouterr().out)["corpora"][0]["order"]
    assert order["order_by"] == f"LossScorer({LossScorer('small.ckpt').fingerprint()})"
    assert [each["first_step"] for each in order["bins"]] == list(range(10))
    main(["inspect", "--config", str(saved), "--step", "9"])
    assert "bin 10" in capsys.readouterr().out


def test_compare_shuffles_and_reverses_it_and_notices_another_model(config, tmp_path):
    def orders():
        compare(config, controls=["mixed", "reversed"], seeds=1, output="out", train=False)
        for arm in ("run", "mixed", "reversed"):
            written = yaml.safe_load((tmp_path / "out" / arm / "seed-0" / "config.yaml").read_text())
            settings = written["data"]["init_args"]["stages"][0]["init_args"]
            yield settings["order_by"] and settings["order_by"]["class_path"], settings["descending"]

    assert list(orders()) == [("lm_models.LossScorer", False), (None, False), ("lm_models.LossScorer", True)]
    main(["fit", "--config", "out/run/seed-0/config.yaml"])
    (tmp_path / "again").mkdir()
    shutil.copy(train(tmp_path / "again", tiny_gpt(1)), "small.ckpt")
    with pytest.raises(ConfigError, match="or another scorer"):
        list(orders())


def test_a_transformers_folder_scores_as_the_checkpoint_that_it_came_from(checkpoint, source, tmp_path):
    pytest.importorskip("transformers")
    module = GPTModule.load_from_checkpoint(checkpoint, map_location="cpu")
    tokenizer = load_tokenizer("bytes")
    export_model(module, tokenizer, tmp_path / "exported")
    scorer = LossScorer(tmp_path / "exported")
    assert scores(scorer) == expected(module)
    module.trained_on["add_bos"] = True
    export_model(module, tokenizer, tmp_path / "with_bos")
    assert scores(LossScorer(tmp_path / "with_bos")) == expected(module, opener=tokenizer.bos_id)
    write_tokenizer(tmp_path / "other")
    with pytest.raises(ConfigError, match="trained with its own tokenizer"):
        stage(source=source, order_by=scorer, tokenizer=str(tmp_path / "other"))
    with pytest.raises(ConfigError, match=r"has 32 positions. Lower `context` from 33"):
        scores(LossScorer(tmp_path / "exported", context=33))


def test_a_transformers_model_with_learned_positions_scores_longer_documents(tmp_path):
    transformers = pytest.importorskip("transformers")
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": CONTEXT, "initializer_range": 0.5}
    for size in (258, 200):
        config = transformers.GPT2Config(vocab_size=size, **shape)
        transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / str(size))
    module = CausalLMModule(tmp_path / "258")
    module.configure_model()
    assert scores(LossScorer(tmp_path / "258")) == expected(module)
    assert scores(LossScorer(train(tmp_path, module))) == expected(module)
    with pytest.raises(ConfigError, match="has 200 ids, and the data's tokenizer 258"):
        scores(LossScorer(tmp_path / "200"))


@pytest.mark.gpu
def test_the_gpu_is_used_gives_the_cpus_scores_and_is_left_free(checkpoint):
    scores(LossScorer(checkpoint))  # cuBLAS keeps its workspace.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    on_gpu = scores(LossScorer(checkpoint))
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated() == before
    assert on_gpu == pytest.approx(scores(LossScorer(checkpoint, device="cpu")), abs=2e-3)
    assert on_gpu == pytest.approx(scores(LossScorer(checkpoint, bfloat16=True)), abs=0.03)
