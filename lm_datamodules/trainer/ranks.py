"""Keep the processes of one job in agreement, and make one rank's error every rank's."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from lm_datamodules.errors import LMDataError

_Value = TypeVar("_Value")

# How long a failing rank waits to see whether all the others fail too.
_FAILURE_SECONDS = 3


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def gather(value: _Value) -> list[_Value]:
    """Every rank's `value`, in rank order."""
    if not is_distributed():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_every_rank(work: Callable[[], _Value]) -> list[_Value]:
    """Every rank's result of `work`. If it fails anywhere it fails everywhere, so that none hangs."""
    try:
        result = work()
    except Exception as error:
        gather(error if isinstance(error, LMDataError) else LMDataError(f"{type(error).__name__}: {error}"))
        raise
    results = gather(result)
    for rank, failure in enumerate(results):
        if isinstance(failure, LMDataError):
            failure.args = (f"{failure} (on rank {rank})",)
            raise failure
    return results


def all_failed_alike(step: int) -> bool:
    """Whether every rank has met an exception after the same collectives, so that they can still talk.

    It asks through the job's key-value store, since a collective would wait for ranks that are training.
    """
    try:
        store = dist.distributed_c10d._get_default_store()
        collectives = dist.distributed_c10d._get_default_group()._get_sequence_number_for_group()  # type: ignore[attr-defined]
        key, deadline = f"lm_datamodules/failed/{step}/{collectives}", time.monotonic() + _FAILURE_SECONDS
        failed = store.add(key, 1)
        while failed < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.05)
            failed = store.add(key, 0)
        # The first verdict stands, so that a latecomer doesn't count on a rank that has given up.
        verdict = "all" if failed == dist.get_world_size() else "some"
        return store.compare_set(f"{key}/verdict", "", verdict) == b"all"
    except (RuntimeError, ValueError):  # The rank that held the store has gone.
        return False


class Poll:
    """Asks the ranks before each batch what any of them wants.

    With several ranks, `ask` gives the answer to the last call. The device then has a whole batch queued
    behind that collective, so reading it leaves the device no idle time.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._answers: dict[str, torch.Tensor] = {}
        self._arrived = torch.cuda.Event() if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def ask(self, **wishes: bool) -> set[str]:
        if not is_distributed():
            return {name for name, wanted in wishes.items() if wanted}
        if self._arrived is not None:
            self._arrived.synchronize()
        agreed = {name for name, count in self._answers.items() if count.numpy()}
        on_cuda = self._arrived is not None
        counts = torch.tensor(list(wishes.values()), dtype=torch.int32, pin_memory=on_cuda)
        counts = counts.to(self._device, non_blocking=on_cuda)
        dist.all_reduce(counts)
        self._answers = dict(zip(wishes, counts.to("cpu", non_blocking=on_cuda), strict=True))
        if self._arrived is not None:
            self._arrived.record()
        return agreed

    def withdraw(self, name: str) -> None:
        """Forget a wish that is still on its way, since it has been met. Every rank must call it."""
        self._answers.pop(name, None)
