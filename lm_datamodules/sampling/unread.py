"""Text that a pass has left unread because a decision cut an epoch short. The next draw takes it first."""

from dataclasses import dataclass

import numpy as np

from lm_datamodules.ragged import Ints, ranges


@dataclass(frozen=True)
class UnreadSpans:
    """Stretches of a text, in order, no two of which touch."""

    starts: Ints
    stops: Ints

    @classmethod
    def none(cls) -> "UnreadSpans":
        return cls(np.empty(0, np.int64), np.empty(0, np.int64))

    @property
    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def joined(self, starts: Ints, stops: Ints) -> "UnreadSpans":
        return _merged(np.append(self.starts, starts), np.append(self.stops, stops))

    def rows(self, step: int, padded_at: int | None) -> Ints:
        """Where the rows of that length start that fit in. One may be padded at the text's end."""
        counts = (self.stops - self.starts + (step - 1) * (self.stops == padded_at)) // step
        places: Ints = self.starts.repeat(counts) + ranges(np.zeros_like(counts), counts) * step
        return places

    def without(self, places: Ints, step: int) -> "UnreadSpans":
        return _merged(np.append(self.starts, places + step), np.append(self.stops, places))


def _merged(starts: Ints, stops: Ints) -> UnreadSpans:
    starts, stops = np.sort(starts), np.sort(stops)
    starts, stops = starts[starts < stops], stops[starts < stops]
    touching = np.flatnonzero(starts[1:] == stops[:-1])
    return UnreadSpans(np.delete(starts, touching + 1), np.delete(stops, touching))
