"""A sample of a token stream, for checks whose cost must not grow with the corpus."""

import numpy as np

_RUNS = 512
_RUN_TOKENS = 2048


def sampled_ranges(tokens: int) -> list[tuple[int, int]]:
    """Ranges from all through so many tokens, the same each time. A small stream is taken whole."""
    if tokens <= _RUNS * _RUN_TOKENS:
        return [(0, tokens)] if tokens else []
    # One from each equal section, at a place that varies: even steps could hit the start of every row.
    section = tokens // _RUNS
    places = np.arange(_RUNS) * 0.6180339887 % 1
    starts = [number * section + int(place * section) for number, place in enumerate(places)]
    return [(start, min(start + _RUN_TOKENS, tokens)) for start in starts]
