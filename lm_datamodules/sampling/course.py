"""A stage's epochs, as configured and then as each decision leaves them. No row behind a decision moves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from lm_datamodules.decisions import Decision
from lm_datamodules.ragged import Ints, running_total
from lm_datamodules.sampling.allocation import cap, exhausted, whole_rows
from lm_datamodules.sampling.caps import Caps
from lm_datamodules.sampling.epoch import Draw, Epoch
from lm_datamodules.sampling.mixing import Gaps, Segments
from lm_datamodules.sampling.passes import Extent, Stream
from lm_datamodules.sampling.ramps import rows_asked, shares_at
from lm_datamodules.settings import StageSettings

ExtentOf = Callable[[Stream], Extent]


@dataclass(frozen=True)
class Course:
    """A stage from its first row to its last.

    Attributes:
        stage: The settings as configured.
        mixing: The settings whose shares are in force. Their ramps start at token `since` of the stage.
        caps: What was left under the caps when the stage began.
        owed: The fractions of a row that the stage, as configured, carries over to later ones.
        capped: The corpora whose shares a cap holds down.
        repeats: Whether the last epoch repeats for ever. No decision is then in that one.
        is_remixed: Whether a decision has set its shares.
        ended: Whether a decision has set the stage's end.
        cools_down: Whether that end came some steps after the decision, for the learning rate to fall.
    """

    stage: StageSettings
    mixing: StageSettings
    epochs: Sequence[Epoch]
    caps: Caps
    owed: dict[str, float]
    capped: list[str]
    repeats: bool
    since: int = 0
    is_remixed: bool = False
    ended: bool = False
    cools_down: bool = False

    def caps_after(self, epochs: int | None = None) -> Caps:
        caps = self.caps.copy()
        caps.take(draw for epoch in self.epochs[:epochs] for draw in epoch.draws)
        return caps

    def shares_at(self, epoch: Epoch, row: int) -> dict[str, float]:
        """The shares asked for at a row that no decision lies beyond."""
        time = (epoch.tokens_at(row) - self.since) / max(1, self.epochs[-1].tokens_after - self.since)
        shares = shares_at(self.mixing, np.array([min(1.0, max(0.0, time))]))[:, 0].tolist()
        return dict(zip(self.mixing.drawn, shares, strict=True))

    def after(self, decision: Decision, extent_of: ExtentOf, planned: "Course | None" = None) -> "Course":
        """`planned` is the stage as its new settings would run it from the start, for `accept_changes`."""
        index, row = decision.until or (decision.epoch, decision.row)
        at, epochs = index - self.epochs[0].index, list(self.epochs)
        epochs += epochs[-1:] * (at + 2 - len(epochs)) * self.repeats
        course = self._with(epochs) if len(epochs) > len(self.epochs) else self
        epoch, epochs = course.epochs[at], list(course.epochs)
        if planned is not None:
            return course._accepting(at, decision.row, planned, extent_of)
        if decision.kind == "set_mix":
            mixing = self.stage.with_mix(decision.mix or {})
            course = replace(course, mixing=mixing, since=epoch.tokens_at(decision.row))
            return course._remixed(at, decision.row, [each.segments.rows for each in epochs[at:]], extent_of)
        if decision.kind == "skip":
            epochs[at] = replace(epoch, gaps=epoch.gaps.added(decision.row, decision.rows))
            return course._with(epochs)
        epochs[at] = _cut(epoch, row)
        if decision.kind == "cool_down":  # A ramp is no longer cut into slices that the config gives.
            course = replace(course, cools_down=True, is_remixed=self.is_remixed or self.stage.is_ramped)
        if decision.kind != "end_epoch":
            epochs[at + 1 :] = [] if self.repeats else [_cut(each, 0) for each in epochs[at + 1 :]]
            course = replace(course, repeats=False, ended=True)
        return course._with(epochs)

    def _accepting(self, at: int, row: int, planned: "Course", extent_of: ExtentOf) -> "Course":
        old, new, epoch = self.stage, planned.stage, self.epochs[at]
        fresh = [*planned.epochs, *[planned.epochs[-1]] * (at + 2 - len(planned.epochs)) * planned.repeats]
        course = replace(self, stage=new, owed=planned.owed, repeats=planned.repeats and not self.ended)
        epochs = [replace(each, stage=new) for each in self.epochs[: at + 1]]
        if self.ended:
            epochs += [replace(each, stage=new) for each in self.epochs[at + 1 :] if each.rows]  # Cooling.
            return course._with([*epochs, *(_cut(each, 0) for each in fresh[len(epochs) :])])
        if new.weights != old.weights or self.mixing is old:
            course = replace(course, mixing=new, since=0)
        start, size = int(epoch.gaps.laid(row)), fresh[at].segments.rows
        same = (new.weights, new.tokens_per_epoch) == (old.weights, old.tokens_per_epoch)
        if same or (row == epoch.rows and row and at + 1 < len(fresh)):  # An epoch that is over stays so.
            size = epoch.segments.rows
        else:
            if new.tokens_per_epoch is None:  # What is left of its pass over its own text.
                own = fresh[at].draws[0].rows
                size = start + round(size * (own - epoch.segments.counts_before(start)[0]) / max(1, own))
            epochs[at] = replace(epochs[at], full_rows=max(start, size, fresh[at].full_rows))
        course = course._with([*epochs, *fresh[at + 1 :]])
        as_configured = course.mixing is new and not any(each.extent.max_passes for each in fresh[0].draws)
        if as_configured and same and not new.is_ramped:
            return course
        sizes = [max(start, size), *(each.segments.rows for each in fresh[at + 1 :])]
        return course._remixed(at, row, sizes, extent_of)

    def _remixed(self, at: int, row: int, sizes: list[int], extent_of: ExtentOf) -> "Course":
        """From that row on, the epochs have `sizes` rows in all, in the shares of `mixing`."""
        mixing, epochs = self.mixing, list(self.epochs)
        first, lengths = epochs[at], [each.seq_len for each in epochs[at:]]
        start = int(first.gaps.laid(row))
        left = [sizes[0] - start, *sizes[1:]]
        tokens = first.tokens_at(row) - self.since + running_total(np.multiply(left, lengths))
        asked = [
            rows_asked(mixing, rows, *span) if rows else np.zeros((1, len(mixing.drawn)))
            for rows, span in zip(left, pairwise(tokens / max(1, tokens[-1])), strict=True)
        ]
        names = list(dict.fromkeys([*first.drawn, *mixing.drawn]))
        columns = [names.index(name) for name in mixing.drawn]
        streams = [[Stream(name, name != mixing.name, length) for name in names] for length in lengths]
        extents = [[extent_of(each[column]) for column in columns] for each in streams]
        caps, capped = Caps(), []
        if any(each.max_passes for each in extents[0]):
            caps = self.caps_after(at)
            behind = zip(first.draws, first.segments.counts_before(start), strict=True)
            caps.take(replace(draw, rows=rows) for draw, rows in behind)
            capped = cap(asked, extents, caps.passes_left(extents[0]), refill=True)
        owed = np.zeros(len(columns))
        for number, (rows, its_streams, its_extents) in enumerate(zip(asked, streams, extents, strict=True)):
            if (counts := whole_rows(rows, owed, caps.limits(its_extents, rows))) is None:
                raise exhausted([each.corpus for each in its_extents if each.max_passes])
            table = np.zeros((len(counts), len(names)), np.int64)
            table[:, columns] = counts
            totals = table.sum(axis=0).tolist()
            draws = tuple(map(Draw, its_streams, map(extent_of, its_streams), totals, totals))
            caps.take(draws)
            epochs[at + number] = _spliced(epochs[at + number], 0 if number else start, table, draws)
        return replace(self, capped=capped, is_remixed=True)._with(epochs)

    def _with(self, epochs: list[Epoch]) -> "Course":
        """These epochs, each told its place among the others."""
        first, tokens = self.epochs[0].index, 0
        last = max((number for number, each in enumerate(epochs) if each.rows), default=0)
        for number, each in enumerate(epochs):
            place = first + number, tokens, number >= last and not self.repeats
            if (each.index, each.tokens_before, each.ends_stage) != place:
                epochs[number] = replace(each, index=place[0], tokens_before=tokens, ends_stage=place[2])
            tokens += each.segments.rows * each.seq_len
        return replace(self, epochs=epochs)


def _cut(epoch: Epoch, row: int) -> Epoch:
    nothing = tuple(replace(draw, rows=0, planned=0) for draw in epoch.draws)
    return _spliced(epoch, int(epoch.gaps.laid(row)), np.zeros((1, len(nothing)), np.int64), nothing)


def _spliced(epoch: Epoch, start: int, counts: Ints, draws: tuple[Draw, ...]) -> Epoch:
    """The epoch's first `start` rows, skipped ones included, and then those of `draws`."""
    if not start:
        return replace(epoch, draws=draws, segments=Segments(counts), gaps=Gaps.none())
    segments = epoch.segments.spliced(start, counts)
    planned = [draw.planned for draw in epoch.draws] + [0] * (len(draws) - len(epoch.draws))
    draws = tuple(
        Draw(draw.stream, draw.extent, rows, before)
        for draw, rows, before in zip(draws, segments.totals, planned, strict=True)
    )
    return replace(epoch, draws=draws, segments=segments)
