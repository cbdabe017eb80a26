"""Keep the processes of one job in agreement, and make one rank's error every rank's."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from lm_datamodules.errors import LMDataError

_Value = TypeVar("_Value")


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
