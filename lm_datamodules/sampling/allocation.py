"""How many rows each corpus gives each segment of a stage: as asked, then capped, then made whole."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import pairwise

import numpy as np

from lm_datamodules.errors import ConfigError, list_some
from lm_datamodules.ragged import Floats, Ints, running_total
from lm_datamodules.sampling.caps import Caps
from lm_datamodules.sampling.epoch import Allocation, Draw
from lm_datamodules.sampling.mixing import Segments, apportion
from lm_datamodules.sampling.passes import DrawKey, WindowLayout
from lm_datamodules.sampling.ramps import check_ramp_length, own_share_until, rows_asked, times_of_own_text
from lm_datamodules.settings import StageSettings

LayoutOf = Callable[[DrawKey], WindowLayout]

_NO_LIMIT = 2**62


class Allocator:
    """Allocates the rows of consecutive epochs, for a stage as configured and after a new mix alike.

    Each epoch hands its fractions of a row on to the next, so they are allocated in turn. That happens on
    first use, and so a decision doesn't pay for epochs that the next decision will replace. Only under a cap
    are all allocated at once, since a cap that can't hold must be refused now.

    Args:
        mixing: The settings with the shares.
        names: The corpora that get a draw: those of `mixing`, and any that the stage has mixed before.
        lengths: Each epoch's row length.
        wanted: From an epoch's number to the (segments, `mixing.drawn`) rows that the shares ask for.
        layout_of: How a corpus is cut at a length.
        caps: What is left of the corpora. It is used up.
        carried: The fractions of a row that earlier stages owe each corpus.
        rounds_each_epoch: Leave those alone, unless a cap makes `wanted` fractional.
        may_shrink: An epoch is one pass over the stage's own text, so a cap on another corpus shortens it.

    Attributes:
        capped: The corpora whose shares a cap holds down.
    """

    def __init__(
        self,
        mixing: StageSettings,
        names: Sequence[str],
        lengths: Sequence[int],
        wanted: Callable[[int], Floats],
        layout_of: LayoutOf,
        caps: Caps,
        *,
        carried: Mapping[str, float] | None = None,
        rounds_each_epoch: bool = False,
        may_shrink: bool = False,
    ) -> None:
        self._mixed = mixing.drawn
        self._columns = [names.index(name) for name in mixing.drawn]
        self._lengths = lengths
        self._wanted = wanted
        self._caps = caps
        self._carried = dict(carried or {})
        self._done: list[Allocation] = []
        self._keys = {
            length: [DrawKey(name, name != mixing.name, length) for name in names]
            for length in dict.fromkeys(lengths)
        }
        self._layouts = {length: list(map(layout_of, keys)) for length, keys in self._keys.items()}

        first = self._mixed_layouts(0)
        passes_left = caps.passes_left(first)
        self._keeps_own_pass = may_shrink and passes_left.get(first[0].corpus, math.inf) >= len(lengths)
        self.capped = self._apply_caps(passes_left) if passes_left else []
        self._carries = bool(self.capped) or not rounds_each_epoch
        self._owed = np.array([self._carried.get(name, 0.0) * self._carries for name in mixing.drawn])
        if passes_left:
            self[len(lengths) - 1]

    def __getitem__(self, number: int) -> Allocation:
        while len(self._done) <= number:
            self._done.append(self._allocate(len(self._done)))
        return self._done[number]

    @property
    def carried(self) -> dict[str, float]:
        """What is owed to each corpus after the epochs so far."""
        owed = zip(self._mixed, self._owed.clip(-1, 1).tolist(), strict=True)
        return self._carried | dict(owed) if self._carries else self._carried

    def _allocate(self, number: int) -> Allocation:
        layouts = self._mixed_layouts(number)
        wanted = self._wanted(number)
        limits = self._caps.limits(layouts, wanted)
        counts = whole_rows(wanted, self._owed, limits)
        if counts is None:
            raise exhausted(list(dict.fromkeys(layout.corpus for layout in layouts if layout.max_passes)))
        own = min(layouts[0].windows, math.inf if limits[0] is None else limits[0])
        if self._keeps_own_pass and counts[:, 0].sum() != own:
            counts[:, 0] = np.diff([0, *np.minimum(counts[:-1, 0].cumsum(), own), own])
            self._owed[0] = 0
        length = self._lengths[number]
        table = np.zeros((len(counts), len(self._keys[length])), np.int64)
        table[:, self._columns] = counts
        segments = Segments(table)
        totals = segments.totals
        draws = tuple(map(Draw, self._keys[length], self._layouts[length], totals, totals))
        self._caps.take(draws)
        return Allocation(draws, segments)

    def _apply_caps(self, passes_left: Mapping[str, float]) -> list[str]:
        numbers = range(len(self._lengths))
        wanted = list(map(self._wanted, numbers))
        self._wanted = wanted.__getitem__
        return cap(wanted, list(map(self._mixed_layouts, numbers)), passes_left, not self._keeps_own_pass)

    def _mixed_layouts(self, number: int) -> list[WindowLayout]:
        layouts = self._layouts[self._lengths[number]]
        return [layouts[column] for column in self._columns]


@dataclass(frozen=True)
class Allocations:
    """A stage's: the `settled` ones, and after them those of `later`, whose first epoch is `later_from`."""

    settled: tuple[Allocation, ...]
    later: Allocator | None = None
    later_from: int = 0

    def __getitem__(self, number: int) -> Allocation:
        if number < len(self.settled) or self.later is None:
            return self.settled[number]
        return self.later[number - self.later_from]

    def first(self, count: int) -> tuple[Allocation, ...]:
        return self.settled[:count] + tuple(map(self.__getitem__, range(len(self.settled), count)))

    def starting_with(self, first: tuple[Allocation, ...]) -> "Allocations":
        return Allocations(first + self.settled[len(first) :], self.later, self.later_from)


