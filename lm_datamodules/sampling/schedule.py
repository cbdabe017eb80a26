"""Every epoch of a run, and how many rows each corpus gives it. Seed and batch size play no part here."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from lm_datamodules.decisions import Decision
from lm_datamodules.errors import ConfigError, naming
from lm_datamodules.sampling.epoch import Epoch, EpochShape
from lm_datamodules.sampling.rules import SamplingRules
from lm_datamodules.sampling.stage_schedule import StageSchedule


class Schedule:
    """The stages that have epochs, in order. With `endless`, the last epoch repeats for ever.

    `epochs` and `shape` cost nothing. Indexing also allocates the epoch's rows, unless that has been done.
    """

    def __init__(self, stages: Iterable[StageSchedule], rules: SamplingRules) -> None:
        self.stages = {schedule.stage.name: schedule for schedule in stages}
        self.rules = rules
        self.epochs = tuple(chain.from_iterable(schedule.epochs for schedule in self.stages.values()))
        self.endless = any(schedule.repeats for schedule in self.stages.values())

    def after(self, decision: Decision) -> "Schedule":
        stages = dict(self.stages)
        with naming(stages[decision.stage].stage):
            previous = stages[decision.stage] = stages[decision.stage].after(decision)
        if self.reaches_later_stages(previous, decision):
            names = list(stages)
            for name in names[names.index(decision.stage) + 1 :]:
                settings = stages[name].stage
                with naming(settings):
                    previous = StageSchedule.as_configured(
                        settings, False, previous, previous.layout_of, self.rules
                    )
                stages[name] = previous
        return Schedule(stages.values(), self.rules)

    @staticmethod
    def reaches_later_stages(stage: StageSchedule, decision: Decision) -> bool:
        """Only through a cap does a stage's count of rows change a later one."""
        draws = stage.allocations[decision.epoch - stage.epochs[0].index].draws
        return any(draw.layout.max_passes for draw in draws)

    def __contains__(self, index: int) -> bool:
        return index >= 0 and (self.endless or index < len(self.epochs))

    def __iter__(self) -> Iterator[Epoch]:
        """Without the repetitions of an endless stage."""
        return map(self.__getitem__, range(len(self.epochs)))

    def __getitem__(self, index: int) -> Epoch:
        shape = self.shape(index)
        stage = self.stages[shape.stage.name]
        number = min(index - stage.epochs[0].index, len(stage.epochs) - 1)
        draws, segments = stage.allocations[number]
        return Epoch(**vars(shape), draws=draws, segments=segments)

    def shape(self, index: int) -> EpochShape:
        if index not in self:
            raise ConfigError(
                f"There is no epoch {index}: the curriculum has {len(self.epochs)}, numbered from 0. "
                "Raise a stage's `epochs` to train for longer."
            )
        if index < len(self.epochs):
            return self.epochs[index]
        last = self.epochs[-1]
        tokens = last.tokens_before + (index - last.index) * last.rows * last.seq_len
        return replace(last, index=index, tokens_before=tokens)

    @property
    def notes(self) -> list[str]:
        """A sentence for each share that is not served as configured."""
        return [note for stage in self.stages.values() for note in stage.notes]

    def tokens_in(self, stage: str) -> int:
        return self.stages[stage].epochs[-1].tokens_after

    def shares_at(self, index: int, row: int) -> dict[str, float]:
        """Each corpus's share at a row that no decision lies beyond."""
        epoch = self[index]
        stage = self.stages[epoch.stage.name]
        if not (stage.capped or stage.cools_down):
            return stage.shares_at(epoch, row)
        return dict(zip(epoch.drawn, epoch.segments.shares_at(epoch.size_before(row)), strict=True))
