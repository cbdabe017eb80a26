"""Trains a `transformers` causal language model on a StageDataModule or a CurriculumDataModule."""

import os
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor

from lm_datamodules.errors import ConfigError, TokenizerError, import_extra
from lm_datamodules.files.names import redact
from lm_datamodules.learning_rate.settings import ScheduleName, ScheduleUnit, StageSchedules
from lm_datamodules.tokenization import Tokenizer, load_tokenizer

from .base import LanguageModule

# Every tokenizer can encode it, `chars` too.
_PROBE = "Two tokenizers, if they differ at all, won't agree on 3 lines:\nZounds! Unquestionably so.\n"


class CausalLMModule(LanguageModule):
    """Any `transformers` causal LM, with AdamW, a schedule over the curriculum and the per-corpus metrics.

    Args:
        model: A Hub id or a folder. Give the data the same as its `tokenizer`.
        pretrained: False takes only the model's config, and starts from random weights.
        gradient_checkpointing: Compute each layer's activations again in the backward pass, to save memory.
        learning_rate: The peak rate.
        schedule: After the warm-up, cosine decays at once. wsd holds the peak, then decays in a line.
        warmup_fraction: The fraction of the schedule's steps that rises to the peak. With `decay_stage`,
            of the steps before that stage.
        warmup_steps: The warm-up's length, in place of `warmup_fraction`.
        final_lr_fraction: The last step's rate, as a fraction of the peak.
        decay_fraction: The fraction of the steps over which wsd decays. 0.7, unless `decay_stage` is set.
        decay_stage: The name of the stage over which wsd decays.
        rewarm: Run the whole schedule, warm-up and decay, once in each stage.
        schedule_steps: The schedule's length. Unset, it is the curriculum's.
        schedule_by: steps, or tokens for a run whose batch size changes.
        stage_schedules: For a stage with a schedule of its own, any schedule settings and a `learning_rate`.
        weight_decay: The decay of matrices. Norms and biases have none.
        betas: AdamW's betas.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        pretrained: bool = True,
        gradient_checkpointing: bool = False,
        learning_rate: float = 5e-5,
        schedule: ScheduleName = "cosine",
        warmup_fraction: float = 0.05,
        warmup_steps: int | None = None,
        final_lr_fraction: float = 0.1,
        decay_fraction: float | None = None,
        decay_stage: str | None = None,
        rewarm: bool = False,
        schedule_steps: int | None = None,
        schedule_by: ScheduleUnit = "steps",
        stage_schedules: StageSchedules | None = None,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.99),
    ) -> None:
        super().__init__()
        import_extra("transformers", "transformers", "CausalLMModule")
        # As text, which `weights_only` loading accepts, and absolute, so that it holds in any directory.
        folder = os.path.expanduser(model)
        model = os.path.abspath(folder) if os.path.isdir(folder) else os.fspath(model)
        self.save_hyperparameters()
        self._passed = {
            "warmup_steps": warmup_steps,
            "schedule_by": schedule_by,
            "stage_schedules": stage_schedules,
        }
        self._check_settings()
        self.model: Any = None

    @property
    def starts_untrained(self) -> bool:
        return not self.hparams["pretrained"]

    def setup(self, stage: str) -> None:
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            raise ConfigError("CausalLMModule has no plan for ModelParallelStrategy. Use DDP or FSDP.")
        if stage == "predict":
            return
        if self.hparams["pretrained"]:
            check_own_tokenizer(self.hparams["model"], self._data.tokenizer)
        super().setup(stage)
        self._check_rows_fit()
        if any(each.position_ids for each in self._data.stage_settings()):
            self._check_documents_stay_apart()

    def configure_model(self) -> None:
        if self.model is not None:
            return
        from transformers import AutoConfig, AutoModelForCausalLM

        name = self.hparams["model"]
        # Not the file's own type: in bfloat16, most of AdamW's small steps would be rounded away.
        options = {"dtype": torch.float32, "trust_remote_code": False}
        try:
            if self.hparams["pretrained"]:
                model = AutoModelForCausalLM.from_pretrained(name, **options)
            else:
                config = AutoConfig.from_pretrained(name, trust_remote_code=False)
                model = AutoModelForCausalLM.from_config(config, **options)
            if self.hparams["gradient_checkpointing"]:
                model.gradient_checkpointing_enable({"use_reentrant": False})
        except (OSError, ValueError) as error:
            reason = redact(str(error)).strip().partition("\n")[0]
            raise ConfigError(
                f"Can't load the model {redact(name)!r} ({reason}). `model` takes the Hub id or the folder "
                "of a causal language model that needs no code of its own."
            ) from error
        self.model = model.train(self.training)  # It comes in evaluation mode, without dropout.

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        self.configure_model()
        positions = {} if position_ids is None else {"position_ids": position_ids}
        # Only with no cache and no mask does transformers keep attention inside each document.
        logits: Tensor = self.model(input_ids=input_ids, use_cache=False, **positions).logits
        return logits

    def _vocab_size(self) -> int:
        self.configure_model()
        return int(self.model.config.get_text_config().vocab_size)

    def _check_rows_fit(self) -> None:
        """Rotary positions go on past the config's limit. A table of learned ones ends there."""
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        lengths = [length for stage in self._data.stage_settings() for length in stage.lengths]
        longest = max(lengths + [corpus.val_seq_len or 0 for corpus, _ in self._data.declared()])
        if limit is None or longest <= limit:
            return
        last = torch.tensor([[longest - 1]], device=self.model.device)
        try:
            self._probe(torch.ones_like(last), last)
        except (IndexError, RuntimeError) as error:
            raise ConfigError(
                f"{type(self.model).__name__} has {limit:,} positions, and the data has rows of "
                f"{longest:,} tokens. Lower `seq_len` or `val_seq_len`."
            ) from error

    def _check_documents_stay_apart(self) -> None:
        """Some architectures take `position_ids` and still look across a restart."""
        ids = torch.tensor([[1, 2, 5, 6], [3, 4, 5, 6]], device=self.model.device)
        positions = torch.tensor([[0, 1, 0, 1]], device=ids.device)
        # One at a time, so that both take the same path through the arithmetic.
        first, second = (self._probe(row[None], positions)[0, 2:] for row in ids)
        if not torch.allclose(first, second, rtol=1e-4, atol=1e-4):
            raise ConfigError(
                f"{type(self.model).__name__} lets a document see the one before it, whatever its "
                "`position_ids`. Turn `position_ids` off."
            )

    @torch.no_grad()
    def _probe(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        """The logits without dropout."""
        was_training = self.model.training
        self.model.eval()
        try:
            logits: Tensor = self(input_ids, position_ids)
        finally:
            self.model.train(was_training)
        return logits


def own_tokenizer(name: str) -> Tokenizer | None:
    try:
        return load_tokenizer(name)
    except TokenizerError:  # A model may come without one.
        return None


def check_own_tokenizer(name: str, used: Tokenizer) -> None:
    """By what they do, so that added tokens or another chat template are no obstacle."""
    own = own_tokenizer(name)
    if own is not None and own.encode_batch([_PROBE])[0].tolist() != used.encode_batch([_PROBE])[0].tolist():
        raise ConfigError(
            f"The model {name} was trained with its own tokenizer, and the data's "
            f"({used.name or 'a loaded object'}) gives other ids. Set the data's `tokenizer` to {name}."
        )