def rows_wanted(stage: StageSettings, own_windows: Sequence[int], rounds_each_epoch: bool) -> list[Floats]:
    """For each epoch, the (segments, corpora) rows that the shares ask for. They need not be whole."""
    if stage.has_source and not stage.is_ramped:
        counts = cache(lambda length, windows: _fixed_counts(stage, length, windows, rounds_each_epoch))
        return [np.array([row], np.float64) for row in map(counts, stage.seq_lens, own_windows)]
    lengths = np.array(stage.seq_lens)
    rows = np.array(own_windows) if stage.tokens_per_epoch is None else stage.tokens_per_epoch // lengths
    tokens = running_total(rows * lengths)
    times = tokens / tokens[-1]
    if stage.tokens_per_epoch is None:
        # An epoch is a pass over the stage's own text, so it is longer where more is mixed in.
        times = times_of_own_text(stage, times)
        rows = np.rint(rows * np.diff(times) / np.diff(own_share_until(stage, times))).astype(np.int64)
    check_ramp_length(stage, int(rows.sum()))
    if not stage.is_ramped:  # Time plays no part, so epochs of one size ask for the same.
        by_size = {count: rows_asked(stage, count, 0, 1) for count in set(rows.tolist())}
        return [by_size[count].copy() for count in rows.tolist()]
    return [
        rows_asked(stage, count, *span) for count, span in zip(rows.tolist(), pairwise(times), strict=True)
    ]


def _fixed_counts(
    stage: StageSettings, seq_len: int, own_windows: int, rounded: bool
) -> Sequence[Fraction | int]:
    """In exact fractions, so that a share that comes to whole rows gets just those."""
    others = [share for (share,) in stage.weights.values()]
    mixed = sum(others, Fraction(0))
    shares = [1 - mixed, *others]
    rows = own_windows / shares[0] if stage.tokens_per_epoch is None else stage.tokens_per_epoch // seq_len
    if not rounded:
        return [rows * share for share in shares]
    if stage.tokens_per_epoch is not None:
        counts = apportion(int(rows), shares)
    else:
        counts = [own_windows, *apportion(round(rows * mixed), [share / mixed for share in others])]
    for name, share, count in zip(stage.drawn, shares, counts, strict=True):
        if count == 0:
            raise ConfigError(
                f"an epoch of {sum(counts):,} rows leaves no row for '{name}' at a share of "
                f"{float(share):.3g}. Raise that share, or lengthen the epoch with `tokens_per_epoch`."
            )
    return counts


def cap(
    asked: list[Floats],
    layouts: Sequence[Sequence[WindowLayout]],
    passes_left: Mapping[str, float],
    refill: bool,
) -> list[str]:
    """Scale down, in place, each corpus that would take more than its `passes_left`. Returns their names.

    With `refill`, the others grow in proportion, so that each segment keeps its rows.
    """
    names = np.array([layout.corpus for layout in layouts[0]])
    windows = [np.array([layout.windows for layout in each]) for each in layouts]
    capped: list[str] = []
    while True:
        passes = sum(rows.cumsum(axis=0)[-1] / each for rows, each in zip(asked, windows, strict=True))
        wanted = Counter[str]()
        for name, each in zip(names.tolist(), np.asarray(passes).tolist(), strict=True):
            wanted[name] += each
        over = [
            name
            for name, left in passes_left.items()
            if name not in capped and wanted[name] > left * (1 + 1e-12)
        ]
        if not over:
            return capped
        capped += over
        scales = np.array(
            [passes_left[name] / wanted[name] if name in over else 1 for name in names.tolist()]
        )
        free = ~np.isin(names, capped)
        for rows in asked:
            freed, others = _across(rows * (1 - scales)), _across(rows * free)
            rows *= scales
            if refill and freed.any():
                if (freed[others == 0] > 0).any():
                    raise exhausted(capped)
                rows[:, free] *= 1 + (freed / np.where(others, others, 1))[:, None]


def exhausted(names: Sequence[str]) -> ConfigError:
    return ConfigError(
        f"`max_passes` of {list_some(names)} leaves too little text for it, and nothing else in its mix can "
        "fill the gap. Raise the cap, shorten the stage, or mix in another corpus throughout."
    )


def whole_rows(asked: Floats, owed: Floats, limits: Sequence[int | None]) -> Ints | None:
    """Round each segment to whole rows, and carry each corpus's remainder on in `owed`.

    No corpus gets more than its limit in all, or a row where its share is 0. None if that can't be done.
    """
    sizes = np.diff(np.rint(_across(asked).cumsum()).astype(np.int64), prepend=0)
    left = np.array([_NO_LIMIT if limit is None else min(limit, _NO_LIMIT) for limit in limits])
    table = np.zeros(asked.shape, np.int64)
    for size, wanted, counts in zip(sizes.tolist(), asked, table, strict=True):
        owed += wanted
        room = np.where(wanted > 0, left, 0)
        counts[:] = np.minimum(np.maximum(owed, 0).astype(np.int64), room)
        while spare := size - int(counts.sum()):
            step = 1 if spare > 0 else -1
            if not (able := np.flatnonzero(counts < room if spare > 0 else counts > 0)).size:
                return None
            counts[able[(step * (counts - owed)[able]).argsort(kind="stable")[: abs(spare)]]] += step
        owed -= counts
        left -= counts
    return table


def _across(rows: Floats) -> Floats:
    """Each segment's sum. `sum` adds in an order that depends on the machine."""
    return rows.cumsum(axis=1)[:, -1]
