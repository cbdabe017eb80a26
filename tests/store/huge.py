"""Train on a sparse store of 10^12 tokens, and print what it cost as JSON. Linux only.

python -m tests.store.huge FOLDER [SHARD_TOKENS]
"""

import gc
import json
import os
import re
import resource
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback

from lm_datamodules import IterableSource, StageDataModule
from lm_datamodules.migrations.checkpoints import CHECKPOINT_KEY
from lm_datamodules.store.folders import LocalFolder
from lm_datamodules.store.manifest import _parse, load_manifest
from lm_datamodules.store.piece import SHARD_TOKENS
from lm_datamodules.store.shard import footer_bytes
from tests.support.data import ready
from tests.support.training import tiny_gpt, trainer

TOKENS, SEQ_LEN, BATCH_SIZE = 10**12, 1024, 8


def stage(folder):
    return StageDataModule(
        name="huge",
        source=IterableSource(["stand-in"], cache_key="huge"),
        tokenizer="bytes",
        seq_len=SEQ_LEN,
        batch_size=BATCH_SIZE,
        val_fraction=0,
        epochs=1,
        cache_dir=str(folder / "cache"),
    )


def inflate(folder, shard_tokens):
    """Swap the stand-in's one shard for sparse ones, each of another size as in a real store."""
    stage(folder).prepare_data()
    store = LocalFolder(*(folder / "cache/stores").iterdir())
    manifest, shards, left = load_manifest(store), [], TOKENS
    (small,) = manifest.shards
    (store.path / small.name).unlink()
    while left:
        number, tokens = len(shards), min(left, shard_tokens + len(shards))
        left -= tokens
        shard = small._replace(start=number, stop=number + 1, last=not left, tokens=tokens, documents=0)
        with (store.path / shard.name).open("wb") as file:
            file.seek(shard.data_size)
            file.write(footer_bytes(shard, []))
            shards.append(shard._replace(size=file.tell()))
    replace(manifest, shards=tuple(shards)).save(store)
    return store.path, shards


def plant(path, shards, position, token):
    bounds = np.cumsum([0, *(shard.tokens for shard in shards)])
    number = bounds.searchsorted(position, "right") - 1
    with (path / shards[number].name).open("r+b") as file:
        file.seek(2 * (position - bounds[number]))
        file.write(token.to_bytes(2, "little"))


def private_bytes():
    """Anonymous memory and page tables. Mapped files are shared, and the kernel can drop their pages."""
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(int(re.search(rf"{field}:\s*(\d+)", status)[1]) for field in ("RssAnon", "VmPTE"))


def clocks():
    """Seconds on the wall, and of this process's CPU."""
    return np.array([time.perf_counter(), time.process_time()])


def cold_start():
    _parse.cache_clear()
    return clocks()


class FirstBatch(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if not hasattr(self, "time"):
            self.time, self.token = clocks(), int(batch["input_ids"][0, 0])


def main(folder, shard_tokens):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    if not (child := os.fork()):  # So that what the set-up allocates can't be reused, and hide growth.
        set_up(folder, shard_tokens)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    torch.optim.AdamW([torch.zeros(1)])  # The first optimizer imports much more of torch.
    result, base = json.loads((folder / "planted.json").read_text()), private_bytes()
    result |= {"found": [], "seconds": {}, "private_mb": 0, "open_files": 0}

    def note_use():
        result["private_mb"] = max(result["private_mb"], (private_bytes() - base) // 10**6)
        result["open_files"] = max(result["open_files"], len(os.listdir("/proc/self/fd")))

    for step in result["steps"]:
        began = cold_start()
        loader = ready(stage(folder)).train_dataloader()
        if step:
            loader.load_state_dict(loader.state_dict() | {"row": step * BATCH_SIZE})
        batches = iter(loader)
        result["found"].append(int(next(batches)["input_ids"][0, 0]))
        result["seconds"][f"loader at step {step}"] = (clocks() - began).round(2).tolist()
        note_use()
        for count, _ in zip(range(0 if step else 10_000), batches, strict=False):
            if count % 100 == 0:
                note_use()
        del loader, batches
        gc.collect()

    # A real checkpoint, with its position moved to where years of training would have put it.
    path, step = folder / "far.ckpt", result["steps"][1]
    for name, checkpoint, steps in (("fit", None, 1), (f"fit resumed at step {step}", path, 2)):
        first, began = FirstBatch(), cold_start()
        fitting = trainer(folder, max_steps=steps, callbacks=[first])
        fitting.fit(tiny_gpt(), stage(folder), ckpt_path=checkpoint)
        result["found"].append(first.token)
        result["seconds"][name] = (first.time - began).round(2).tolist()
        note_use()
        fitting.save_checkpoint(path)
        saved = torch.load(path, weights_only=True)
        saved[CHECKPOINT_KEY]["position"]["row"] = step * BATCH_SIZE
        torch.save(saved, path)
        del fitting
        gc.collect()
    print(json.dumps(result))


def set_up(folder, shard_tokens):
    """Make the store, with tokens 1, 2 and 3 where the first, a middle and the last step begin."""
    path, shards = inflate(folder, shard_tokens)
    data = ready(stage(folder))
    steps = [0, data.total_steps * 5 // 7, data.total_steps - 1]
    _, places = data.state.plan.order[0](np.array(steps) * BATCH_SIZE)
    for token, place in enumerate(places.tolist(), 1):
        plant(path, shards, place, token)
    tokens = data.opened.splits["huge"]["train"].stream.tokens
    (folder / "planted.json").write_text(
        json.dumps({"tokens": tokens, "shards": len(shards), "steps": steps})
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else SHARD_TOKENS)
