"""Which text fills which row: every epoch's draws, laid onto the passes over their corpora."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lm_datamodules.ragged import Ints
from lm_datamodules.sampling.epoch import Draw
from lm_datamodules.sampling.mixing import Gaps, Segments
from lm_datamodules.sampling.passes import Extent, Leg, Reading, chunk_for
from lm_datamodules.sampling.schedule import Schedule

LATEST_VERSION = 2

# An epoch's rows of a corpus count as poorly shuffled if they come from fewer stretches than this, and each
# has more rows than this.
_FEW = 16


@dataclass(frozen=True)
class Route:
    """The `legs` that an epoch reads from one position, for its draws `numbers`. They take rows in turn."""

    numbers: list[int]
    legs: list[Leg]

    def places(self, ranks: Ints) -> Ints:
        if len(self.legs) == 1:
            return self.legs[0].places(ranks)
        places, start = np.empty_like(ranks), 0
        for leg in self.legs:
            if (chosen := (ranks >= start) & (ranks < start + leg.rows)).any():
                places[chosen] = leg.places(ranks[chosen] - start)
            start += leg.rows
        return places


@dataclass(frozen=True)
class EpochOrder:
    segments: Segments
    gaps: Gaps
    routes: list[Route]

    def __call__(self, rows: Ints) -> tuple[Ints, Ints]:
        """For each row: the number of its draw, and the place in that draw's text where it starts."""
        rows = self.gaps.laid(rows)
        numbers, ranks = self.segments.locate(rows)
        places = np.empty_like(rows)
        for route in self.routes:
            if len(route.numbers) == 1:
                chosen = np.flatnonzero(numbers == route.numbers[0])
            else:
                chosen = np.flatnonzero(np.isin(numbers, route.numbers))
                before = (
                    self.segments.rows_before(rows[chosen], np.full_like(chosen, each))
                    for each in route.numbers
                )
                ranks[chosen] = sum(before)
            if chosen.size:
                places[chosen] = route.places(ranks[chosen])
        return numbers, places


