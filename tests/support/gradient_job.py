"""Steps on answers of very different lengths: `python -m tests.support.gradient_job FOLDER STRATEGY`."""

import json
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lm_models import GPTModule

from lm_datamodules import FileSource, StageDataModule
from tests.support import sharded_job
from tests.support.processes import ROOT
from tests.support.training import trainer


def answers(batch_size, **settings):
    """Four rows an epoch, with 4, 89, 3 and 86 bytes of answer."""
    source = FileSource(ROOT / "tests/fixtures/records/uneven_answers.jsonl", assistant_only=True)
    defaults = {"seq_len": 160, "packing": "whole", "val_fraction": 0, "epochs": 2, "tokenizer": "bytes"}
    return StageDataModule(name="a", source=source, batch_size=batch_size, **defaults | settings)


class WithSGD(GPTModule):
    """Unlike AdamW, SGD shows the gradient's size as well as its direction."""

    def __init__(self):
        seed_everything(0, verbose=False)
        super().__init__(layers=1, heads=2, width=8, warmup_fraction=0, final_lr_fraction=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Losses(Callback):
    def __init__(self):
        self.logged = {}

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step:
            self.logged[trainer.global_step] = float(trainer.callback_metrics.get("train/loss", "nan"))


def fit(folder, model, data, **settings):
    """Each step's `train/loss`, and all the weights after the last."""
    losses = Losses()
    fitter = trainer(folder, callbacks=[losses], log_every_n_steps=1, **settings)
    fitter.fit(model, data)
    fitter.save_checkpoint(folder / "end.ckpt", weights_only=True)
    weights = torch.load(folder / "end.ckpt")["state_dict"]
    assert [point.loss for point in data.history.training] == pytest.approx(list(losses.logged.values()))
    return list(losses.logged.values()), torch.cat([weights[name].flatten() for name in sorted(weights)])


if __name__ == "__main__":
    sharded_job.allow_fsdp_on_cpu()
    root, kind = Path(sys.argv[1]), sys.argv[2]
    strategy = sharded_job.FSDPOnCPU() if kind == "fsdp" else kind
    seen = fit(root, WithSGD(), answers(1), devices=2, strategy=strategy, accumulate_grad_batches=2)
    if torch.distributed.get_rank() == 0:
        (root / "seen.json").write_text(json.dumps([seen[0], seen[1].tolist()]))
