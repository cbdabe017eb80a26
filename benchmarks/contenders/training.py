"""Our GPT through the Trainer, and in a bare PyTorch loop, on the same batches from the same weights."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # An optimizer's first use imports it.
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger
from lm_models import GPT, GPTModule
from torch.nn.functional import cross_entropy

from benchmarks.contenders.common import Sample
from lm_datamodules import StageDataModule
from lm_datamodules.batches.loader import TrainingLoader

_LEARNING_RATE, _BETAS, _WEIGHT_DECAY = 1e-3, (0.9, 0.99), 0.1
# A machine's speed drifts by more than the two loops differ, so they take short turns in one process.
_STEPS_A_TURN = 5


@dataclass(frozen=True)
class _Run:
    """`steps` are timed, after `warmup` more. `shape` holds the GPT's settings."""

    files: list[str]
    cache: str
    shape: dict[str, int]
    rows: int
    length: int
    warmup: int
    steps: int
    device: str = "cpu"
    bf16: bool = False
    compile: bool = False

    def data(self) -> StageDataModule:
        return StageDataModule(
            name="text",
            source=self.files,
            seq_len=self.length,
            batch_size=self.rows,
            tokenizer="bytes",
            cache_dir=self.cache,
        )

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def sample(self, seconds: float, loss: torch.Tensor, gpt: GPT) -> Sample:
        rate = self.steps * self.rows * self.length / seconds
        # Six operations for each weight, and attention's share, as in PaLM's model FLOPs utilization.
        weights = sum(each.numel() for each in gpt.parameters())
        per_token = 6 * weights + 12 * self.shape["layers"] * self.shape["width"] * self.length
        return {
            "tokens_per_second": rate,
            "step_ms": 1e3 * seconds / self.steps,
            "tflops": rate * per_token / 1e12,
            "loss": loss.item(),
        }


def gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


class _BareLoop:
    def __init__(self, run: _Run) -> None:
        self._run = run
        data = run.data()
        data.prepare_data()
        data.setup("fit")
        served = islice(chain.from_iterable(map(data.train_dataloader, count())), run.warmup + run.steps)
        self._batches = [(each["input_ids"].to(run.device), each["labels"].to(run.device)) for each in served]
        torch.manual_seed(0)
        self.gpt = GPT(**run.shape).to(run.device)
        if run.compile:
            self.gpt.compile()
        groups = [
            {"params": [each for each in self.gpt.parameters() if each.dim() > 1]},
            {"params": [each for each in self.gpt.parameters() if each.dim() <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(
            groups, _LEARNING_RATE, _BETAS, weight_decay=_WEIGHT_DECAY, fused=True
        )
        self._step = 0

    def train_until(self, step: int) -> None:
        for inputs, labels in self._batches[self._step : step]:
            with torch.autocast(self._run.device, torch.bfloat16, enabled=self._run.bf16):
                self.loss = cross_entropy(self.gpt(inputs).flatten(0, 1).float(), labels.flatten())
            self._optimizer.zero_grad()
            self.loss.backward()
            self._optimizer.step()
        self._step = step


class _Stopwatch(Callback):
    """Stops the Trainer's clock every few steps, and times the bare loop as it catches up."""

    def __init__(self, run: _Run, bare: _BareLoop) -> None:
        self._run, self._bare = run, bare
        self._start = self.seconds = self.bare_seconds = self.waiting = 0.0

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        timed = trainer.global_step - self._run.warmup
        if timed < 0 or (timed % _STEPS_A_TURN and timed != self._run.steps):
            return
        paused, self.loss = self._run.now(), outputs["loss"]
        self._bare.train_until(trainer.global_step)
        resumed = self._run.now()
        if timed:
            self.seconds += paused - self._start
            self.bare_seconds += resumed - paused
        else:
            self.waiting = 0.0
        self._start = resumed

    def timing_the_loader(self) -> Any:
        untimed = TrainingLoader.__iter__

        def timed(loader: TrainingLoader) -> Iterator[Any]:
            asked = time.perf_counter()
            for batch in untimed(loader):
                self.waiting += time.perf_counter() - asked
                yield batch
                asked = time.perf_counter()

        return mock.patch.object(TrainingLoader, "__iter__", timed)


def through_trainer(reporting: bool = False, **settings: Any) -> Sample:
    """With `reporting`, the progress bar and a CSV logger are on. Nothing is validated or saved."""
    run = _Run(**settings)
    bare = _BareLoop(run)
    stopwatch = _Stopwatch(run, bare)
    trainer = Trainer(
        accelerator=run.device,
        devices=1,
        precision="bf16-mixed" if run.bf16 else "32-true",
        max_steps=run.warmup + run.steps,
        limit_val_batches=0,
        logger=CSVLogger(f"{run.cache}-logs") if reporting else False,
        enable_progress_bar=reporting,
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=[stopwatch],
    )
    # A flat schedule costs as much as any other, and lets the two loops end on the same loss.
    module = GPTModule(
        **run.shape,
        learning_rate=_LEARNING_RATE,
        warmup_fraction=0,
        final_lr_fraction=1,
        betas=_BETAS,
        weight_decay=_WEIGHT_DECAY,
        compile=run.compile,
    )
    torch.manual_seed(0)
    module.configure_model()
    with stopwatch.timing_the_loader():
        trainer.fit(module, run.data())
    return run.sample(stopwatch.seconds, stopwatch.loss, module.gpt) | {
        "data_ms": 1e3 * stopwatch.waiting / run.steps,
        "of_bare": 100 * stopwatch.bare_seconds / stopwatch.seconds,
        "bare": run.sample(stopwatch.bare_seconds, bare.loss, bare.gpt),
    }
