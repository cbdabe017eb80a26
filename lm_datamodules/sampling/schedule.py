"""How many rows each corpus gives each epoch. The seed, batch size and process count play no part here."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from lm_datamodules.errors import ConfigError, naming
from lm_datamodules.ragged import Floats
from lm_datamodules.sampling.allocation import ask, cap, exhausted, whole_rows
from lm_datamodules.sampling.mixing import Segments
from lm_datamodules.sampling.passes import Extent, Reading, Stream
from lm_datamodules.settings import StageSettings

# A stage whose share of a corpus is off by more than a row and by more than this fraction says so.
_NOTICEABLE = 0.02


@dataclass(frozen=True)
class Draw:
    """An epoch takes `rows` windows from `stream`."""

    stream: Stream
    extent: Extent
    rows: int


@dataclass(frozen=True)
class Epoch:
    """One epoch of a stage, with a draw for each of `stage.drawn`. `tokens_before` are the stage's."""

    index: int
    stage: StageSettings
    ends_stage: bool
    seq_len: int
    draws: tuple[Draw, ...]
    segments: Segments
    tokens_before: int

    @property
    def rows(self) -> int:
        return self.segments.rows

    def rows_by_corpus(self, start: int, stop: int) -> dict[str, int]:
        """How many of the rows from `start` to `stop` each corpus gives."""
        before = self.segments.counts_before(start) if start else [0] * len(self.draws)
        counts = zip(self.stage.drawn, before, self.segments.counts_before(stop), strict=True)
        return {name: end - begin for name, begin, end in counts}

    def row_length(self, row: int) -> int:
        """The length into which windows are cut in a step that starts at `row`."""
        lengths, tokens = self.stage.warmup_lengths, self.tokens_before + row * self.seq_len
        number = tokens * len(lengths) // (self.stage.warmup_tokens or 1)
        return lengths[number] if number < len(lengths) else self.seq_len


class Schedule:
    """Every epoch of a curriculum. With `endless`, the only stage's one epoch repeats for ever.

    Attributes:
        shares: Each stage's mean share of each corpus, as configured.
        notes: A sentence for each share that is not served as configured.
    """

    def __init__(
        self, stages: Sequence[StageSettings], extent_of: Callable[[Stream], Extent], endless: bool = False
    ) -> None:
        self.endless = endless
        self.epochs: list[Epoch] = []
        self.by_stage: dict[str, list[Epoch]] = {}
        self.shares: dict[str, dict[str, float]] = {}
        self.notes: list[str] = []
        self._owed: dict[str, float] = defaultdict(float)
        # Of the corpora with a cap, by position. They are read unshuffled, so no count depends on the order.
        self._readings: dict[str, dict[Hashable, Reading]] = defaultdict(lambda: defaultdict(Reading))
        for stage in stages:
            if stage.seq_lens:
                with naming(stage.label):
                    self._add(stage, extent_of)
        del self._readings

    def __contains__(self, index: int) -> bool:
        return index >= 0 and (self.endless or index < len(self.epochs))

    def __getitem__(self, index: int) -> Epoch:
        if index not in self:
            raise ConfigError(
                f"There is no epoch {index}: the curriculum has {len(self.epochs)}, numbered from 0. "
                "Raise a stage's `epochs` to train for longer."
            )
        if not self.endless:
            return self.epochs[index]
        first = self.epochs[0]
        return replace(first, index=index, tokens_before=index * first.rows * first.seq_len)

    def tokens_in(self, stage: str) -> int:
        last = self.by_stage[stage][-1]
        return last.tokens_before + last.rows * last.seq_len

    def _add(self, stage: StageSettings, extent_of: Callable[[Stream], Extent]) -> None:
        streams = [
            [Stream(name, name != stage.name, length) for name in stage.drawn] for length in stage.seq_lens
        ]
        extents = [list(map(extent_of, each)) for each in streams]
        if self.endless and extents[0][0].max_passes is not None:
            raise ConfigError("it repeats until it is stopped, so `max_passes` can't hold. Set `epochs`.")
        asked = ask(stage, [each[0].windows for each in extents])
        self.shares[stage.name] = _mean_shares(stage, asked)
        left = {each.corpus: self._rows_left(each) / each.windows for each in extents[0] if each.max_passes}
        # An epoch of one pass over the stage's own text keeps that, and gets shorter instead.
        one_pass = stage.tokens_per_epoch is None and left.get(extents[0][0].corpus, math.inf) >= len(extents)
        capped = cap(asked, extents, left, refill=not one_pass) if left else []
        carries = not stage.has_source or stage.is_ramped or bool(capped)
        owed = np.array([self._owed[name] * carries for name in stage.drawn])

        epochs, tokens = self.by_stage.setdefault(stage.name, []), 0
        for length, its_streams, its_extents, rows in zip(
            stage.seq_lens, streams, extents, asked, strict=True
        ):
            limits = self._limits(its_extents, rows)
            if (counts := whole_rows(rows, owed, limits)) is None:
                raise exhausted(list(left))
            own = min(its_extents[0].windows, math.inf if limits[0] is None else limits[0])
            if one_pass and counts[:, 0].sum() != own:
                counts[:, 0] = np.diff([0, *np.minimum(counts[:-1, 0].cumsum(), own), own])
                owed[0] = 0
            segments = Segments(counts)
            draws = tuple(map(Draw, its_streams, its_extents, segments.totals))
            for draw in (draw for draw in draws if draw.extent.max_passes):
                self._readings[draw.extent.corpus][draw.extent.position].draw(
                    draw.stream, draw.extent, draw.rows
                )
            ends_stage = len(epochs) + 1 == len(asked) and not self.endless
            epochs.append(Epoch(len(self.epochs), stage, ends_stage, length, draws, segments, tokens))
            self.epochs.append(epochs[-1])
            tokens += segments.rows * length
        if carries:
            self._owed.update(zip(stage.drawn, owed.clip(-1, 1).tolist(), strict=True))
        if (stage.warmup_tokens or 0) > tokens and not self.endless:
            raise ConfigError(
                f"`warmup_tokens` is {stage.warmup_tokens:,}, but the stage has {tokens:,} tokens, so it "
                "would never reach its `seq_len`. Shorten the warm-up, or lengthen the stage."
            )
        self.notes += self._notes(stage, capped)

    def _rows_left(self, extent: Extent) -> int:
        assert extent.max_passes is not None
        readings = self._readings[extent.corpus]
        own = readings[extent.position]
        elsewhere = sum(each.passes for each in readings.values() if each is not own)
        return own.rows_until(extent.max_passes - elsewhere, extent)

    def _limits(self, extents: Sequence[Extent], asked: Floats) -> list[int | None]:
        """The most rows of each draw in an epoch. Names of one corpus share what it has left."""
        wanted = asked.cumsum(axis=0)[-1].tolist()
        together = Counter[str]()
        for extent, rows in zip(extents, wanted, strict=True):
            together[extent.corpus] += rows
        return [
            int(self._rows_left(extent) * (rows and rows / together[extent.corpus]))
            if extent.max_passes
            else None
            for extent, rows in zip(extents, wanted, strict=True)
        ]

    def _notes(self, stage: StageSettings, capped: list[str]) -> Iterator[str]:
        epochs, total = self.by_stage[stage.name], self.tokens_in(stage.name)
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
