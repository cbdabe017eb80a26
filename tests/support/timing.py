"""Timing for the tests that hold the library to a speed."""

import gc
import time
from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def cpu_time():
    """Once the block has ended, `seconds` of what this yields is the CPU time that it took."""
    # Earlier work can leave a full collection due. With torch loaded, one outlasts most of these blocks.
    gc.collect()
    spent, start = SimpleNamespace(), time.process_time()
    yield spent
    spent.seconds = time.process_time() - start
