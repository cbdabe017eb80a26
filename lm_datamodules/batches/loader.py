"""DataLoaders whose items are whole batches, already sliced for this rank."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lm_datamodules.batches.dataset import Batch, Batches
from lm_datamodules.batches.identity import Identity, check_resumable, identity_of, resume
from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.errors import LMDataWarning, ResumeError
from lm_datamodules.sampling.batching import TrainingBatching


class _InOrder(DistributedSampler[int]):
    """A DistributedSampler in name, because Lightning and Fabric shard any other sampler again."""

    def __init__(self, batches: Batches) -> None:
        super().__init__(batches, batches.batching.processes, batches.rank, shuffle=False)
        self._batches = batches
        self._epochs_announced: set[int] = set()

    def set_epoch(self, epoch: int) -> None:
        self._epochs_announced.add(epoch)
        if len(self._epochs_announced) == 2 and isinstance(self._batches.batching, TrainingBatching):
            warnings.warn(
                "This loader serves one epoch, so using it for another repeats the same batches. Give the "
                "Trainer the DataModule itself, or call train_dataloader(epoch=...) for each epoch.",
                LMDataWarning,
                stacklevel=2,
            )

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._batches.batching.start, self._batches.batching.stop))

    def __len__(self) -> int:
        # The whole epoch's length even on a resume: Lightning counts the batches behind it too.
        return len(self._batches)


class _WholeBatches(BatchSampler):
    """Gives the items one by one, since each is a batch of `batch_size` rows. DeepSpeed reads that here."""

    def __iter__(self) -> Iterator[list[int]]:
        return ([index] for index in self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]


def _only(items: Any) -> Any:
    """A loader that is built from this one's data set and sampler passes the batch without a list."""
    return items[0] if isinstance(items, list) else items


class Loader(DataLoader[Batch]):
    """`Trainer.predict` builds it again, with samplers in `rebuilt` that would give the same order."""

    def __init__(
        self, batches: Batches, num_workers: int = 0, pin_memory: bool = False, **rebuilt: Any
    ) -> None:
        self.batches = batches
        super().__init__(
            batches,
            batch_size=None,
            sampler=_InOrder(batches),
            collate_fn=_only,
            num_workers=num_workers,
            pin_memory=pin_memory,
            generator=torch.Generator(),  # Or each iter() would draw from the global generator.
        )
        # DataLoader takes a sampler or a batch sampler, and Lightning has to see both.
        vars(self)["batch_sampler"] = _WholeBatches(
            self.sampler, batches.batching.batch_size, drop_last=False
        )

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        if self.num_workers or self.pin_memory:
            return super().__iter__()
        # DataLoader's own iterator takes about as long as making the batch.
        return map(self.batches.__getitem__, self.sampler)


class TrainingLoader(Loader):
    """One epoch. `state_dict` and `load_state_dict` carry a plain loop's position across a restart."""

    def __init__(
        self,
        batches: Batches,
        epoch: int,
        identity: Identity,
        num_workers: int = 0,
        pin_memory: bool = False,
        curriculum: OpenCurriculum | None = None,
        **rebuilt: Any,
    ) -> None:
        super().__init__(batches, num_workers, pin_memory)
        self.epoch = epoch
        self.identity, self.curriculum = identity, curriculum
        self._next_batch = self._batching.start

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        for served, batch in enumerate(super().__iter__(), self._batching.start + 1):
            self._next_batch = served
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch served. It is the same on every rank."""
        batching, served = self._batching, self._next_batch
        row = batching.rows if served >= batching.stop else batching.row_at(served)
        return {"epoch": self.epoch, "row": row, "identity": self.identity}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make iteration start at a saved position, with any batch size and number of processes.

        The loaders that the DataModule gives afterwards go on with the saved run's order too.
        """
        if state["epoch"] != self.epoch:
            raise ResumeError(
                f"This position is in epoch {state['epoch']}, but the loader serves epoch {self.epoch}. "
                'Ask for train_dataloader(epoch=state["epoch"]).'
            )
        locate = self.batches.locate
        if self.curriculum is None:  # The order can't be changed to the saved one.
            check_resumable(state["identity"], self.identity, self.identity["order"]["version"])
        else:
            resume(self.curriculum, state["identity"])
            locate = self.curriculum.order[self.epoch]
            self.identity = identity_of(self.curriculum, self.epoch + 1)
        self.batches.restart(replace(self._batching, first_row=state["row"]), locate)
        self._next_batch = self._batching.start

    @property
    def _batching(self) -> TrainingBatching:
        assert isinstance(self.batches.batching, TrainingBatching)
        return self.batches.batching
