"""Which text fills which row: every epoch's draws, laid onto the passes over their corpora.

Epochs are laid out in turn, and only as far as someone asks. A decision keeps those before it.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from lm_datamodules.ragged import Ints
from lm_datamodules.sampling.epoch import Draw
from lm_datamodules.sampling.mixing import Segments, SkippedRows
from lm_datamodules.sampling.packing import PackedRows
from lm_datamodules.sampling.passes import (
    CorpusCursor,
    DrawKey,
    PassSlice,
    WindowLayout,
    chunk_for,
    one_length,
)
from lm_datamodules.sampling.repacking import PackedCursor
from lm_datamodules.sampling.rules import SamplingRules
from lm_datamodules.sampling.schedule import Schedule
from lm_datamodules.sampling.sweeps import NO_END, Forecast, Outlook, Stretch, with_forecast

# An epoch's rows of a corpus count as poorly shuffled if they come from fewer stretches than this, and each
# has more rows than this.
_FEW = 16

AnyCursor = CorpusCursor | PackedCursor


@dataclass(frozen=True)
class CorpusSlices:
    """What an epoch reads from one position, for its draws `numbers`. Those take the rows in turn."""

    numbers: list[int]
    slices: list[PassSlice]

    def places(self, ranks: Ints) -> Ints:
        if len(self.slices) == 1:
            return self.slices[0].places(ranks)
        places = np.empty_like(ranks)
        start = 0
        for piece in self.slices:
            if (chosen := (ranks >= start) & (ranks < start + piece.rows)).any():
                places[chosen] = piece.places(ranks[chosen] - start)
            start += piece.rows
        return places


@dataclass(frozen=True)
class EpochOrder:
    segments: Segments
    skipped: SkippedRows
    reads: Sequence[CorpusSlices]

    def __call__(self, rows: Ints) -> tuple[Ints, Ints]:
        """For each row: the number of its draw, and the place in that draw's text where it starts."""
        rows = self.skipped.with_skipped(rows)
        numbers, ranks = self.segments.locate(rows)
        places = np.empty_like(rows)
        for read in self.reads:
            if len(read.numbers) == 1:
                chosen = np.flatnonzero(numbers == read.numbers[0])
            else:  # Several names of one corpus.
                chosen = np.flatnonzero(np.isin(numbers, read.numbers))
                ranks[chosen] = sum(
                    self.segments.rows_before(rows[chosen], np.full_like(chosen, number))
                    for number in read.numbers
                )
            if chosen.size:
                places[chosen] = read.places(ranks[chosen])
        return numbers, places

    def repacked(self, number: int) -> PackedRows | None:
        """The rows that a draw reads besides those of its packing table."""
        return next((read.slices[0].repacked for read in self.reads if number in read.numbers), None)


@dataclass(frozen=True)
class OrderRecord:
    """What keeps the first `begun` epochs' batches as they are, whatever is planned after them.

    Attributes:
        chunks: A pass's chunk size depends on the row lengths to come, so it is recorded: by the epoch that
            opens the pass, its corpus, and the rows wanted then.
        open_ended: The epochs that were laid out with no count of rows in mind, as their stage steers itself.
        forecasts: How much of an ordered corpus was still to be read, each time that changed. By the first
            draw on its position.
    """

    rules: SamplingRules = field(default_factory=SamplingRules)
    begun: int = 0
    chunks: Mapping[tuple[int, str, int], int] = field(default_factory=dict)
    open_ended: frozenset[int] = frozenset()
    forecasts: Mapping[DrawKey, tuple[Forecast, ...]] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "rules": asdict(self.rules),
            "begun": self.begun,
            "chunks": sorted([*key, size] for key, size in self.chunks.items()),
            "open_ended": sorted(self.open_ended),
            "forecasts": [
                [*key, forecast.rank, list(map(list, forecast.stretches))]
                for key in sorted(self.forecasts)
                for forecast in self.forecasts[key]
            ],
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "OrderRecord":
        chunks = {(epoch, name, rows): size for epoch, name, rows, size in saved["chunks"]}
        forecasts: dict[DrawKey, tuple[Forecast, ...]] = defaultdict(tuple)
        for *key, rank, stretches in saved["forecasts"]:
            forecasts[DrawKey(*key)] += (Forecast(rank, tuple(map(Stretch._make, stretches))),)
        rules = SamplingRules(**saved["rules"])
        return cls(rules, saved["begun"], chunks, frozenset(saved["open_ended"]), dict(forecasts))


