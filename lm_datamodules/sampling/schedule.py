"""How many rows each corpus gives each epoch. The seed, batch size and process count play no part here."""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from fractions import Fraction

import numpy as np

from lm_datamodules.decisions import Decision
from lm_datamodules.errors import ConfigError, naming
from lm_datamodules.ragged import Floats
from lm_datamodules.sampling.allocation import ask, cap, exhausted, whole_rows
from lm_datamodules.sampling.caps import Caps
from lm_datamodules.sampling.course import Course, ExtentOf
from lm_datamodules.sampling.epoch import Draw, Epoch
from lm_datamodules.sampling.mixing import Gaps, Segments
from lm_datamodules.sampling.passes import Stream
from lm_datamodules.settings import StageSettings

# A stage whose share of a corpus is off by more than a row and by more than this fraction says so.
_NOTICEABLE = 0.02


class Schedule:
    """Every epoch of a curriculum, after its `decisions`. With `endless`, the last repeats for ever.

    Attributes:
        shares: Each stage's mean share of each corpus, as configured.
    """

    def __init__(
        self,
        stages: Sequence[StageSettings],
        extent_of: ExtentOf,
        endless: bool = False,
        decisions: Sequence[Decision] = (),
    ) -> None:
        self.courses: dict[str, Course] = {}
        self.shares: dict[str, dict[str, float]] = {}
        self._notes_by_stage: dict[str, list[str]] = {}
        previous = None
        for stage in (stage for stage in stages if stage.seq_lens):
            own = [each for each in decisions if each.stage == stage.name]
            # The stage began with the settings that its first `accept_changes` replaced.
            earlier = [each.before for each in own if each.before is not None]
            versions = iter(
                [*((stage.as_before(each), not each["epochs"]) for each in earlier), (stage, endless)]
            )
            with naming(stage):
                course = self._plan(*next(versions), previous, extent_of)
                for each in own:
                    planned = self._plan(*next(versions), previous, extent_of) if each.before else None
                    course = course.after(each, extent_of, planned)
            previous = self.courses[stage.name] = course
        self._index()

    def after(self, decision: Decision, extent_of: ExtentOf) -> "Schedule":
        """The same as a schedule with one more decision, without going through the earlier ones."""
        made, names = copy(self), list(self.courses)
        made.courses, made._notes_by_stage = dict(self.courses), dict(self._notes_by_stage)
        with naming(self.courses[decision.stage].stage):
            course = made.courses[decision.stage] = self.courses[decision.stage].after(decision, extent_of)
        # Only through a cap does a stage's count of rows reach a later one.
        if any(draw.extent.max_passes for epoch in course.epochs for draw in epoch.draws):
            for stage in (self.courses[name].stage for name in names[names.index(decision.stage) + 1 :]):
                with naming(stage):
                    course = made.courses[stage.name] = made._plan(stage, False, course, extent_of)
        made._index()
        return made

    def __contains__(self, index: int) -> bool:
        return index >= 0 and (self.endless or index < len(self.epochs))

    def __getitem__(self, index: int) -> Epoch:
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
        return [note for notes in self._notes_by_stage.values() for note in notes]

    def tokens_in(self, stage: str) -> int:
        return self.by_stage[stage][-1].tokens_after

    def shares_at(self, index: int, row: int) -> dict[str, float]:
        """Each corpus's share at a row that no decision lies beyond."""
        epoch = self[index]
        course = self.courses[epoch.stage.name]
        if not (course.capped or course.cools_down):
            return course.shares_at(epoch, row)
        return dict(zip(epoch.drawn, epoch.segments.shares_at(epoch.gaps.laid(row)), strict=True))

    def _index(self) -> None:
        self.by_stage = {name: course.epochs for name, course in self.courses.items()}
        self.epochs = [epoch for epochs in self.by_stage.values() for epoch in epochs]
        self.endless = any(course.repeats for course in self.courses.values())

    def _plan(
        self, stage: StageSettings, repeats: bool, previous: Course | None, extent_of: ExtentOf
    ) -> Course:
        """The stage as configured."""
        streams = [
            [Stream(name, name != stage.name, length) for name in stage.drawn] for length in stage.seq_lens
        ]
        extents = [list(map(extent_of, each)) for each in streams]
        if repeats and extents[0][0].max_passes is not None:
            raise ConfigError("it repeats until it is stopped, so `max_passes` can't hold. Set `epochs`.")
        asked = ask(stage, [each[0].windows for each in extents])
        self.shares[stage.name] = _mean_shares(stage, asked)
        at_start, carried = (previous.caps_after(), previous.owed) if previous else (Caps(), {})
        caps = at_start.copy()
        left = caps.passes_left(extents[0])
        # An epoch of one pass over the stage's own text keeps that, and gets shorter instead.
        one_pass = stage.tokens_per_epoch is None and left.get(extents[0][0].corpus, math.inf) >= len(extents)
        capped = cap(asked, extents, left, refill=not one_pass) if left else []
        carries = not stage.has_source or stage.is_ramped or bool(capped)
        owed = np.array([carried.get(name, 0.0) * carries for name in stage.drawn])

        epochs: list[Epoch] = []
        first, tokens = previous.epochs[-1].index + 1 if previous else 0, 0
        for length, its_streams, its_extents, rows in zip(
            stage.seq_lens, streams, extents, asked, strict=True
        ):
            limits = caps.limits(its_extents, rows)
            if (counts := whole_rows(rows, owed, limits)) is None:
                raise exhausted(list(left))
            own = min(its_extents[0].windows, math.inf if limits[0] is None else limits[0])
            if one_pass and counts[:, 0].sum() != own:
                counts[:, 0] = np.diff([0, *np.minimum(counts[:-1, 0].cumsum(), own), own])
                owed[0] = 0
            segments = Segments(counts)
            draws = tuple(map(Draw, its_streams, its_extents, segments.totals, segments.totals))
            caps.take(draws)
            index, ends = first + len(epochs), len(epochs) + 1 == len(asked) and not repeats
            epochs.append(
                Epoch(index, stage, ends, length, draws, segments, tokens, segments.rows, Gaps.none())
            )
            tokens += segments.rows * length
        if carries:
            carried = carried | dict(zip(stage.drawn, owed.clip(-1, 1).tolist(), strict=True))
        if (stage.warmup_tokens or 0) > tokens and not repeats:
            raise ConfigError(
                f"`warmup_tokens` is {stage.warmup_tokens:,}, but the stage has {tokens:,} tokens, so it "
                "would never reach its `seq_len`. Shorten the warm-up, or lengthen the stage."
            )
        self._notes_by_stage[stage.name] = list(self._notes(stage, epochs, capped))
        return Course(stage, stage, epochs, at_start, carried, capped, repeats)

    def _notes(self, stage: StageSettings, epochs: list[Epoch], capped: list[str]) -> Iterator[str]:
        total = epochs[-1].tokens_after
        slack = max(stage.lengths) * (1 if stage.has_source and not stage.is_ramped else math.inf)
        for number, (name, share) in enumerate(self.shares[stage.name].items()):
            tokens = sum(epoch.draws[number].rows * epoch.seq_len for epoch in epochs)
            figures = (
                f"{stage.label}: '{name}' gets a share of {tokens / total:.3g}, not the {share:.3g} asked"
            )
            if (extent := epochs[0].draws[number].extent).corpus in capped:
                most = float(extent.max_passes or 0)
                yield f"{figures}, to stay within its `max_passes` of {most:g}. The others grow to match."
            elif not tokens:
                yield f"{figures}: the stage is too short to give it a row. Raise its weight."
            elif not capped and abs(tokens - share * total) > max(_NOTICEABLE * share * total, slack):
                yield (
                    f"{figures}, because each epoch is rounded to whole rows. Use fewer, longer epochs, or a "
                    "stage without a `source`, which carries the remainder over."
                )


def _mean_shares(stage: StageSettings, asked: list[Floats]) -> dict[str, float]:
    if not stage.is_ramped:
        weights = [weight for (weight,) in stage.weights.values()]
        weights = [1 - sum(weights, Fraction(0)), *weights] if stage.has_source else weights
        total = sum(weights)
        return {name: float(weight / total) for name, weight in zip(stage.drawn, weights, strict=True)}
    tokens = np.sum(
        [rows.sum(axis=0) * length for rows, length in zip(asked, stage.seq_lens, strict=True)], axis=0
    )
    return dict(zip(stage.drawn, (tokens / tokens.sum()).round(9).tolist(), strict=True))
