"""What decides a run besides its data, as plain values: from a Trainer, from a config, or from arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from lm_datamodules.errors import ConfigError
from lm_datamodules.values import check_count


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The names are the Trainer's, and -1 stands for no limit.

    Attributes:
        processes: Those with batches of their own. Under tensor parallelism several share each batch.
        accumulation: The batches in a step, by the epoch from which on that holds.
        batches_per_validation: A `val_check_interval` that counts batches within an epoch.
    """

    processes: int = 1
    rank: int = 0
    accumulation: Mapping[int, int] = field(default_factory=lambda: {0: 1})
    limit_train_batches: int | float = 1.0
    max_epochs: int = -1
    max_steps: int = -1
    overfit_batches: int | float = 0
    batches_per_validation: int | None = None

    @classmethod
    def from_arguments(
        cls,
        devices: int,
        num_nodes: int,
        accumulate_grad_batches: int | Mapping[int, int],
        limit_train_batches: int | float | None,
        max_epochs: int | None,
        max_steps: int,
    ) -> Self:
        check_count("devices", devices)
        check_count("num_nodes", num_nodes)
        max_epochs = -1 if max_epochs is None else max_epochs
        check_count("max_epochs", max_epochs, least=-1)
        check_count("max_steps", max_steps, least=-1)
        given = accumulate_grad_batches
        accumulation = {0: 1, **given} if isinstance(given, Mapping) else {0: given}
        for epoch, batches in accumulation.items():
            check_count("accumulate_grad_batches' epoch", epoch, least=0)
            check_count("accumulate_grad_batches", batches)
        return cls(
            processes=devices * num_nodes,
            accumulation=accumulation,
            limit_train_batches=batch_limit("limit_train_batches", limit_train_batches),
            max_epochs=max_epochs,
            max_steps=max_steps,
        )

    @classmethod
    def of_rank(cls, rank: int | None, world_size: int | None) -> Self:
        if rank is None or world_size is None:
            raise ConfigError("Give both `rank` and `world_size`, of the data-parallel group.")
        check_count("rank", rank, least=0)
        check_count("world_size", world_size, least=rank + 1)
        return cls(processes=world_size, rank=rank)

    def accumulation_in(self, epoch: int) -> int:
        return self.accumulation[max(first for first in self.accumulation if first <= epoch)]


def batch_limit(setting: str, value: object) -> int | float:
    """As a Trainer reads it: the integer 1 is one batch, 1.0 is all of them, and 20.0 is 20."""
    if value is None:
        return 1.0
    if isinstance(value, int | float) and 0 <= value <= 1:
        return value
    if isinstance(value, int | float) and value > 1 and value % 1 == 0:
        return int(value)
    raise ConfigError(f"`{setting}` must be a whole number or a fraction from 0.0 to 1.0; got {value!r}.")