class _LaidOut(NamedTuple):
    """What an epoch reads from each position, and where all positions stand after it."""

    reads: dict[Hashable, CorpusSlices]
    cursors: dict[Hashable, AnyCursor]
    outlooks: dict[Hashable, tuple[DrawKey, int]]  # The key of its forecasts, and the rows that it has given.


class Order:
    """`lengths` holds the row lengths at which each corpus may be drawn."""

    def __init__(
        self,
        schedule: Schedule,
        seed: int,
        lengths: Mapping[str, set[int]],
        record: OrderRecord,
        laid_out: Sequence[_LaidOut] = (),
    ) -> None:
        self._schedule = schedule
        self._seed = seed
        self._lengths = lengths
        self._record = record
        self._chunks = dict(record.chunks)
        self._laid_out = list(laid_out)

    def after(self, schedule: Schedule, lengths: Mapping[str, set[int]], epoch: int, begun: int) -> "Order":
        """For the schedule after a decision in `epoch`. Those from `begun` on choose their chunks anew."""
        record = self.record(begun)
        return Order(schedule, self._seed, lengths, record, self._laid_out[:epoch])

    def looking_ahead(self, epoch: int, row: int, stop: int | None) -> "Order":
        """From this row on, ordered corpora share out among their bins what the schedule still draws.

        `stop` is the number of rows after which an endless stage is stopped, if that is known.
        """
        if not self._record.rules.even_bins:
            return self
        forecasts = dict(self._record.forecasts)
        for key, forecast in self._forecasts(epoch, row, stop).items():
            forecasts[key] = with_forecast(forecasts.get(key, ()), forecast)
        record = replace(self._record, chunks=self._chunks_before(self._record.begun), forecasts=forecasts)
        return Order(self._schedule, self._seed, self._lengths, record, self._laid_out[:epoch])

    def __getitem__(self, index: int) -> EpochOrder:
        epoch = self._schedule[index]
        if not self._schedule.endless:
            return EpochOrder(epoch.segments, epoch.skipped, list(self._lay_out(index).reads.values()))
        slices = self.endless_slices(epoch.tokens_before // epoch.seq_len, epoch.size)
        return EpochOrder(epoch.segments, epoch.skipped, [CorpusSlices([0], slices)])

    def endless_slices(self, first: int, rows: int) -> list[PassSlice]:
        """So many rows of an endless stage, from its row `first` on."""
        (draw,) = self._schedule[0].draws
        if forecasts := self._record.forecasts.get(draw.key):
            cursor = CorpusCursor(self._seed)
            cursor.draw(draw.key, draw.layout, first, one_length, outlook=Outlook(forecasts, 0))
            return cursor.draw(draw.key, draw.layout, rows, one_length, outlook=Outlook(forecasts, first))
        # At one length, a slice runs on through any number of passes.
        every = (self._lay_out(number).reads for number in range(len(self._schedule.epochs)))
        piece = next(read.slices[0] for reads in every for read in reads.values())
        return [replace(piece, first=first, rows=rows)]

    def record(self, begun: int) -> OrderRecord:
        epochs = self._schedule.epochs
        if begun and epochs:
            self._lay_out(min(begun, len(epochs)) - 1)
        open_ended = {index for index in self._record.open_ended if index < begun}
        open_ended |= {
            epoch.index for epoch in epochs[self._record.begun : begun] if epoch.stage.steers_itself
        }
        chunks = self._chunks_before(begun)
        return replace(self._record, begun=begun, chunks=chunks, open_ended=frozenset(open_ended))

    def cut_short(self, until: int | None = None) -> list[str]:
        """The corpora that start a new pass with text unread by that epoch, or by the run's end.

        That takes several row lengths, and chunks that were chosen for others.
        """
        count = len(self._schedule.epochs)
        if not count or all(len(lengths) == 1 for lengths in self._lengths.values()):
            return []
        cursors = self._lay_out(count - 1 if until is None else min(until, count - 1)).cursors.values()
        return [cursor.cut_short for cursor in cursors if cursor.cut_short]

    @cached_property
    def notes(self) -> list[str]:
        """A sentence for each corpus that is poorly shuffled, or whose bins are blurred."""
        by_position: dict[Hashable, dict[int, list[PassSlice]]] = defaultdict(dict)
        for index in range(len(self._schedule.epochs)):
            for position, read in self._lay_out(index).reads.items():
                by_position[position][index] = read.slices
        notes: list[str] = []
        for by_epoch in by_position.values():
            layout = next(iter(by_epoch.values()))[0].layout
            if layout.shuffle:
                notes += _notes_on_stretches(layout, by_epoch)
            if layout.bins:
                notes += _notes_on_bins(layout, by_epoch)
        return notes

    def position_of(self, draw: Draw) -> Hashable:
        """Draws with the same one go on from each other."""
        rules = self._record.rules
        if not rules.one_position:
            return draw.key
        return (draw.layout.corpus, "packed") if self._repacks(draw) else draw.layout.position

    def _repacks(self, draw: Draw) -> bool:
        return draw.layout.table is not None and self._record.rules.one_packed_position

    def _chunks_before(self, epoch: int) -> dict[tuple[int, str, int], int]:
        return {key: size for key, size in self._chunks.items() if key[0] < epoch}

    def _forecasts(self, epoch: int, row: int, stop: int | None) -> dict[DrawKey, Forecast]:
        """For each ordered position, as the schedule has it at this row."""
        schedule = self._schedule
        if schedule.endless:
            (draw,) = schedule[0].draws
            shape = schedule.shape(epoch)
            stretch = Stretch(NO_END if stop is None else stop, draw.layout.step, draw.layout.windows)
            forecast = Forecast(0, (stretch,)).from_rank(shape.tokens_at(row) // shape.seq_len)
            return {draw.key: forecast} if draw.layout.bins else {}

        keys: dict[Hashable, DrawKey] = {}
        stretches: dict[DrawKey, list[Stretch]] = defaultdict(list)
        behind = Counter[DrawKey]()
        for index in range(len(schedule.epochs)):
            for position, (numbers, draw) in self._draws_by_position(index).items():
                if not (draw.layout.bins and draw.rows):
                    continue
                key = keys.setdefault(position, draw.key)
                _append(stretches[key], draw)
                if index < epoch:
                    behind[key] += draw.rows
                elif index == epoch:
                    counts = schedule[index].segments.counts_before(schedule[index].size_before(row))
                    behind[key] += sum(counts[number] for number in numbers)
        return {key: Forecast(0, tuple(every)).from_rank(behind[key]) for key, every in stretches.items()}

    def _lay_out(self, index: int) -> _LaidOut:
        while len(self._laid_out) <= index:
            self._laid_out.append(self._lay_out_next())
        return self._laid_out[index]

    def _lay_out_next(self) -> _LaidOut:
        index = len(self._laid_out)
        cursors = dict(self._laid_out[-1].cursors) if index else {}
        outlooks = dict(self._laid_out[-1].outlooks) if index else {}
        reads = {}
        for position, (numbers, draw) in self._draws_by_position(index).items():
            new = PackedCursor if self._repacks(draw) else CorpusCursor
            cursor = cursors[position].copy() if position in cursors else new(self._seed)
            choose = partial(self._choose_chunk, index, position, draw)
            key, rank = outlooks.get(position, (draw.key, 0))
            outlook = Outlook(self._record.forecasts[key], rank) if key in self._record.forecasts else None
            if slices := cursor.draw(draw.key, draw.layout, draw.rows, choose, draw.planned, outlook):
                reads[position] = CorpusSlices(numbers, slices)
                outlooks[position] = key, rank + draw.rows
            cursors[position] = cursor
        return _LaidOut(reads, cursors, outlooks)

    def _draws_by_position(self, index: int) -> dict[Hashable, tuple[list[int], Draw]]:
        """An epoch's draws on each position as one, with the numbers of those that have rows."""
        epoch = self._schedule[index]
        groups: dict[Hashable, dict[int, Draw]] = defaultdict(dict)
        for number, draw in enumerate(epoch.draws):
            groups[self.position_of(draw)][number] = draw
        record = self._record
        is_open_ended = index in record.open_ended if index < record.begun else epoch.stage.steers_itself
        merged = {}
        for position, group in groups.items():
            draws = list(group.values())
            rows = sum(draw.rows for draw in draws)
            planned = sum(draw.planned for draw in draws)
            if rows or planned:
                first = next((draw for draw in draws if draw.planned), draws[0])
                numbers = [number for number, draw in group.items() if draw.rows]
                merged[position] = (
                    numbers,
                    Draw(first.key, first.layout, rows, 0 if is_open_ended else planned),
                )
        return merged

    def _later_draws(self, index: int, position: Hashable, layout: WindowLayout) -> Iterator[Draw]:
        """None are needed where the corpus has one length, since there is then no chunk to choose."""
        if len(self._lengths[layout.corpus]) > 1:
            for later in range(index + 1, len(self._schedule.epochs)):
                if found := self._draws_by_position(later).get(position):
                    yield found[1]

    def _choose_chunk(self, index: int, position: Hashable, draw: Draw, rows: int) -> int | None:
        """The chunk size for a pass of which `draw` takes `rows`, and the later draws the rest."""
        layout = draw.layout
        key = index, draw.key.corpus, rows
        later_draws = self._later_draws(index, position, layout)
        if not rows:  # How far the pass will reach isn't known, so it has to fit every length to come.
            if key not in self._chunks:
                steps = dict.fromkeys((each.layout.step for each in (draw, *later_draws)), 0)
                self._chunks[key] = chunk_for(steps, layout.size, None) if len(steps) > 1 else 0
            return self._chunks[key] or None
        if index < self._record.begun:
            return self._chunks.get(key)
        by_length = Counter({layout.step: rows})
        taken = rows * layout.step
        count: int | None = 1  # Of the draws, if the run ends within this pass and all are known.
        for later in later_draws:
            if taken >= (layout.windows * layout.step if len(by_length) == 1 else layout.size):
                count = None
                break
            by_length[later.layout.step] += later.rows
            taken += min(later.rows, later.planned) * later.layout.step
            count = count + 1 if count and later.planned else None
        if len(by_length) == 1:
            return None
        self._chunks[key] = chunk_for(by_length, layout.size, count)
        return self._chunks[key]


def _append(stretches: list[Stretch], draw: Draw) -> None:
    """Draws of one length make one stretch."""
    stop = draw.rows + (stretches[-1].stop if stretches else 0)
    stretch = Stretch(stop, draw.layout.step, draw.layout.windows)
    if stretches and stretches[-1][1:] == stretch[1:]:
        stretches.pop()
    stretches.append(stretch)


def _notes_on_stretches(layout: WindowLayout, by_epoch: dict[int, list[PassSlice]]) -> Iterator[str]:
    coarse = []
    for index, slices in by_epoch.items():
        stretches = sum(piece.stretches for piece in slices)
        rows = sum(piece.rows for piece in slices)
        if stretches < min(_FEW, rows / _FEW):
            coarse.append((stretches, index, rows))
    if coarse:
        stretches, index, rows = min(coarse)
        yield (
            f"In epoch {index}, the {rows:,} rows of '{layout.corpus}' come from about {stretches} "
            "stretch(es) of its text, since one pass has to fit all its row lengths without a repeat. Take "
            "lengths with a smaller common multiple, or longer epochs."
        )


def _notes_on_bins(layout: WindowLayout, by_epoch: dict[int, list[PassSlice]]) -> Iterator[str]:
    passes = (piece.of for slices in by_epoch.values() for piece in slices)
    chunk = max((each.chunk for each in passes if each.chunks), default=0)
    if chunk * (len(layout.bins) + 1) > layout.size:
        yield (
            f"To fit all its row lengths, '{layout.corpus}' is shuffled in stretches of {chunk:,} tokens. "
            "Those are longer than its bins, and blur their order. Lower `order_bins`, or take lengths with "
            "a smaller common multiple."
        )
