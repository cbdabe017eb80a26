"""A quiet Trainer, a tiny GPT, a three-stage curriculum, and a record of what training saw."""

from lightning.pytorch import Callback, Trainer, seed_everything
from lm_models import GPTModule

from lm_datamodules import Corpus, CurriculumDataModule, StageDataModule
from tests.support.data import documents, write_jsonl


def trainer(folder, **settings):
    defaults = {
        "accelerator": "cpu",
        "default_root_dir": folder,
        "enable_checkpointing": any(
            "Checkpoint" in type(each).__name__ for each in settings.get("callbacks", ())
        ),
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "logger": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**defaults | settings)


def tiny_gpt(seed=0, **settings):
    seed_everything(seed, verbose=False)
    return GPTModule(**{"layers": 1, "heads": 2, "width": 8, "learning_rate": 1e-2} | settings)


def write_corpora(folder):
    for letter in "ABC":
        write_jsonl(folder / f"{letter}.jsonl", documents(letter, 60))


def three_stages(folder, batch_size=2, replay=True, every=(), a=(), b=(), c=(), **shared):
    """Epochs of 10, 14, 14 and 18 rows over `write_corpora`. `every`, `a`, `b` and `c` override settings."""
    common = {"batch_size": batch_size, "val_fraction": 0.1, "val_docs": 2, "val_batch_size": 16}
    stages = {
        "a": {"seq_len": 12, "tokens_per_epoch": 120},
        "b": {"seq_len": 16, "tokens_per_epoch": 224, "epochs": 2},
        "c": {"seq_len": 20, "tokens_per_epoch": 360},
    }
    if replay:
        stages["b"] |= {"replay_from": ["a"], "replay_ratio": 0.25}
        stages["c"] |= {"replay_from": ["a", "b"], "replay_ratio": 0.3}
    built = []
    for (name, own), changes in zip(stages.items(), (a, b, c), strict=True):
        own |= {"name": name, "source": str(folder / f"{name.upper()}.jsonl")}
        built.append(StageDataModule(**common | own | dict(every) | dict(changes)))
    return CurriculumDataModule(stages=built, **{"tokenizer": "bytes"} | shared)


def recipe(folder, batch_size=2, every=(), corpus=(), **shared):
    """Epochs of 18, 12 and 12 rows over `write_corpora`: a length warm-up, then a ramp under a cap."""
    common = {"val_fraction": 0.1, "val_docs": 2, "val_batch_size": 16} | dict(corpus)
    corpora = [
        Corpus(name=name, source=str(folder / f"{name.upper()}.jsonl"), max_passes=cap, **common)
        for name, cap in (("a", None), ("b", 0.05), ("c", None))
    ]
    stable = {"seq_len": 16, "tokens_per_epoch": 288, "warmup_seq_len": 4, "warmup_tokens": 192}
    decay = {"seq_len": 24, "tokens_per_epoch": 288, "epochs": 2}
    every = {"batch_size": batch_size, **dict(every)}
    stages = [
        StageDataModule(name="stable", mix={"a": 70, "b": 20, "c": 10}, **stable | every),
        StageDataModule(name="decay", mix={"a": [70, 10], "b": 40, "c": [10, 70]}, **decay | every),
    ]
    return CurriculumDataModule(corpora=corpora, stages=stages, **{"tokenizer": "bytes"} | shared)


class Recorder(Callback):
    """`steps[n]` holds the rows that this rank trained on in optimizer step n, and `rates[n]` its rate."""

    def __init__(self):
        self.steps, self.rates, self.validated = {}, {}, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        pairs = zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)
        self.steps.setdefault(trainer.global_step, []).extend(
            row for row, labels in pairs if max(labels) >= 0
        )

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rates[trainer.global_step] = optimizer.param_groups[0]["lr"]

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.validated.append(trainer.global_step)
