"""Stages in sequence, with replay, and every stage's validation set throughout."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from lm_datamodules.base import BaseDataModule, Declared
from lm_datamodules.batches.loader import Loader
from lm_datamodules.errors import ConfigError
from lm_datamodules.settings import BatchFormat, SharedSettings, check_stages
from lm_datamodules.stage import StageDataModule


class CurriculumDataModule(BaseDataModule):
    """Trains on each stage in turn, and ends the run when the last one ends.

    Args:
        stages: The stages, in order.
        tokenizer: A Hub id, a tokenizer.json or its folder, a loaded tokenizer, `bytes`, `chars` or
            `tiktoken:NAME`.
        bos_token: The spelling of BOS, if the tokenizer doesn't name it.
        eos_token: The spelling of EOS, if the tokenizer doesn't name it.
        cache_dir: A folder or URL. Unset, $LM_DATAMODULES_CACHE, else ~/.cache/lm-datamodules.
        seed: Decides the shuffle, and nothing else.
        batch_format: `dict` (the default), `tuple` for (x, y), or `hf` for unshifted labels.
        num_workers: Loader processes. 0 is usually fastest.
        pin_memory: Unset, true when training on a GPU.
    """

    def __init__(
        self,
        *,
        stages: list[StageDataModule],
        tokenizer: Any,
        bos_token: str | None = None,
        eos_token: str | None = None,
        cache_dir: str | Path | None = None,
        seed: int = 0,
        batch_format: BatchFormat | None = None,
        num_workers: int = 0,
        pin_memory: bool | None = None,
    ) -> None:
        super().__init__(SharedSettings.from_arguments(locals()))
        self.stages = tuple(stages) if isinstance(stages, Sequence) else ()
        if not self.stages or not all(isinstance(stage, StageDataModule) for stage in self.stages):
            raise ConfigError(f"`stages` must be a list of one or more StageDataModules; got {stages!r}.")
        check_stages([settings for settings, _ in self.declared()], self.shared)
        for stage in self.stages:
            for setting in fields(SharedSettings):
                own = getattr(stage.shared, setting.name)
                if own not in (setting.default, getattr(self.shared, setting.name)):
                    raise ConfigError(
                        f"Stage '{stage.name}' sets `{setting.name}` to {own!r}, but all stages use the "
                        "curriculum's. Set it on the curriculum."
                    )

    def val_dataloader(self) -> dict[str, Loader]:
        """Every stage's validation loader, by name, whichever stage is training."""
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> dict[str, Loader]:
        """The test loader of every stage that has one, by name."""
        return self._evaluation_loaders("test")

    def declared(self) -> Sequence[Declared]:
        return [declared for stage in self.stages for declared in stage.declared()]

    @property
    def _endless(self) -> bool:
        return False
