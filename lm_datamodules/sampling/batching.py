"""Cut a run of rows into global batches, and each global batch into one slice per process."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Spans = tuple[NDArray[np.int64], NDArray[np.int64]]


@dataclass(frozen=True)
class TrainingBatching:
    """An epoch's rows as batches, starting from `first_row` on a resume.

    `drop_last` keeps whole optimizer steps, not merely whole batches, so that every split of a step's rows
    among processes and accumulation trains on the same rows. `limit` is the Trainer's
    `limit_train_batches`: a count, or a fraction of the epoch. `full_rows` is the epoch's length before
    decisions shortened it.
    """

    rows: int
    batch_size: int
    processes: int = 1
    accumulation: int = 1
    drop_last: bool = True
    limit: int | float = 1.0
    first_row: int = 0
    full_rows: int = 0

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.processes

    @property
    def step_rows(self) -> int:
        return self.global_batch * self.accumulation

    @cached_property
    def length(self) -> int:
        """Batches in the epoch before `limit`, counting those that a resume has behind it."""
        if self.first_row >= self.rows:
            return self._count(self.rows)
        return self._behind + self._count(self.rows - self.first_row)

    @cached_property
    def stop(self) -> int:
        """Batches in the epoch after `limit`."""
        most = self.limit if isinstance(self.limit, int) else int(self.uncut.length * self.limit)
        return min(self.length, most)

    @property
    def uncut(self) -> "TrainingBatching":
        return replace(self, rows=self.full_rows) if self.full_rows > self.rows else self

    @cached_property
    def start(self) -> int:
        """The first batch still to serve."""
        return self.stop if self.first_row >= self.rows else min(self._behind, self.stop)

    @property
    def steps(self) -> int:
        return _ceil_div(self.stop, self.accumulation)

    @property
    def steps_left(self) -> int:
        return _ceil_div(self.stop - self.start, self.accumulation)

    def row_at(self, batch: int) -> int:
        """The first row of global batch `batch`, which is also the count of rows behind it."""
        return min(self.rows, self.first_row + max(0, batch - self._behind) * self.global_batch)

    def first_row_of_step(self, batch: int) -> int:
        return self.row_at(batch - batch % self.accumulation)

    def spans(self, batches: NDArray[np.int64], rank: int) -> Spans:
        """The first row and the end of `rank`'s slice of each batch."""
        firsts = self.first_row + (batches - self._behind) * self.global_batch
        sizes = np.minimum(self.global_batch, self.rows - firsts)
        start, stop = (_spread(cell, self.processes, sizes, self.batch_size) for cell in (rank, rank + 1))
        return firsts + start, firsts + stop

    @property
    def _behind(self) -> int:
        # Rounded up to a whole step, because Lightning steps when the batch index is a multiple.
        return _ceil_div(self.first_row, self.step_rows) * self.accumulation

    def _count(self, rows: int) -> int:
        if self.drop_last:
            return rows // self.step_rows * self.accumulation
        return _ceil_div(rows, self.global_batch)


@dataclass(frozen=True)
class EvaluationBatching:
    """Every row once, in equally many batches on every process."""

    rows: int
    batch_size: int
    processes: int = 1
    start = 0

    @property
    def length(self) -> int:
        return _ceil_div(self.rows, self.batch_size * self.processes)

    @property
    def stop(self) -> int:
        return self.length

    def spans(self, batches: NDArray[np.int64], rank: int) -> Spans:
        cell, cells = batches * self.processes + rank, self.length * self.processes
        return (
            _spread(cell, cells, self.rows, self.batch_size),
            _spread(cell + 1, cells, self.rows, self.batch_size),
        )


def _spread(
    cell: int | NDArray[np.int64], cells: int, rows: int | NDArray[np.int64], size: int
) -> NDArray[np.int64]:
    """The first row of `cell`. Cells fill in turn, but leave a row for each later cell where they can.

    A mean loss over a batch with no row is NaN.
    """
    first = np.maximum(np.minimum(cell * size, rows - (cells - cell)), np.minimum(cell, rows))
    return np.asarray(first, dtype=np.int64)


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