class Order:
    """In version 1, each role and length of each name has a position of its own.

    A pass's chunk size depends on the stages to come, which may be edited at a resume. So the first `begun`
    epochs take theirs from `chunks`, as `record` gave them. Likewise `open_ended` lists those of them that
    were laid out with no count of rows in mind, because their stage steers itself.

    Attributes:
        cut_short: The corpora that start a new pass with text unread, as the recorded chunks fit a later
            length badly.
        notes: A sentence for each corpus whose rows come from few stretches of its text in some epoch,
            or whose bins are blurred or not all reached.
    """

    def __init__(
        self,
        schedule: Schedule,
        seed: int,
        version: int = LATEST_VERSION,
        begun: int = 0,
        chunks: Iterable[Sequence[Any]] = (),
        open_ended: Iterable[int] = (),
    ) -> None:
        self._open_ended = {*open_ended, *(e.index for e in schedule.epochs[begun:] if e.stage.steers_itself)}
        self.version, self._schedule, self._begun = version, schedule, begun
        self._chunks: dict[tuple[int, str, int], int] = {
            (epoch, name, rows): size for epoch, name, rows, size in chunks
        }
        self._routes: list[list[Route]] = [[] for _ in schedule.epochs]
        self.cut_short: list[str] = []
        self.notes: list[str] = []
        by_position: dict[Hashable, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for epoch in schedule.epochs:
            for number, draw in enumerate(epoch.draws):
                position = draw.stream if version == 1 else draw.extent.position
                by_position[position][epoch.index].append(number)
        for visits in by_position.values():
            self._lay_out(list(visits.items()), Reading(seed))

    def __getitem__(self, index: int) -> EpochOrder:
        epoch = self._schedule[index]
        if not self._schedule.endless:
            return EpochOrder(epoch.segments, epoch.gaps, self._routes[index])
        leg = next(route.legs[0] for routes in self._routes for route in routes if route.legs)
        leg = replace(leg, first=epoch.tokens_before // epoch.seq_len, rows=epoch.segments.rows)
        return EpochOrder(epoch.segments, epoch.gaps, [Route([0], [leg])])

    def record(self, begun: int) -> dict[str, Any]:
        """The arguments that give the first so many epochs again, as plain values."""
        chunks = sorted([*key, size] for key, size in self._chunks.items() if key[0] < begun)
        record = {"version": self.version, "begun": begun, "chunks": chunks}
        open_ended = sorted(index for index in self._open_ended if index < begun)
        return record | {"open_ended": open_ended} if open_ended else record

    def _lay_out(self, visits: list[tuple[int, list[int]]], reading: Reading) -> None:
        """`visits` are the epochs that draw on one position, each with the numbers of those draws."""
        draws, routes = [], []
        for index, numbers in visits:
            alike = [self._schedule.epochs[index].draws[number] for number in numbers]
            rows, planned = sum(each.rows for each in alike), sum(each.planned for each in alike)
            if rows or planned:
                first = next((each for each in alike if each.planned), alike[0])
                draws.append(replace(first, rows=rows, planned=0 if index in self._open_ended else planned))
                routes.append((index, [at for at, each in zip(numbers, alike, strict=True) if each.rows]))
        coarse, longest = [], 0
        for at, ((index, numbers), draw) in enumerate(zip(routes, draws, strict=True)):
            choose = partial(self._chunk, index, draws, at)
            if not (legs := reading.draw(draw.stream, draw.extent, draw.rows, choose, draw.planned)):
                continue
            self._routes[index].append(Route(numbers, legs))
            longest = max(longest, *(leg.of.chunk for leg in legs if leg.of.chunks), 0)
            stretches = sum(leg.stretches for leg in legs)
            if draw.extent.shuffle and stretches < min(_FEW, draw.rows / _FEW):
                coarse.append((stretches, index, draw.rows))
        if coarse:
            stretches, index, rows = min(coarse)
            self.notes.append(
                f"In epoch {index}, the {rows:,} rows of '{draws[0].extent.corpus}' come from about "
                f"{stretches} stretch(es) of its text, since one pass has to fit all its row lengths without "
                "a repeat. Take lengths with a smaller common multiple, or longer epochs."
            )
        if draws and draws[0].extent.bins:
            self.notes += self._notes_on_bins(draws[0].extent, reading, longest)
        if reading.cut_short:
            self.cut_short.append(draws[0].extent.corpus)

    def _notes_on_bins(self, extent: Extent, reading: Reading, chunk: int) -> Iterator[str]:
        count, name = len(extent.bins) + 1, extent.corpus
        reached = 1 + bisect_left(extent.bins, reading.passes * extent.size)
        if reached < count and not self._schedule.endless:
            yield (
                f"'{name}' is ordered, and the run reads {float(reading.passes):.0%} of a pass over it, so "
                f"it gets no further than bin {reached:,} of {count:,}. To train on all bins, draw more of "
                "it, or shorten it with `max_tokens`."
            )
        if chunk * count > extent.size:
            yield (
                f"To fit all its row lengths, '{name}' is shuffled in stretches of {chunk:,} tokens. Those "
                "are longer than its bins, and blur their order. Lower `order_bins`, or take lengths with a "
                "smaller common multiple."
            )

    def _chunk(self, epoch: int, draws: list[Draw], at: int, rows: int) -> int | None:
        """The chunk size for a pass of which `draws[at]` takes `rows`, and the later draws the rest."""
        extent, key = draws[at].extent, (epoch, draws[at].stream.corpus, rows)
        if not rows:  # How far the pass will reach isn't known, so it has to fit every length to come.
            steps = dict.fromkeys((each.extent.step for each in draws[at:]), 0)
            chunk = chunk_for(steps, extent.size, None) if len(steps) > 1 else 0
            return self._chunks.setdefault(key, chunk) or None
        if epoch < self._begun:
            return self._chunks.get(key)
        by_length, taken = Counter({extent.step: rows}), rows * extent.step
        count: int | None = len(draws) - at
        for later in range(at + 1, len(draws)):
            if taken >= (extent.windows * extent.step if len(by_length) == 1 else extent.size):
                count = None
                break
            by_length[draws[later].extent.step] += draws[later].rows
            taken += min(draws[later].rows, draws[later].planned) * draws[later].extent.step
            count = count if draws[later].planned else None
        if len(by_length) == 1:
            return None
        self._chunks[key] = chunk_for(by_length, extent.size, count)
        return self._chunks[key]
