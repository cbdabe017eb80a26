"""One stage's epochs, as configured and then as each decision leaves them. No row behind a decision moves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import numpy as np

from lm_datamodules.decisions import Decision
from lm_datamodules.errors import ConfigError
from lm_datamodules.ragged import Floats
from lm_datamodules.sampling.allocation import Allocations, Allocator, LayoutOf, rows_wanted
from lm_datamodules.sampling.caps import Caps
from lm_datamodules.sampling.epoch import Allocation, Epoch, EpochShape
from lm_datamodules.sampling.mixing import SkippedRows
from lm_datamodules.sampling.passes import DrawKey
from lm_datamodules.sampling.ramps import check_ramp_length, rows_asked, shares_at
from lm_datamodules.sampling.rules import SamplingRules
from lm_datamodules.settings import StageSettings


@dataclass(frozen=True)
class StageSchedule:
    """Epochs are numbered from the stage's first here, and `EpochShape.index` from the run's.

    Attributes:
        stage: The settings as configured.
        mixing: The settings whose shares are in force. Their ramps start at token `since` of the stage.
        names: The corpora that it mixes at any time.
        shares: Each corpus's mean share, as configured.
        notes: A sentence for each of those that is not served.
        caps: What was left under the caps when the stage began.
        carried: The fractions of a row that were owed at `carried_at`, an epoch and the rows before it there.
            None under the rules of a run that drops them at a decision.
        owed: The fractions of a row that the stage, as configured, carries over to later ones.
        capped: The corpora whose shares a cap holds down.
        repeats: Whether the last epoch repeats for ever. No decision is then in that one.
        has_own_mix: Whether `mixing` is that of a `set_mix`, and not the config's.
        is_remixed: Whether any decision has changed its rows' shares.
        ended: Whether a decision has set the stage's end.
        cools_down: Whether that end came some steps after the decision, for the learning rate to fall.
    """

    stage: StageSettings
    mixing: StageSettings
    epochs: tuple[EpochShape, ...]
    allocations: Allocations
    layout_of: LayoutOf
    names: tuple[str, ...]
    shares: dict[str, float]
    notes: list[str]
    caps: Caps
    owed: dict[str, float]
    capped: list[str]
    repeats: bool
    carried: dict[str, float] | None
    carried_at: tuple[int, int] = (0, 0)
    since: int = 0
    has_own_mix: bool = False
    is_remixed: bool = False
    ended: bool = False
    cools_down: bool = False

    @classmethod
    def as_configured(
        cls,
        stage: StageSettings,
        repeats: bool,
        previous: "StageSchedule | None",
        layout_of: LayoutOf,
        rules: SamplingRules,
    ) -> "StageSchedule":
        first_corpus = stage.drawn[0]
        layouts = {
            length: layout_of(DrawKey(first_corpus, first_corpus != stage.name, length))
            for length in dict.fromkeys(stage.seq_lens)
        }
        if repeats and layouts[stage.seq_lens[0]].max_passes is not None:
            raise ConfigError("it repeats until it is stopped, so `max_passes` can't hold. Set `epochs`.")
        rounds_each_epoch = stage.has_source and not (stage.is_ramped or rules.carry_remainders)
        wanted = rows_wanted(stage, [layouts[length].windows for length in stage.seq_lens], rounds_each_epoch)
        shares = _mean_shares(stage, wanted)  # Before a cap changes them.
        caps = previous.caps_after() if previous else Caps()
        carried = previous.owed if previous else {}
        allocator = Allocator(
            stage,
            stage.drawn,
            stage.seq_lens,
            wanted.__getitem__,
            layout_of,
            caps.copy(),
            carried=carried,
            rounds_each_epoch=rounds_each_epoch,
            may_shrink=stage.tokens_per_epoch is None,
        )
        allocations = tuple(map(allocator.__getitem__, range(len(wanted))))
        first = previous.epochs[-1].index + 1 if previous else 0
        epochs = tuple(_shapes(stage, allocations, first, repeats))
        if (stage.warmup_tokens or 0) > epochs[-1].tokens_after and not repeats:
            raise ConfigError(
                f"`warmup_tokens` is {stage.warmup_tokens:,}, but the stage has {epochs[-1].tokens_after:,} "
                "tokens, so it would never reach its `seq_len`. Shorten the warm-up, or lengthen the stage."
            )
        return cls(
            stage=stage,
            mixing=stage,
            epochs=epochs,
            allocations=Allocations(allocations),
            layout_of=layout_of,
            names=stage.drawn,
            shares=shares,
            notes=list(_notes(stage, shares, allocations, allocator.capped)),
            caps=caps,
            owed=allocator.carried,
            capped=allocator.capped,
            repeats=repeats,
            carried=carried if rules.carry_remainders else None,
        )

    def caps_after(self, epochs: int | None = None) -> Caps:
        caps = self.caps.copy()
        for allocation in self.allocations.first(len(self.epochs) if epochs is None else epochs):
            caps.take(allocation.draws)
        return caps

    def shares_at(self, epoch: Epoch, row: int) -> dict[str, float]:
        """The shares asked for at a row that no decision lies beyond."""
        time = (epoch.tokens_at(row) - self.since) / max(1, self.epochs[-1].tokens_after - self.since)
        shares = shares_at(self.mixing, np.array([min(1.0, max(0.0, time))]))[:, 0].tolist()
        return dict(zip(self.mixing.drawn, shares, strict=True))

    def after(self, decision: Decision) -> "StageSchedule":
        index, row = decision.until or (decision.epoch, decision.row)
        at = index - self.epochs[0].index
        stage = self.repeated_beyond(at)
        epoch = stage.epochs[at]
        if decision.kind == "set_mix":
            mixing = self.stage.with_mix(decision.mix or {})
            stage = replace(stage.carried_to(at, row), mixing=mixing, since=epoch.tokens_at(row))
            return replace(stage, has_own_mix=True).remixed(at, row)
        if decision.kind == "skip":
            epoch = replace(epoch, skipped=epoch.skipped.added(row, decision.rows))
            epochs = (*stage.epochs[:at], epoch, *stage.epochs[at + 1 :])
            # Only an epoch that is left with no row can move the stage's end.
            return replace(stage, epochs=epochs) if epoch.rows else stage.with_epochs(epochs)
        stage = stage._cut(at, row)
        if decision.kind == "end_epoch":
            return stage
        if decision.kind == "cool_down":  # The history can no longer slice a ramp as the config would.
            stage = replace(stage, cools_down=True, is_remixed=self.is_remixed or self.stage.is_ramped)
        later = () if self.repeats else stage.epochs[at + 1 :]
        return replace(stage, repeats=False, ended=True).emptied(stage.epochs[: at + 1], later)

    def carried_to(self, at: int, row: int) -> "StageSchedule":
        """With what the present shares have asked for up to this row of epoch `at`, and not been given."""
        if self.carried is None:
            return self
        owed = defaultdict(float, self.carried)
        first, start = self.carried_at
        end = self.epochs[at].size_before(row)
        for number in range(first, at + 1):
            stop = end if number == at else self.epochs[number].size
            asked = _rows_wanted_between(self.mixing, self.epochs, self.since, number, start, stop)
            for name, rows in zip(self.mixing.drawn, asked.cumsum(axis=0)[-1].tolist(), strict=True):
                owed[name] += rows
            draws, segments = self.allocations[number]
            served = np.subtract(segments.counts_before(stop), segments.counts_before(start))
            for draw, rows in zip(draws, served.tolist(), strict=True):
                owed[draw.key.corpus] -= rows
            start = 0
        # More than a row is missing only where a cap has held a share down, and that isn't made up for.
        carried = {} if self.capped else {name: min(1.0, max(-1.0, rows)) for name, rows in owed.items()}
        return replace(self, carried=carried, carried_at=(at, end))

    def remixed(self, at: int, row: int) -> "StageSchedule":
        """From this row of epoch `at` on, the epochs keep their sizes and get the shares of `mixing`."""
        start = self.epochs[at].size_before(row)
        behind = self.allocations[at]
        names = tuple(dict.fromkeys([*(draw.key.corpus for draw in behind.draws), *self.mixing.drawn]))
        lengths = [epoch.seq_len for epoch in self.epochs[at:]]
        check_ramp_length(self.mixing, (self.epochs[-1].tokens_after - self.since) // min(lengths))
        caps = Caps()
        keys = (DrawKey(name, name != self.stage.name, lengths[0]) for name in self.mixing.drawn)
        if any(self.layout_of(key).max_passes for key in keys):
            caps = self.caps_after(at)
            caps.take(behind.cut(start).draws)
        wanted = partial(_rows_wanted_from, self.mixing, self.epochs, self.since, at, start)
        allocator = Allocator(self.mixing, names, lengths, wanted, self.layout_of, caps, carried=self.carried)
        settled = (*self.allocations.first(at), behind.spliced(start, allocator[0]))
        return replace(
            self,
            allocations=Allocations(settled, allocator, at),
            names=tuple(dict.fromkeys([*self.names, *names])),
            capped=allocator.capped,
            is_remixed=True,
        )

    def emptied(self, kept: Sequence[EpochShape], later: Sequence[EpochShape]) -> "StageSchedule":
        """With the `kept` epochs as they are, and then the `later` ones without any row."""
        empty = [replace(epoch, size=0, skipped=SkippedRows.none()) for epoch in later]
        allocator = None
        if later:
            lengths = [epoch.seq_len for epoch in later]
            nothing = partial(_no_rows, self.mixing)
            allocator = Allocator(self.mixing, self.mixing.drawn, lengths, nothing, self.layout_of, Caps())
        allocations = Allocations(self.allocations.first(len(kept)), allocator, len(kept))
        return replace(self, allocations=allocations).with_epochs([*kept, *empty])

    def repeated_beyond(self, at: int) -> "StageSchedule":
        """If it repeats: with an epoch of its own for `at`, and one after that which goes on repeating."""
        count = len(self.epochs)
        if not self.repeats or at + 2 <= count:
            return self
        settled = self.allocations.first(count)
        more = at + 2 - count
        longer = replace(self, allocations=Allocations(settled + settled[-1:] * more))
        return longer.with_epochs(self.epochs + self.epochs[-1:] * more)

    def with_epochs(self, epochs: Sequence[EpochShape]) -> "StageSchedule":
        """These epochs, each told its place among the others."""
        first = self.epochs[0].index
        last = max((number for number, epoch in enumerate(epochs) if epoch.rows), default=0)
        placed = []
        tokens = 0
        for number, epoch in enumerate(epochs):
            ends = number >= last and not self.repeats
            if (epoch.index, epoch.tokens_before, epoch.ends_stage) != (first + number, tokens, ends):
                epoch = replace(epoch, index=first + number, tokens_before=tokens, ends_stage=ends)
            placed.append(epoch)
            tokens = epoch.tokens_after
        return replace(self, epochs=tuple(placed))

    def _cut(self, at: int, row: int) -> "StageSchedule":
        """With epoch `at` ending at this row."""
        epoch = replace(self.epochs[at], size=self.epochs[at].size_before(row))
        settled = (*self.allocations.first(at), self.allocations[at].cut(epoch.size))
        allocations = self.allocations.starting_with(settled)
        epochs = (*self.epochs[:at], epoch, *self.epochs[at + 1 :])
        return replace(self, allocations=allocations).with_epochs(epochs)


def _shapes(
    stage: StageSettings, allocations: Sequence[Allocation], first: int, repeats: bool
) -> Iterator[EpochShape]:
    tokens = 0
    nothing_skipped = SkippedRows.none()
    for number, (length, allocation) in enumerate(zip(stage.seq_lens, allocations, strict=True)):
        size = allocation.segments.rows
        ends = number + 1 == len(allocations) and not repeats
        yield EpochShape(first + number, stage, ends, length, size, tokens, size, nothing_skipped)
        tokens += size * length


def _rows_wanted_from(
    mixing: StageSettings, epochs: Sequence[EpochShape], since: int, at: int, start: int, number: int
) -> Floats:
    """What the shares ask for in the `number`-th epoch from `at` on. The first counts from row `start`."""
    stop = epochs[at + number].size
    return _rows_wanted_between(mixing, epochs, since, at + number, 0 if number else start, stop)


def _rows_wanted_between(
    mixing: StageSettings, epochs: Sequence[EpochShape], since: int, at: int, start: int, stop: int
) -> Floats:
    if start == stop:
        return _no_rows(mixing, at)
    epoch = epochs[at]
    ramp_tokens = max(1, epochs[-1].tokens_after - since)
    begins, ends = (epoch.tokens_before + row * epoch.seq_len - since for row in (start, stop))
    return rows_asked(mixing, stop - start, begins / ramp_tokens, ends / ramp_tokens)


def _no_rows(mixing: StageSettings, number: int) -> Floats:
    return np.zeros((1, len(mixing.drawn)))


def _mean_shares(stage: StageSettings, wanted: list[Floats]) -> dict[str, float]:
    if not stage.is_ramped:
        weights = [weight for (weight,) in stage.weights.values()]
        if stage.has_source:
            weights.insert(0, 1 - sum(weights, Fraction(0)))
        total = sum(weights)
        return {name: float(weight / total) for name, weight in zip(stage.drawn, weights, strict=True)}
    by_epoch = [rows.sum(axis=0) * length for rows, length in zip(wanted, stage.seq_lens, strict=True)]
    tokens = np.sum(by_epoch, axis=0)
    return dict(zip(stage.drawn, (tokens / tokens.sum()).round(9).tolist(), strict=True))


def _notes(
    stage: StageSettings, shares: dict[str, float], allocations: Sequence[Allocation], capped: Iterable[str]
) -> Iterator[str]:
    by_corpus = list(zip(*(allocation.draws for allocation in allocations), strict=True))
    tokens = [sum(draw.rows * draw.key.seq_len for draw in draws) for draws in by_corpus]
    total = sum(tokens)
    for (name, share), served, draws in zip(shares.items(), tokens, by_corpus, strict=True):
        figures = f"{stage.label}: '{name}' gets a share of {served / total:.3g}, not the {share:.3g} asked"
        if draws[0].layout.corpus in capped:
            most = float(draws[0].layout.max_passes or 0)
            yield f"{figures}, to stay within its `max_passes` of {most:g}. The others grow to match."
        elif not served:
            yield f"{figures}: the stage is too short to give it a row. Raise its weight."
