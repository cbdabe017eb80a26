"""The shares that hold forgetting to a budget.

On the demo, forgetting falls by about 0.1 nats when a share grows by a factor of e. So at each validation

    share *= exp(10 * (forgetting - budget))

would about meet the budget, if the loss followed at once. It takes a while, which calls for two corrections.
Validations that come sooner than that each make a part of the move. And half of the loss's latest trend is
counted as if it had already happened, so that a share stops rising before it overshoots.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

_GAIN = 10  # Per nat.
_DELAY = 1 / 16  # The part of a stage that the loss is given to follow a share.
_LARGEST_MOVE = 0.7  # In that time: a factor of 2.
_LEAST_SHARE = 0.005  # From which it can grow back.


class Signal(NamedTuple):
    """A corpus's present share, its forgetting, and the rise in its loss since the validation before."""

    share: float
    forgetting: float
    change: float


def next_shares(
    signals: Mapping[str, Signal], budget: float, room: float, elapsed: float
) -> dict[str, float]:
    """At most `room` in all. `elapsed` is the part of the stage since the validation before."""
    delays, shares = elapsed / _DELAY, {}
    limit = _LARGEST_MOVE * min(2, math.sqrt(delays))
    for name, (share, forgetting, change) in signals.items():
        move = _GAIN * ((forgetting - budget) * min(1, delays) + change / 2 / max(1, delays))
        low, high = (0, limit) if forgetting > budget else (-limit, 0)
        shares[name] = max(min(_LEAST_SHARE, share), share * math.exp(min(high, max(low, move))))
    if (total := sum(shares.values())) > room:  # The small ones keep their floor, if there is room for that.
        floors = {name: min(share, _LEAST_SHARE, room / 2 / len(shares)) for name, share in shares.items()}
        scale = (room - sum(floors.values())) / (total - sum(floors.values()))
        shares = {name: floors[name] + (share - floors[name]) * scale for name, share in shares.items()}
    # Rounded down, which keeps a log short, and alike where `exp` differs in its last bit.
    return {name: max(1, math.floor(share * 1e6 + 1e-6)) / 1e6 for name, share in shares.items()}
