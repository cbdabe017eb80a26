"""Close a gloo process group before Python exits. Lightning does that only for NCCL.

A gloo thread takes the GIL to free a finished collective. If a busy machine delays that until the
interpreter is shutting down, the process aborts, and a run that succeeded is reported as failed.
"""

import gc
import weakref
from functools import cache

import torch.distributed as dist


def close_group_at_exit(wanted: bool = True) -> None:
    """Closing waits for unfinished collectives, so it is wanted only when the ranks stopped together."""
    _closer().atexit = wanted


@cache
def _closer() -> "weakref.finalize[[], object]":
    # Finalizers share one exit handler, which importing torch registers. So, unlike a handler of our own,
    # this runs after those of the user, which may still need the group.
    return weakref.finalize(dist, _close_group)


def _close_group() -> None:
    if dist.is_available() and dist.is_initialized() and dist.get_backend() == dist.Backend.GLOO:
        gc.collect()  # The threads end with the group's last reference, and a discarded DDP wrapper has one.
        dist.destroy_process_group()
