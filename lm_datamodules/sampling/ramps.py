"""A stage's shares over time, as segments of fixed shares.

A weight is a line between each two of its values, and a share is a weight over the sum of all. A segment of m
rows in which a share moves by d strays from that share's integral by at most m * d / 4 rows. So segments are
halved until m * d <= 4, which gives about sqrt(rows * change) of them: 9,000 for a trillion tokens.

Only +, -, * and / are used, in a fixed order, so that every machine gets the same rows.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.errors import ConfigError
from lm_datamodules.ragged import Floats
from lm_datamodules.settings import StageSettings

_MOST_DRIFT = 4
MOST_RAMP_ROWS = 10**11


def check_ramp_length(stage: StageSettings, rows: int) -> None:
    if stage.is_ramped and rows > MOST_RAMP_ROWS:
        raise ConfigError(
            f"a ramp can span up to {MOST_RAMP_ROWS:,} rows, and this one has {rows:,}. Check "
            "`tokens_per_epoch`, or use fixed shares."
        )


def shares_at(stage: StageSettings, times: Floats) -> Floats:
    """(corpora, times): the share of each of `stage.drawn`, at fractions of the stage from 0 to 1."""
    weights = np.zeros((len(stage.drawn), len(times)))
    total = np.zeros(len(times))
    for row, given in zip(weights[stage.has_source :], stage.weights.values(), strict=True):
        values = np.array([*given, given[-1]], np.float64)
        places = times * (len(given) - 1)
        numbers = places.astype(np.int64)
        parts = places - numbers
        row[:] = values[numbers] * (1 - parts) + values[numbers + 1] * parts
        total += row
    if not stage.has_source:
        return weights / total
    weights[0] = np.maximum(1 - total, 0)
    return weights


def rows_asked(stage: StageSettings, rows: int, start: float, stop: float) -> Floats:
    """(segments, corpora): the shares' integrals over an epoch of `rows`, from time `start` to `stop`."""

    def at(cuts: NDArray[Any]) -> Floats:
        return shares_at(stage, np.minimum(start + (stop - start) * (cuts / rows), 1))

    knots = [
        (knot - start) / (stop - start) * rows for knot in map(float, stage.knots) if start < knot < stop
    ]
    cuts = np.unique(np.array([0, rows, *np.floor(knots), *np.ceil(knots)], np.int64).clip(0, rows))
    while True:
        shares, sizes = at(cuts), np.diff(cuts)
        coarse = sizes * np.abs(np.diff(shares)).max(axis=0) > _MOST_DRIFT
        if not coarse.any():
            break
        cuts = np.union1d(cuts, (cuts[:-1] + sizes // 2)[coarse])
    # Simpson's rule, which is exact unless the weights' sum changes.
    means = (shares[:, :-1] + 4 * at(cuts[:-1] + sizes / 2) + shares[:, 1:]) / 6
    return np.ascontiguousarray((means * sizes).T)


def own_share_until(stage: StageSettings, times: Floats) -> Floats:
    """The integral of a stage's own share, which is a line between knots, from 0 to each time."""
    knots = np.array(stage.knots, np.float64)
    at_knots = shares_at(stage, knots)[0]
    before = np.append(0, np.cumsum(np.diff(knots) * (at_knots[:-1] + at_knots[1:]) / 2))
    last = knots.searchsorted(times, "right") - 1
    integrals: Floats = (
        before[last] + (times - knots[last]) * (at_knots[last] + shares_at(stage, times)[0]) / 2
    )
    return integrals


def times_of_own_text(stage: StageSettings, fractions: Floats) -> Floats:
    """When a stage has had these fractions of its own text, found by halving."""
    wanted = fractions * own_share_until(stage, np.ones(1))
    times = np.zeros(len(fractions))
    for step in range(1, 53):
        tried = times + 1 / 2**step
        times = np.where(own_share_until(stage, tried) < wanted, tried, times)
    return np.where(fractions < 1, times, 1)
