"""Keeps a run's history: the tokens served, its file, and the losses that forgetting is measured from."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from lm_datamodules.batches.identity import Identity, scores_alike
from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.errors import LMDataWarning
from lm_datamodules.history import History, HistoryWriter, StageRecord
from lm_datamodules.sampling.schedule import Epoch
from lm_datamodules.trainer.position import Cursor

# A ramp is recorded in this many slices, unless that leaves a slice fewer rows than the second figure.
_SLICES, _LEAST_SLICE_ROWS = 40, 100


class Baselines(NamedTuple):
    """A stage's set forgets from its loss at that stage's end, any other from its lowest at any end."""

    at_own_end: dict[str, float]
    lowest: dict[str, float]

    @classmethod
    def of(cls, history: History, step: int, curriculum: OpenCurriculum) -> "Baselines":
        lowest = {
            name: loss for name, loss in history.lowest_losses(step).items() if name not in curriculum.stages
        }
        return cls(history.stage_end_losses(), lowest)

    @property
    def all(self) -> dict[str, float]:
        return self.lowest | self.at_own_end

    def comparable(self, saved: Identity, curriculum: OpenCurriculum) -> "Baselines":
        """Those of the sets that are still cut into the same rows as when `saved` was taken."""
        present = [name for name in self.all if name in curriculum.corpora]
        kept = set(present) - set(_warn_of_changed(present, saved, curriculum, "forgetting is left out"))
        return Baselines(*({name: loss for name, loss in losses.items() if name in kept} for losses in self))


class Chronicle:
    """`row` is how far into the present epoch the history already counts."""

    def __init__(self, history: History, row: int = 0) -> None:
        self.history, self.row, self._writer = history, row, HistoryWriter(history)

    def catch_up(self, cursor: Cursor) -> None:
        at, stages = cursor.position, self.history.stages
        self.history.finished = cursor.progress().step == cursor.run.total_steps
        if at.row == self.row:
            return
        schedule = cursor.run.schedule
        epoch = schedule[at.epoch]
        if not stages or stages[-1].name != epoch.stage.name:
            stages.append(StageRecord(epoch.stage.name, schedule.shares[epoch.stage.name]))
        _count(stages[-1].tokens, epoch, self.row, at.row)
        if epoch.stage.is_ramped:
            _count_slices(stages[-1].slices, epoch, self.row, at.row, schedule.tokens_in(epoch.stage.name))
        self.row = at.row

    def drop_changed_sets(self, saved: Identity, curriculum: OpenCurriculum) -> None:
        """A corpus with no stage may be edited at a resume, and its old scores then mean nothing."""
        kept = [name for name in saved.get("sets", ()) if name in curriculum.corpora]
        changed = _warn_of_changed(kept, saved, curriculum, "their earlier scores are dropped")
        for validation in self.history.validations if changed else ():
            validation.sets = {
                name: scores for name, scores in validation.sets.items() if name not in changed
            }
        self._writer = HistoryWriter(self.history)

    def for_checkpoint(self) -> dict[str, Any]:
        return self._writer.for_checkpoint()

    def write(self, folder: Path | None) -> None:
        if folder is not None and self.history.validations:
            self._writer.save(folder)


def _warn_of_changed(
    names: list[str], saved: Identity, curriculum: OpenCurriculum, outcome: str
) -> list[str]:
    changed = [name for name in names if not scores_alike(curriculum, name, saved)]
    if changed:
        message = f"The validation rows of {changed} are not those of training, so {outcome}."
        warnings.warn(message, LMDataWarning, stacklevel=1)
    return changed


def _count(tokens: dict[str, int], epoch: Epoch, start: int, stop: int) -> None:
    for name, rows in epoch.rows_by_corpus(start, stop).items():
        tokens[name] = tokens.get(name, 0) + rows * epoch.seq_len


def _count_slices(
    slices: list[dict[str, int]], epoch: Epoch, start: int, stop: int, stage_tokens: int
) -> None:
    """The slices' borders follow from the config alone, so a resume records the same ones."""
    count = min(_SLICES, max(2, stage_tokens // max(epoch.stage.lengths) // _LEAST_SLICE_ROWS))
    for number in range(count):
        first, end = (
            (stage_tokens * edge // count - epoch.tokens_before) // epoch.seq_len
            for edge in (number, number + 1)
        )
        if max(first, start) < min(end, stop):
            slices += ({} for _ in range(number + 1 - len(slices)))
            _count(slices[number], epoch, max(first, start), min(end, stop))
