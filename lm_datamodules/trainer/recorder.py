"""Keeps a run's history: the tokens served, its file, and the losses that forgetting is measured from."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from lm_datamodules.batches.corpora import OpenCorpora
from lm_datamodules.batches.identity import Identity, scores_alike, unscored
from lm_datamodules.batches.plan import RunPlan
from lm_datamodules.batches.state import RunState
from lm_datamodules.decisions import Decision
from lm_datamodules.errors import LMDataWarning
from lm_datamodules.history import History, HistoryWriter, StageRecord, TrainingPoint, Validation
from lm_datamodules.sampling.epoch import Epoch
from lm_datamodules.trainer.cursor import Cursor

# A ramp is recorded in this many slices, unless that leaves a slice fewer rows than the second figure.
_SLICES, _LEAST_SLICE_ROWS = 40, 100
# And a stage whose mix is steered in at most about this many.
_MOST_SLICES = 200


class Baselines(NamedTuple):
    """A stage's set forgets from its loss at that stage's end, any other from its lowest at any end."""

    at_own_end: dict[str, float]
    lowest: dict[str, float]

    @classmethod
    def of(cls, history: History, step: int, corpora: OpenCorpora) -> "Baselines":
        # A stage with no epochs is a mere corpus, where step 0 says what the model knew of it.
        from_start = bool(history.validations) and history.validations[0].step == 0
        own = {name for name, stage in corpora.stages.items() if stage.seq_lens or not from_start}
        lowest = {name: loss for name, loss in history.lowest_losses(step).items() if name not in own}
        return cls(history.stage_end_losses(), lowest)

    @property
    def all(self) -> dict[str, float]:
        return self.lowest | self.at_own_end

    def comparable(self, saved: Identity, corpora: OpenCorpora) -> "Baselines":
        """Those of the sets that are still cut into the same rows as when `saved` was taken."""
        present = [name for name in self.all if name in corpora.settings]
        kept = set(present) - set(_warn_of_changed(present, saved, corpora, "forgetting is left out"))
        return Baselines(*({name: loss for name, loss in losses.items() if name in kept} for losses in self))


class HistoryRecorder:
    """`row` is how far into the present epoch the history already counts."""

    def __init__(self) -> None:
        self.load(History(), 0)

    def load(self, history: History, row: int) -> None:
        self.history = history
        self.row = row
        self._writer = HistoryWriter(history)

    def catch_up(self, cursor: Cursor) -> None:
        """Count the tokens that were served since the last call."""
        plan, at = cursor.state.plan, cursor.state.position
        self.history.finished = cursor.progress().step == plan.total_steps
        self.history.decisions += plan.decisions[len(self.history.decisions) :]
        if at.row == self.row:
            return
        epoch = plan.schedule[at.epoch]
        record = self._record(epoch.stage.name, plan)
        stage = plan.schedule.stages[epoch.stage.name]
        stage_tokens = plan.schedule.tokens_in(epoch.stage.name)
        if stage.is_remixed:
            width = stage_tokens // _SLICES if stage.mixing.is_ramped else None
            _extend_slices(record, epoch, self.row, at.row, width)
        elif epoch.stage.is_ramped:
            _count_slices(record.slices, epoch, self.row, at.row, stage_tokens)
        _count(record.tokens, epoch, self.row, at.row)
        self.row = at.row

    def add_point(self, step: int, loss: float, rate: float) -> None:
        self.history.training.append(TrainingPoint(step, self.history.tokens, loss, rate))

    def note(self, decision: Decision, plan: RunPlan) -> None:
        """Begin a slice where the mix changes."""
        records = self.history.stages
        if not (
            plan.schedule.stages[decision.stage].is_remixed and records and records[-1].name == decision.stage
        ):
            return
        slices = records[-1].slices = records[-1].slices or [dict(records[-1].tokens)]
        if sum(slices[-1].values()) * _MOST_SLICES > plan.schedule.tokens_in(decision.stage):
            slices.append({})

    def close_stage(self, cursor: Cursor) -> bool:
        """Record the end of a stage that a decision has ended. True if that still takes a validation."""
        self.catch_up(cursor)
        history = self.history
        progress = cursor.progress()
        name = progress.stage
        if not (progress.stage_ended and any(made.stage == name for made in reversed(history.decisions))):
            return False
        self._record(name, cursor.state.plan)
        if any(end.stage == name for end in history.stage_ends()):
            return False
        step = cursor.state.position.step
        if not history.validations or history.validations[-1].step != step:
            return True
        sets = {key: dict(scores) for key, scores in history.validations[-1].sets.items()}
        sets.get(name, {})["forgetting"] = 0.0
        history.add(Validation(step, history.tokens, name, True, sets))
        return False

    def accept(self, decision: Decision, state: RunState) -> None:
        """New settings may take a stage on beyond its end, which then is none."""
        self.row = state.position.row
        self.note(decision, state.plan)
        _, stop = state.plan.span_of(decision.stage)
        if stop is None or stop > state.plan.steps_at(state.position.place):
            for end in (end for end in self.history.stage_ends() if end.stage == decision.stage):
                end.stage_end = False
                end.sets.get(end.stage, {}).pop("forgetting", None)
        self._writer = HistoryWriter(self.history)

    def _record(self, name: str, plan: RunPlan) -> StageRecord:
        records = self.history.stages
        if not records or records[-1].name != name:
            records.append(StageRecord(name, plan.schedule.stages[name].shares))
        return records[-1]

    def drop_changed_sets(self, saved: Identity, corpora: OpenCorpora) -> None:
        """A corpus with no stage may be edited at a resume, and any set may lose leaked documents.

        Its old scores then mean nothing.
        """
        names = {**saved["sets"], **saved["unscored"], **unscored(corpora)}
        kept = [name for name in names if name in corpora.settings]
        changed = _warn_of_changed(kept, saved, corpora, "their earlier scores are dropped")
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


def _warn_of_changed(names: list[str], saved: Identity, corpora: OpenCorpora, outcome: str) -> list[str]:
    changed = [name for name in names if not scores_alike(corpora, name, saved)]
    if changed:
        message = f"The validation rows of {changed} are not those of training, so {outcome}."
        warnings.warn(message, LMDataWarning, stacklevel=1)
    return changed


def _count(tokens: dict[str, int], epoch: Epoch, start: int, stop: int) -> None:
    for name, rows in epoch.rows_by_corpus(start, stop).items():
        tokens[name] = tokens.get(name, 0) + rows * epoch.seq_len


def _extend_slices(record: StageRecord, epoch: Epoch, start: int, stop: int, width: int | None) -> None:
    """Add to the last slice, and begin another whenever the stage's tokens pass a multiple of `width`."""
    slices, served = record.slices, sum(record.tokens.values())
    slices += [{}] * (not slices)
    while start < stop:
        to_border = -((served % width - width) // epoch.seq_len) if width else stop - start + 1
        rows = min(to_border, stop - start)
        _count(slices[-1], epoch, start, start + rows)
        slices += [{}] * (rows == to_border)
        start, served = start + rows, served + rows * epoch.seq_len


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
