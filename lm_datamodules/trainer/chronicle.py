"""Keeps a run's history: the tokens served, its file, and the losses that forgetting is measured from."""

import warnings
from pathlib import Path

from lm_datamodules.batches.identity import Identity
from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.errors import LMDataWarning
from lm_datamodules.history import History, StageRecord
from lm_datamodules.trainer.position import Cursor


class Chronicle:
    """`row` is how far into the present epoch the history already counts."""

    def __init__(self, history: History, row: int = 0) -> None:
        self.history, self.row = history, row

    def catch_up(self, cursor: Cursor) -> None:
        at, stages = cursor.position, self.history.stages
        self.history.finished = cursor.progress().step == cursor.run.total_steps
        if at.row == self.row:
            return
        epoch = cursor.run.schedule[at.epoch]
        if not stages or stages[-1].name != epoch.stage.name:
            mix = {name: float(share) for name, share in epoch.stage.shares.items()}
            stages.append(StageRecord(epoch.stage.name, mix))
        for name, rows in epoch.rows_by_stage(self.row, at.row).items():
            stages[-1].tokens[name] = stages[-1].tokens.get(name, 0) + rows * epoch.seq_len
        self.row = at.row

    def write(self, folder: Path | None) -> None:
        if folder is not None and self.history.validations:
            self.history.save(folder)


def comparable_losses(history: History, saved: Identity, curriculum: OpenCurriculum) -> dict[str, float]:
    """A checkpoint's stage-end losses, for the sets that are still cut into the same rows."""
    present = {name: loss for name, loss in history.stage_end_losses().items() if name in curriculum.stages}
    changed = [name for name in present if not curriculum.scores_alike(name, saved)]
    if changed:
        warnings.warn(
            f"The validation rows of {changed} are not those of training, so forgetting is left out.",
            LMDataWarning,
            stacklevel=1,
        )
    return {name: loss for name, loss in present.items() if name not in changed}
