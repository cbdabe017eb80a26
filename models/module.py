"""Trains the GPT on a StageDataModule or a CurriculumDataModule."""

import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.nn.functional import cross_entropy

from lm_datamodules.base import BaseDataModule
from lm_datamodules.batches.dataset import Batch
from lm_datamodules.documents import IGNORED
from lm_datamodules.errors import ConfigError
from lm_datamodules.metrics import CurriculumMetrics
from lm_datamodules.trainer.settings import settings_of

from .gpt import GPT, check_shape
from .optimizer import adamw
from .schedule import warmup_cosine
from .sharding import align_generators, clip_shards, shard

CHECKPOINT_KEY = "lm_models"


class GPTModule(LightningModule):
    """A GPT with AdamW, a warm-up and cosine schedule over the curriculum, and the per-corpus metrics.

    Args:
        layers: Transformer blocks.
        heads: Attention heads in each.
        width: Channels per token.
        dropout: Dropout on embeddings, attention weights and each block's outputs.
        vocab_size: Unset, it is the data's. It may be larger, to round it up for the GPU.
        learning_rate: The peak rate.
        warmup_fraction: The fraction of the schedule's steps that rises to the peak.
        final_lr_fraction: The last step's rate, as a fraction of the peak.
        rewarm: Run the whole schedule, warm-up and decay, once in each stage.
        schedule_steps: The schedule's length. Unset, it is the curriculum's.
        weight_decay: AdamW's decay, on matrices but not on norms.
        betas: AdamW's betas.
        compile: Compile the GPT with torch.compile.
    """

    def __init__(
        self,
        *,
        layers: int = 4,
        heads: int = 4,
        width: int = 128,
        dropout: float = 0.0,
        vocab_size: int | None = None,
        learning_rate: float = 1e-3,
        warmup_fraction: float = 0.05,
        final_lr_fraction: float = 0.1,
        rewarm: bool = False,
        schedule_steps: int | None = None,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.99),
        compile: bool = False,
    ) -> None:
        super().__init__()
        check_shape(layers, heads, width, dropout)
        if not (0 <= warmup_fraction < 1 and 0 <= final_lr_fraction <= 1):
            raise ConfigError("`warmup_fraction` must be in [0, 1), and `final_lr_fraction` in [0, 1].")
        if schedule_steps is not None and (rewarm or schedule_steps < 1):
            raise ConfigError("`schedule_steps` must be positive, and can't go with `rewarm`.")
        self.save_hyperparameters()
        self.gpt: GPT | None = None
        self.metrics = CurriculumMetrics()
        # The tokenizer's name and fingerprint, its BOS and EOS, and the longest row: what sampling needs.
        self.trained_on: dict[str, Any] = {}
        self._tokens, self._since = 0, 0.0

    def configure_callbacks(self) -> list[Callback]:
        kinds = StochasticWeightAveraging | WeightAveraging
        if any(isinstance(each, kinds) for each in self.trainer.callbacks):  # type: ignore[attr-defined]
            if isinstance(self.trainer.strategy, FSDPStrategy | ModelParallelStrategy):
                raise ConfigError("Lightning can't average sharded weights. Drop the callback, or use DDP.")
            self.configure_model()  # They copy the module before Lightning would have its layers built.
        return []

    def setup(self, stage: str) -> None:
        if stage == "predict":  # It is given loaders.
            return
        data, size = self._data, self._vocab_size()
        if data.batch_format == "hf":
            raise ConfigError("GPTModule takes shifted labels. Leave `batch_format` unset.")
        if size < data.vocab_size:
            raise ConfigError(
                f"The model's `vocab_size` is {size:,}, but the tokenizer has {data.vocab_size:,} ids. "
                "Leave it unset, or use the tokenizer that the model was trained with."
            )
        self._check_tokenizer()
        if stage == "fit" and data.total_steps is None and self.hparams["schedule_steps"] is None:
            raise ConfigError(
                "The learning-rate schedule needs the run's length. Set the Trainer's `max_steps` or "
                "`max_epochs`, the stage's `epochs`, or the model's `schedule_steps`."
            )

    def configure_model(self) -> None:
        """Build the layers, once the vocabulary's size is known."""
        if self.gpt is not None:
            return
        shape = {key: self.hparams[key] for key in ("layers", "heads", "width", "dropout")}
        if self.device_mesh is not None:
            align_generators(self.device_mesh)
        self.gpt = GPT(vocab_size=self._vocab_size(), **shape)
        if self.device_mesh is not None:
            shard(self.gpt, self.device_mesh)
        if self.hparams["compile"]:
            # In place, which keeps the weights' names. The second row length makes the graph dynamic.
            self.gpt.compile()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # A fused optimizer gets float16's gradients still scaled, so they can't be clipped.
        scaled_and_clipped = self.trainer.precision == "16-mixed" and bool(self.trainer.gradient_clip_val)
        return adamw(
            self,
            learning_rate=self.hparams["learning_rate"],
            betas=tuple(self.hparams["betas"]),
            weight_decay=self.hparams["weight_decay"],
            fused=self.device.type in ("cpu", "cuda") and not scaled_and_clipped,
        )

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        by_value, strategy = gradient_clip_algorithm == "value", self.trainer.strategy
        sharded = isinstance(strategy, FSDPStrategy | ModelParallelStrategy)
        if not gradient_clip_val or not (sharded or self.trainer.precision == "bf16-mixed"):
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif sharded:
            clip_shards(strategy.model or self, gradient_clip_val, by_value)
        # Lightning refuses to clip for a fused optimizer in bfloat16 too, where nothing is scaled.
        elif by_value:
            self.trainer.precision_plugin.clip_grad_by_value(optimizer, gradient_clip_val)
        else:
            self.trainer.precision_plugin.clip_grad_by_norm(optimizer, gradient_clip_val)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        self.configure_model()
        assert self.gpt is not None
        logits: Tensor = self.gpt(input_ids, position_ids)
        return logits

    def on_train_start(self) -> None:
        self._tokens, self._since = 0, time.perf_counter()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        logits, labels = self._predict(batch)
        # Not the plain mean, which is NaN for a batch that is all padding.
        total = cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        loss = total / (labels != IGNORED).sum().clamp(min=1)
        groups = self.trainer.optimizers[0].param_groups
        if not self.trainer.lr_scheduler_configs:  # As the learning-rate finder adds.
            rate = self._learning_rate()
            for group in groups:
                group["lr"] = rate
        self._tokens += labels.numel()
        self.trained_on["context"] = max(self.trained_on.get("context", 0), labels.shape[1])
        # Showing a figure waits for the GPU, so do it only on the steps that the logger takes.
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        steps = (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0 or self.trainer.is_last_batch
        if steps and (self.global_step == 0 or (every and (self.global_step + 1) % every == 0)):
            self._log_training(loss, groups[0]["lr"])
        return loss

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.metrics.update(*self._predict(batch), dataloader_idx)

    def on_validation_start(self) -> None:
        self._paused_at = time.perf_counter()

    def on_validation_epoch_end(self) -> None:
        self.metrics.log(self)

    def on_validation_end(self) -> None:
        self._since += time.perf_counter() - self._paused_at

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self.metrics.log(self)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The logits."""
        return self._predict(batch)[0]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = dict(self.trained_on)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.trained_on = dict(checkpoint.get(CHECKPOINT_KEY, {}))
        if self._trainer is not None:
            if not self.trainer.predicting:
                self._check_tokenizer()
            self._check_same_shape(checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}))

    @property
    def _data(self) -> BaseDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, BaseDataModule):
            raise ConfigError(
                "Give the Trainer a StageDataModule or a CurriculumDataModule, not its loaders."
            )
        return data

    def _vocab_size(self) -> int:
        if self.hparams["vocab_size"] is None:
            if self._trainer is None or self.trainer.predicting:
                raise ConfigError("Set `vocab_size`, or let a Trainer take it from the data.")
            self.save_hyperparameters({**self.hparams, "vocab_size": self._data.vocab_size})
        return int(self.hparams["vocab_size"])

    def _predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if isinstance(batch, dict):
            return self(batch["input_ids"], batch.get("position_ids")), batch["labels"]
        return self(batch[0]), batch[1]

    def _learning_rate(self) -> float:
        at, settings = self._data.progress, self.hparams
        step, steps = (at.stage_step, at.stage_steps) if settings["rewarm"] else (at.step, at.total_steps)
        steps = settings["schedule_steps"] or steps or 1
        fraction = warmup_cosine(step, steps, settings["warmup_fraction"], settings["final_lr_fraction"])
        return float(settings["learning_rate"] * fraction)

    def _log_training(self, loss: Tensor, rate: float) -> None:
        # With `prog_bar=True`, Lightning would read the tensor back after every later batch too.
        self.trainer.progress_bar_metrics["train/loss"] = loss.item()
        now = time.perf_counter()
        speed = settings_of(self.trainer).processes * self._tokens / (now - self._since)
        self.log_dict({"train/loss": loss, "train/lr": rate, "train/tokens_per_second": speed})
        self._tokens, self._since = 0, now

    def _check_tokenizer(self) -> None:
        tokenizer = self._data.tokenizer
        if self.trained_on.get("fingerprint", tokenizer.fingerprint) != tokenizer.fingerprint:
            raise ConfigError(
                f"The tokenizer changed: these weights were trained with "
                f"{self.trained_on['tokenizer'] or 'a loaded object'}, which differs from "
                f"{tokenizer.name or 'the loaded object'} as it is now. Use the same tokenizer."
            )
        self.trained_on |= {
            "tokenizer": tokenizer.name,
            "fingerprint": tokenizer.fingerprint,
            "bos_token": tokenizer.bos_token,
            "eos_token": tokenizer.eos_token,
        }

    def _check_same_shape(self, saved: dict[str, Any]) -> None:
        # Another number of heads would load without complaint, and compute something else.
        for key in ("vocab_size", "layers", "heads", "width"):
            if saved.get(key, self.hparams[key]) != self.hparams[key]:
                raise ConfigError(
                    f"The checkpoint's model has `{key}` {saved[key]}, and this one {self.hparams[key]}. "
                    "Use the config that made the checkpoint."
                )
