"""The modern recipe on a tiny GPT, here or on two ranks: `python -m tests.support.muon_job FOLDER`."""

import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lm_datamodules.trainer.ranks import gather
from tests.support.training import three_stages, tiny_gpt, trainer

MODERN = {"architecture": "modern", "optimizer": "muon", "schedule": "wsd", "width": 16}


def weights_after(folder, checkpoint=None, batch_size=2, dropout=0.0, **settings):
    model = tiny_gpt(dropout=dropout, **MODERN)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=8, save_top_k=-1)
    fitter = trainer(folder, callbacks=[saver], gradient_clip_val=1.0, **settings)
    fitter.fit(model, three_stages(folder.parent, batch_size), ckpt_path=checkpoint)
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


if __name__ == "__main__":
    root, shared = Path(sys.argv[1]), {"batch_size": 1, "strategy": "ddp", "devices": 2}
    whole = weights_after(root / "whole", **shared)
    resumed = weights_after(root / "resumed", root / "whole" / "step=8.ckpt", **shared)
    seen = [*gather(whole), resumed]
    if torch.distributed.get_rank() == 0:
        torch.save(seen, root / "seen.pt")
