"""Token files read as one sequence, so that nothing above this module knows where a shard ends."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.documents import ArrayFile, TokenFile
from lm_datamodules.errors import StoreError
from lm_datamodules.files.mapping import MappedFile
from lm_datamodules.files.runs import count_up_to, joined
from lm_datamodules.ragged import Ints, ranges, running_total

# Well under Linux's 65,530 maps per process, for several stages at once.
_MAX_MAPS = 8192
# Each scattered read of a huge map leaves a page table behind, which only unmapping frees.
_HUGE_TOKENS = 2**35
_ROWS_BETWEEN_REMAPS = 2**15


class Places(NamedTuple):
    """Spans cut at the files' borders: each part's span, its file, and its start there and in the stream."""

    spans: Ints
    files: Ints
    lows: Ints
    starts: Ints
    lengths: Ints


class TokenStream:
    """The tokens `first` to `stop` of `files` laid end to end. Positions count from `first`."""

    def __init__(
        self, files: Sequence[TokenFile], eos_id: int | None = None, first: int = 0, stop: int | None = None
    ) -> None:
        self._files = [file for file in files if file.tokens.count]
        self._bounds = list(accumulate((file.tokens.count for file in self._files), initial=0))
        self.needs_eos = any(file.ends is None for file in self._files)  # To tell where documents end.
        self.eos_id = eos_id if self.needs_eos else None
        self._first = first
        self._maps: dict[str, MappedFile] = {}
        self._rows_since_remap = 0
        self.tokens = (self._bounds[-1] if stop is None else min(stop, self._bounds[-1])) - first
        self.dtype: np.dtype[Any] = np.dtype(self._files[0].tokens.dtype if self._files else "<u2")
        self.masked = any(file.mask for file in self._files)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_maps": {}}

    def part(self, start: int, stop: int) -> "TokenStream":
        first = self._first
        return TokenStream(self._files, self.eos_id, first + start, first + min(stop, self.tokens))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        parts = [self.array(file.tokens)[low:high] for file, low, high in self._overlaps(start, stop)]
        return np.concatenate(parts) if parts else np.empty(0, self.dtype)

    def read_mask(self, start: int, stop: int) -> NDArray[np.uint8] | None:
        """1 for each token that is a target, or None where the stream has no mask."""
        if not self.masked:
            return None
        parts = [
            self.array(file.mask)[low:high] if file.mask else np.ones(high - low, np.uint8)
            for file, low, high in self._overlaps(start, stop)
        ]
        return np.concatenate([np.empty(0, np.uint8), *parts], dtype=np.uint8, casting="unsafe")

    def document_ends(self, start: int, stop: int) -> Ints:
        """The positions `end` with start < end <= stop at which a document ends."""
        # One token further, where an EOS that opens a document may stand.
        places = self.places(np.array([start]), np.array([max(start, min(stop + 1, self.tokens))]))
        ends = np.sort(self.ends_in(places)[1], kind="stable")
        return ends[(ends > start) & (ends <= stop)]

    def places(self, starts: Ints, stops: Ints) -> Places:
        """Where many spans lie."""
        # Addresses are made from these, so a damaged packing table must not get past here.
        if len(starts) and (starts.min() < 0 or (stops < starts).any() or stops.max() > self.tokens):
            raise StoreError(
                "A row lies outside its tokens. Run `lightning cache verify`, then `lightning prepare`."
            )
        self._rows_since_remap += len(starts)
        if self.tokens > _HUGE_TOKENS and self._rows_since_remap > _ROWS_BETWEEN_REMAPS:
            self._maps = {}
            self._rows_since_remap = 0
        return self._locate(starts, stops)

    def _locate(self, starts: Ints, stops: Ints) -> Places:
        edges = self._edges
        lengths = stops - starts
        spans = np.arange(len(starts))
        files = edges[1:-1].searchsorted(starts, "right")
        if (stops > edges[files + 1]).any():
            counts = np.maximum(edges[1:-1].searchsorted(stops, "left") - files, 0) + 1
            spans = spans.repeat(counts)
            files = ranges(files, counts)
            starts = np.maximum(starts[spans], edges[files])
            lengths = np.minimum(stops[spans], edges[files + 1]) - starts
        return Places(spans, files, starts - edges[files], starts, lengths)

    def addresses(
        self, files: Ints, array: Literal["tokens", "ends", "mask"]
    ) -> tuple[Ints, list[MappedFile]]:
        """Where that array of each file starts in memory, or 0 if it has none, and the maps to hold on to."""
        starts = np.zeros(len(self._files), np.int64)
        maps = []
        for number in np.flatnonzero(np.bincount(files)).tolist():
            if (stored := getattr(self._files[number], array)) is not None and stored.count:
                maps.append(self._map(stored))
                starts[number] = maps[-1].address + stored.offset
        return starts[files], maps

    def ends_in(self, places: Places) -> tuple[Ints, Ints]:
        """The document ends within these places or at their edges: each one's span, and its position."""
        found = [(np.empty(0, np.int64), np.empty(0, np.int64))]
        counts = self._end_counts[places.files]
        spans, files, lows, starts, lengths = (column[counts > 0] for column in places)
        if len(spans):
            addresses, maps = self.addresses(files, "ends")
            firsts = count_up_to(addresses, self._end_counts[files], lows)
            taken = count_up_to(addresses, self._end_counts[files], lows + lengths) - firsts
            ends = joined(addresses + 8 * firsts, taken, maps, np.dtype(np.int64))
            found.append((spans.repeat(taken), ends + (starts - lows).repeat(taken)))
        spans, files, lows, starts, lengths = (column[counts < 0] for column in places)
        if len(spans) and self.eos_id is not None:
            addresses, maps = self.addresses(files, "tokens")
            tokens = joined(addresses + lows * self.dtype.itemsize, lengths, maps, self.dtype)
            hits = np.flatnonzero(tokens == self.eos_id)
            before = running_total(lengths)
            taken = np.diff(hits.searchsorted(before))
            shifts = starts - before[:-1] + self._eos_closes[files]
            found.append((spans.repeat(taken), hits + shifts.repeat(taken)))
        return np.concatenate([each[0] for each in found]), np.concatenate([each[1] for each in found])

    @cached_property
    def _edges(self) -> Ints:
        return np.array(self._bounds, np.int64) - self._first

    @cached_property
    def _end_counts(self) -> Ints:
        """Each file's entries in its index of document ends, or -1 if it has no index."""
        return np.array([-1 if file.ends is None else file.ends.count for file in self._files], np.int64)

    @cached_property
    def _eos_closes(self) -> Ints:
        return np.array([not file.eos_first for file in self._files], np.int64)

    def array(self, stored: ArrayFile) -> NDArray[Any]:
        if not stored.count:
            return np.empty(0, stored.dtype)
        return np.frombuffer(self._map(stored).view, stored.dtype, stored.count, stored.offset)

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[TokenFile, int, int]]:
        """Each file that the range touches, and the range within it."""
        start, stop = start + self._first, min(stop, self.tokens) + self._first
        number = bisect_right(self._bounds, start) - 1
        while start < stop:
            base = self._bounds[number]
            end = min(stop, self._bounds[number + 1])
            yield self._files[number], start - base, end - base
            start = end
            number = number + 1

    def _map(self, stored: ArrayFile) -> MappedFile:
        needed = stored.offset + stored.count * np.dtype(stored.dtype).itemsize
        if stored.path not in self._maps or len(self._maps[stored.path].view) < needed:
            if len(self._maps) >= _MAX_MAPS:
                del self._maps[next(iter(self._maps))]
            self._maps[stored.path] = MappedFile(stored.path, needed)
        return self._maps[stored.path]
