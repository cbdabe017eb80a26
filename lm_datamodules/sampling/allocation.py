"""How many rows each corpus gives each segment of a stage: as asked, then capped, then made whole."""

from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from lm_datamodules.errors import ConfigError, list_some
from lm_datamodules.ragged import Floats, Ints, running_total
from lm_datamodules.sampling.mixing import apportion
from lm_datamodules.sampling.passes import Extent
from lm_datamodules.sampling.ramps import own_share_until, rows_asked, times_of_own_text
from lm_datamodules.settings import StageSettings

_NO_LIMIT = 2**62


def ask(stage: StageSettings, own_windows: Sequence[int]) -> list[Floats]:
    """For each epoch, (segments, corpora) rows by the stage's shares. They need not be whole."""
    if stage.has_source and not stage.is_ramped:
        return [
            np.array([_fixed_counts(stage, *each)], np.float64)
            for each in zip(stage.seq_lens, own_windows, strict=True)
        ]
    lengths = np.array(stage.seq_lens)
    rows = np.array(own_windows) if stage.tokens_per_epoch is None else stage.tokens_per_epoch // lengths
    tokens = running_total(rows * lengths)
    times = tokens / tokens[-1]
    if stage.tokens_per_epoch is not None:
        return [
            rows_asked(stage, count, *span)
            for count, span in zip(rows.tolist(), pairwise(times), strict=True)
        ]
    # An epoch is a pass over the stage's own text, so it is longer where more is mixed in.
    times = times_of_own_text(stage, times)
    rows = np.rint(rows * np.diff(times) / np.diff(own_share_until(stage, times))).astype(np.int64)
    return [
        rows_asked(stage, count, *span) for count, span in zip(rows.tolist(), pairwise(times), strict=True)
    ]


def _fixed_counts(stage: StageSettings, seq_len: int, own_windows: int) -> list[int]:
    """Every epoch is rounded by itself, as in release 79fe06f, whose batches these stages keep."""
    others = [share for (share,) in stage.weights.values()]
    mixed = sum(others, Fraction(0))
    if stage.tokens_per_epoch is not None:
        counts = apportion(stage.tokens_per_epoch // seq_len, [1 - mixed, *others])
    else:
        mixed_rows = round(own_windows * mixed / (1 - mixed))
        counts = [own_windows, *apportion(mixed_rows, [share / mixed for share in others])]
    for name, share, count in zip(stage.drawn, [1 - mixed, *others], counts, strict=True):
        if count == 0:
            raise ConfigError(
                f"an epoch of {sum(counts):,} rows leaves no row for '{name}' at a share of "
                f"{float(share):.3g}. Raise that share, or lengthen the epoch with `tokens_per_epoch`."
            )
    return counts


def cap(
    asked: list[Floats], extents: Sequence[Sequence[Extent]], passes_left: Mapping[str, float], refill: bool
) -> list[str]:
    """Scale down, in place, each corpus that would take more than its `passes_left`. Returns their names.

    With `refill`, the others grow in proportion, so that each segment keeps its rows.
    """
    names = np.array([extent.corpus for extent in extents[0]])
    windows = [np.array([extent.windows for extent in each]) for each in extents]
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
