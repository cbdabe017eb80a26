"""A whole run as a value: corpora + stages + decisions give every epoch's rows and steps."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate

from lm_datamodules.batches import accept_changes
from lm_datamodules.batches.corpora import OpenCorpora
from lm_datamodules.batches.position import Progress, RunPlace
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.batches.windows import Windows
from lm_datamodules.decisions import Decision
from lm_datamodules.errors import naming
from lm_datamodules.sampling.batching import TrainingBatching
from lm_datamodules.sampling.order import Order, OrderRecord
from lm_datamodules.sampling.pace import Pace
from lm_datamodules.sampling.rules import SamplingRules
from lm_datamodules.sampling.schedule import Schedule
from lm_datamodules.sampling.stage_schedule import StageSchedule
from lm_datamodules.settings import StageSettings


@dataclass(frozen=True, eq=False)
class RunPlan:
    """It never changes: `apply` gives the plan after a decision.

    Attributes:
        stages: Their settings. They are those of `corpora`, except in the plan of a saved run's earlier ones.
        schedule: How many rows each corpus gives each epoch.
        order: Which text those rows get.
        epoch_steps: The optimizer steps in each epoch, up to the first that an endless stage repeats.
    """

    corpora: OpenCorpora
    settings: RunSettings
    stages: Mapping[str, StageSettings]
    repeats: bool
    decisions: tuple[Decision, ...]
    schedule: Schedule
    order: Order
    epoch_steps: tuple[int, ...]
    pace: Pace

    @classmethod
    def of(
        cls,
        corpora: OpenCorpora,
        settings: RunSettings,
        decisions: Sequence[Decision] = (),
        record: OrderRecord | None = None,
        stages: Mapping[str, StageSettings] | None = None,
        repeats: bool | None = None,
    ) -> "RunPlan":
        """A new run's, or with a checkpoint's `decisions` and `record` a saved one's.

        `repeats` says that the one stage is set to repeat until it is stopped.
        """
        record = record or OrderRecord(corpora.saved.rules)
        stages = corpora.stages if stages is None else stages
        repeats = corpora.repeats if repeats is None else repeats
        schedule = Schedule(_schedule_stages(corpora, stages, repeats, decisions, record.rules), record.rules)
        order = Order(schedule, corpora.shared.seed, _row_lengths(corpora, schedule), record)
        steps = _count_steps(corpora, schedule, settings)
        pace = reduce(Pace.after, decisions, Pace())
        plan = cls(corpora, settings, stages, repeats, tuple(decisions), schedule, order, steps, pace)
        if schedule.endless and record.begun:  # Only its position can tell how much of it has begun.
            return plan
        return plan.looking_ahead(RunPlace(record.begun, 0, False))

    def with_settings(self, settings: RunSettings) -> "RunPlan":
        """The same rows, in the steps of another Trainer. A run that had no end takes that Trainer's."""
        steps = _count_steps(self.corpora, self.schedule, settings)
        plan = replace(self, settings=settings, epoch_steps=steps)
        if self.total_steps is None and plan.total_steps is not None and not self.decisions:
            return plan.looking_ahead(RunPlace(0, 0, False))
        return plan

    def looking_ahead(self, place: RunPlace) -> "RunPlan":
        """With what the run reads of each ordered corpus after `place` shared out among its bins."""
        if not self.corpora.order_tables:
            return self
        stop = None
        if self.schedule.endless and self.last_step is not None:
            epoch = self.schedule.shape(self.epoch_of(self.last_step))
            batching = self.batching(epoch.index)
            batches = (self.last_step - self.steps_before(epoch.index)) * batching.accumulation
            stop = epoch.tokens_at(batching.row_at(batches)) // epoch.seq_len
        return replace(self, order=self.order.looking_ahead(place.epoch, place.row, stop))

    def apply(self, decision: Decision, place: RunPlace) -> "RunPlan":
        """The plan after a decision that is made at `place`. No row before that moves."""
        schedule = self.schedule.after(decision)
        # An epoch that has begun keeps its chunks. The later ones get those that now fit them best.
        has_begun = decision.kind == "skip" or self.schedule.shape(place.epoch).size_before(place.row) > 0
        lengths = _row_lengths(self.corpora, schedule)
        order = self.order.after(schedule, lengths, place.epoch, begun=place.epoch + has_begun)
        after = replace(
            self, schedule=schedule, order=order, epoch_steps=self._steps_after(decision, schedule)
        )
        return after.looking_ahead(place).noting(decision, self, place)

    def noting(self, decision: Decision, before: "RunPlan", place: RunPlace) -> "RunPlan":
        """With a decision that it already follows added to `before`'s log, and how that has moved the end."""
        total, old_total = self.total_steps, before.total_steps
        if total is not None and old_total is not None and total != old_total:
            first, stop = before.span_of(decision.stage)
            resized = [before.steps_at(place), first, stop or 0, old_total, total - old_total]
            decision = replace(decision, resized=resized)
        decision.text  # noqa: B018 (made now, and not all at once in a save)
        return replace(self, decisions=(*before.decisions, decision), pace=before.pace.after(decision))

    def latest(self, place: RunPlace) -> RunPlace:
        """A skip may have run on into a later epoch. Nothing before that can change any more."""
        last = self.decisions[-1] if self.decisions else None
        if last is None or (last.epoch, last.row) <= place[:2]:
            return place
        return RunPlace(last.epoch, last.row, last.row >= self.schedule.shape(last.epoch).rows)

    def windows(self, epoch: int) -> list[Windows]:
        """What each of an epoch's draws is cut from."""
        order = self.order[epoch]
        return [
            self.corpora.windows(draw.key).with_rows(order.repacked(number))
            for number, draw in enumerate(self.schedule[epoch].draws)
        ]

    def batching(self, epoch: int, first_row: int = 0) -> TrainingBatching:
        return self.corpora.batching(self.schedule.shape(epoch), self.settings, first_row)

    def steps_before(self, epoch: int) -> int:
        return self._total_before(self._step_starts, epoch)

    def steps_at(self, place: RunPlace) -> int:
        first = self.steps_before(place.epoch)
        stop = self.steps_before(place.epoch + 1)
        if place.epoch_done or first == stop:
            return stop
        return min(stop, first + math.ceil(place.row / self.batching(place.epoch).step_rows))

    def tokens_before(self, step: int) -> int:
        """The tokens of the first so many steps."""
        epoch = self.epoch_of(step)
        within = self._tokens_in(epoch, step - self.steps_before(epoch))
        return self._total_before(self._token_starts, epoch) + within

    def span_of(self, stage: str) -> tuple[int, int | None]:
        """The steps before a stage, and at its end."""
        if self.schedule.endless:
            return 0, self.total_steps
        epochs = self.schedule.stages[stage].epochs
        return self.steps_before(epochs[0].index), self.steps_before(epochs[-1].index + 1)

    def epoch_of(self, step: int) -> int:
        return bisect_right(range(self.most_epochs), step, key=self.steps_before) - 1

    @property
    def most_epochs(self) -> int:
        """All of them, or for an endless stage as many as int64 positions allow."""
        epochs = self.schedule.epochs
        return 2**62 // epochs[-1].rows if self.schedule.endless else len(epochs)

    @property
    def total_steps(self) -> int | None:
        """The curriculum's steps, even if the Trainer stops sooner: a resume must meet the same schedule."""
        return self.last_step if self.schedule.endless else self._step_starts[-1]

    @property
    def last_step(self) -> int | None:
        """The number of steps after which the run stops."""
        limits = [] if self.schedule.endless else [self._step_starts[-1]]
        if self.settings.max_steps >= 0:
            limits.append(self.settings.max_steps)
        if self.settings.max_epochs >= 0:
            limits.append(self.steps_before(self.settings.max_epochs))
        return min(limits, default=None)

    def progress(self, epoch: int, batches: int, epoch_done: bool, global_step: int) -> Progress:
        """After so many batches of an epoch."""
        if epoch not in self.schedule:
            epoch = len(self.schedule.epochs) - 1
            epoch_done = True
        step = self.steps_before(epoch + 1)
        if not epoch_done:
            step = min(step - 1, self.steps_before(epoch) + batches // self.settings.accumulation_in(epoch))
        total = self.total_steps
        if self.schedule.endless and total == self.settings.max_steps:
            step = global_step
        present = self.schedule.epochs[-1 if self.schedule.endless else epoch]
        name = present.stage.name
        first, stop = self.span_of(name)
        stage_steps = None if stop is None else stop - first
        return Progress(
            stage=name,
            step=step,
            total_steps=total,
            stage_step=step - first,
            stage_steps=stage_steps,
            stage_ended=epoch_done and present.ends_stage,
            paced_step=self.pace.step(step, total),
            paced_stage_step=self.pace.step(step - first, stage_steps, name),
        )

    @cached_property
    def _step_starts(self) -> list[int]:
        return list(accumulate(self.epoch_steps, initial=0))

    @cached_property
    def _token_starts(self) -> list[int]:
        return list(accumulate(map(self._tokens_in, range(len(self.epoch_steps))), initial=0))

    def _tokens_in(self, epoch: int, steps: int | None = None) -> int:
        batching = self.batching(epoch)
        batches = batching.stop if steps is None else min(batching.stop, steps * batching.accumulation)
        return batching.row_at(batches) * self.schedule.shape(epoch).seq_len

    def _total_before(self, starts: list[int], epoch: int) -> int:
        beyond = epoch + 1 - len(starts)
        if beyond <= 0 or not self.schedule.endless:
            return starts[min(epoch, len(starts) - 1)]
        return starts[-1] + beyond * (starts[-1] - starts[-2])

    def _steps_after(self, decision: Decision, schedule: Schedule) -> tuple[int, ...]:
        """A new mix or a skip changes the steps of no other epoch, unless a cap passes it on."""
        index = decision.epoch
        is_local = decision.kind in ("set_mix", "skip") and len(schedule.epochs) == len(self.schedule.epochs)
        if not is_local or schedule.reaches_later_stages(schedule.stages[decision.stage], decision):
            return _count_steps(self.corpora, schedule, self.settings)
        steps = self.corpora.batching(schedule.shape(index), self.settings).steps
        return (*self.epoch_steps[:index], steps, *self.epoch_steps[index + 1 :])


def _schedule_stages(
    corpora: OpenCorpora,
    stages: Mapping[str, StageSettings],
    repeats: bool,
    decisions: Sequence[Decision],
    rules: SamplingRules,
) -> Iterator[StageSchedule]:
    """Each stage as it was configured, and then through its decisions."""
    previous = None
    for stage in stages.values():
        if not stage.seq_lens:
            continue
        own = [decision for decision in decisions if decision.stage == stage.name]
        configured = (
            StageSchedule.as_configured(settings, does_repeat, previous, corpora.layout, rules)
            for settings, does_repeat in accept_changes.settings_over_time(stage, repeats, own)
        )
        with naming(stage):
            schedule = next(configured)
            for decision in own:
                if decision.kind == "accept_changes":
                    schedule = accept_changes.with_new_settings(schedule, decision, next(configured))
                else:
                    schedule = schedule.after(decision)
        yield schedule
        previous = schedule


def _row_lengths(corpora: OpenCorpora, schedule: Schedule) -> dict[str, set[int]]:
    lengths: dict[str, set[int]] = defaultdict(set)
    for stage in schedule.stages.values():
        for name in stage.names:
            lengths[corpora.same_data[name][0]].update(stage.stage.lengths)
    return lengths


def _count_steps(corpora: OpenCorpora, schedule: Schedule, settings: RunSettings) -> tuple[int, ...]:
    """It refuses an epoch that is too short for a step."""
    count = len(schedule.epochs)
    if schedule.endless:
        count = max(count, max(settings.accumulation) + 1)
    known: dict[tuple[object, ...], int] = {}  # Most epochs are like the one before.

    def steps_in(index: int) -> int:
        epoch = schedule.shape(index)
        key = epoch.stage.name, epoch.seq_len, epoch.rows, epoch.full_rows, settings.accumulation_in(index)
        if key not in known:
            known[key] = corpora.batching(epoch, settings).steps
        return known[key]

    return tuple(map(steps_in, range(count)))
