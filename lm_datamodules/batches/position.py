"""Where a run stands. It moves only with the optimizer: a checkpoint in mid-accumulation holds the last
step's weights, and so must hold the last step's position.
"""

from dataclasses import dataclass, field
from typing import NamedTuple


class RunPlace(NamedTuple):
    """The `row` rows of an epoch that are behind a run, and whether that is all that it gets of them."""

    epoch: int
    row: int
    epoch_done: bool


@dataclass
class Position:
    """A place, and the counters that a Trainer needs to go on from it."""

    epoch: int = 0
    row: int = 0
    epoch_done: bool = False
    step: int = 0
    total_batches: int = 0
    logged_steps: int = 0
    validation_due: bool = False

    @property
    def epochs_begun(self) -> int:
        return self.epoch + (self.row > 0)

    @property
    def place(self) -> RunPlace:
        return RunPlace(self.epoch, self.row, self.epoch_done)

    def move_to(self, place: RunPlace) -> None:
        self.epoch, self.row, self.epoch_done = place


@dataclass(frozen=True)
class Progress:
    """Where training stands, in optimizer steps of the present batch size and process count.

    After a resume with other ones, `step` differs from the Trainer's `global_step`, and
    `step / total_steps` carries on from the same point. The totals are None for a run with no set end.

    A decision that shortens or lengthens the run moves the totals. `paced_step` is `step` for a schedule over
    `total_steps`: it goes on from the same fraction at such a decision, and still ends with the run.
    `paced_stage_step` is the same for `stage_steps`.
    """

    stage: str
    step: int
    total_steps: int | None
    stage_step: int
    stage_steps: int | None
    stage_ended: bool
    paced_step: float = field(default=0, compare=False, repr=False)
    paced_stage_step: float = field(default=0, compare=False, repr=False)
