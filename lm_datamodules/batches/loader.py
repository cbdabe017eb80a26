"""DataLoaders whose items are whole batches, already sliced for this rank."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lm_datamodules.batches.dataset import Batch, Batches
from lm_datamodules.batches.identity import Identity, check_resumable, identity_of
from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.batches.resuming import reopen_stores, resume
from lm_datamodules.batches.run import RunPlace
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.errors import LMDataWarning, ResumeError
from lm_datamodules.sampling.batching import TrainingBatching


class _InOrder(DistributedSampler[int]):
    """A DistributedSampler in name, because Lightning and Fabric shard any other sampler again."""

    def __init__(self, batches: Batches) -> None:
        super().__init__(batches, batches.batching.processes, batches.rank, shuffle=False)
        self._batches = batches
        self.first = 0  # After a decision, the batch to go on with.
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
        batching = self._batches.batching
        return iter(range(max(self.first, batching.start), batching.stop))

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


def _leave_signals_to_the_parent(worker: int) -> None:
    """Ctrl-C and SLURM signal every process. A worker's death would fail the run before it could save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(signal, "sigwaitinfo"):  # macOS doesn't say who sent a signal.
        return

    def wait_for_the_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait_for_the_parent, daemon=True).start()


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
            worker_init_fn=_leave_signals_to_the_parent,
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
    """One epoch. `state_dict` and `load_state_dict` carry a plain loop's position across a restart.

    After a decision it drops what it has fetched ahead. It tells `reading` whenever its place is the run's.
    """

    sampler: _InOrder

    def __init__(
        self,
        batches: Batches,
        epoch: int,
        identity: Identity,
        num_workers: int = 0,
        pin_memory: bool = False,
        curriculum: OpenCurriculum | None = None,
        reading: Callable[["TrainingLoader"], None] | None = None,
        uncut_length: bool = False,
        **rebuilt: Any,
    ) -> None:
        super().__init__(batches, num_workers, pin_memory)
        self.epoch, self.reading, self.uncut_length = epoch, reading, uncut_length
        self.identity, self.curriculum = identity, curriculum
        self._order = self._identified = curriculum and curriculum.order
        self._next_batch, self.is_being_read = self._batching.start, False

    def __len__(self) -> int:
        """A Trainer spaces its validations by this, and must do so alike before and after a resume."""
        self._follow()
        return (self._batching.uncut if self.uncut_length else self._batching).length

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        self.is_being_read = True
        try:
            yield from self._serve()
        finally:
            self.is_being_read = False

    def _serve(self) -> Iterator[Batch]:
        curriculum, served = self.curriculum, 0
        while True:
            self._follow()
            order, served = self._order, max(served, self._batching.start)
            self.sampler.first = served
            batches = super().__iter__()
            self.sampler.first = 0
            for batch in batches:
                self._next_batch = served = served + 1
                if self.reading is not None:
                    self.reading(self)
                yield batch
                if curriculum is not None and curriculum.order is not order:
                    break
            else:
                return

    @property
    def place(self) -> RunPlace:
        """After the last batch served."""
        self._follow()
        batching, served = self._batching, self._next_batch
        done = served >= batching.stop
        return RunPlace(self.epoch, batching.rows if done else batching.row_at(served), done)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch served, with the decisions. It is the same on every rank."""
        row = self.place.row
        if self.curriculum is not None and self._identified is not self._order:
            self.identity, self._identified = identity_of(self.curriculum, self.epoch + 1), self._order
        return {"epoch": self.epoch, "row": row, "identity": self.identity}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make iteration start at a saved position, with any batch size and number of processes.

        The loaders that the DataModule gives afterwards go on with the saved run's stores and order too.
        """
        if state["epoch"] != self.epoch:
            raise ResumeError(
                f"This position is in epoch {state['epoch']}, but the loader serves epoch {self.epoch}. "
                'Ask for train_dataloader(epoch=state["epoch"]).'
            )
        if self.curriculum is None:  # The order can't be changed to the saved one.
            check_resumable(state["identity"], self.identity, self.identity["order"]["version"])
        else:
            reopen_stores(self.curriculum, state["identity"])
            settings = RunSettings(processes=self._batching.processes, rank=self.batches.rank)
            resume(self.curriculum, state["identity"], RunPlace(self.epoch, state["row"], False), settings)
        self.batches.restart(replace(self.batches, batching=replace(self._batching, first_row=state["row"])))
        self._follow()
        self._next_batch = self._batching.start
        if self.reading is not None:
            self.reading(self)

    def _follow(self) -> None:
        curriculum = self.curriculum
        if curriculum is None or curriculum.order is self._order:
            return
        self._order, schedule = curriculum.order, curriculum.schedule
        if self.epoch in schedule:
            epoch = schedule[self.epoch]
            batching = replace(self._batching, rows=epoch.rows, full_rows=epoch.full_rows)
            self.batches.restart(curriculum.batches_of(epoch, batching, self.batches.rank))
        else:  # A stage that repeats has been ended before it.
            self.batches.restart(replace(self.batches, batching=replace(self._batching, rows=0)))

    @property
    def _batching(self) -> TrainingBatching:
        assert isinstance(self.batches.batching, TrainingBatching)
        return self.batches.batching
