"""Fetches the parts of a remote file that are about to be read, in few requests and in the background.

A request costs as much time as several MB of transfer, and the Hub allows 3,000 in five minutes. But a
reader may stop at any moment. So blocks start small and grow to 16 MiB, and only one is fetched ahead.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from lm_datamodules.files.transfer import RangeReader, ReadAt

SMALL_BLOCK_BYTES = 2 << 20
LARGE_BLOCK_BYTES = 16 << 20
# A shorter stretch that isn't wanted is quicker to download than to leave out.
GAP_BYTES = 1 << 20


@dataclass
class _Fetched:
    """One request. It is held until `unread`, which leaves out its gaps, has fallen to zero."""

    start: int
    stop: int
    unread: int
    touched: bool = False
    data: Future[bytes] | None = None


@contextmanager
def reading_ahead(file: RangeReader, parts: Iterable[range], first: int | None) -> Iterator[RangeReader]:
    """`file`, for reading each byte of `parts` once and roughly in order. Other reads cost a request each.

    Args:
        file: Where the bytes come from.
        parts: Byte ranges that don't overlap.
        first: The least that is of any use, in bytes. None if the reader has read much already.
    """
    blocks = _blocks(sorted(parts, key=lambda part: part.start), first)
    with ThreadPoolExecutor(1, thread_name_prefix="lm-fetcher") as pool:
        fetcher = _Fetcher(file.fetch, blocks, pool, LARGE_BLOCK_BYTES if first is None else 0)
        yield RangeReader(fetcher.read_at, file.size)


def _blocks(parts: list[range], first: int | None) -> list[_Fetched]:
    blocks: list[_Fetched] = []
    limit = LARGE_BLOCK_BYTES if first is None else max(1, min(first, LARGE_BLOCK_BYTES // 4))
    planned = LARGE_BLOCK_BYTES if first is None else 0
    for part in parts:
        start = part.start
        while start < part.stop:
            last = blocks[-1] if blocks else None
            if last is None or start - last.stop > GAP_BYTES or start >= last.start + limit:
                if last is not None:
                    planned += last.stop - last.start
                    limit = min(max(SMALL_BLOCK_BYTES, 3 * planned), LARGE_BLOCK_BYTES)
                    if parts[-1].stop - start <= 1.75 * limit:
                        limit *= 2  # A short rest isn't worth a request of its own.
                blocks.append(last := _Fetched(start, start, 0))
            last.stop = min(part.stop, last.start + limit)
            last.unread += last.stop - start
            start = last.stop
    return blocks


class _Fetcher:
    """Every request is made by the pool's one thread, so `fetch` needn't be thread-safe."""

    def __init__(self, fetch: ReadAt, blocks: list[_Fetched], pool: Executor, used: int) -> None:
        self._fetch = fetch
        self._blocks = blocks
        self._pool = pool
        self._used = used
        self._untouched = deque(blocks)

    def read_at(self, start: int, count: int) -> bytes:
        pieces = []
        while count and (piece := self._some(start, count)):
            pieces.append(piece)
            start = start + len(piece)
            count = count - len(piece)
        return b"".join(pieces)

    def _some(self, start: int, count: int) -> bytes:
        index = bisect_right(self._blocks, start, key=lambda block: block.start) - 1
        if index < 0 or start >= (block := self._blocks[index]).stop or block.unread <= 0:
            return self._pool.submit(self._fetch, start, count).result()
        piece = self._request(block).result()[start - block.start : start - block.start + count]
        block.touched = True
        self._used += len(piece)
        block.unread -= len(piece)
        if block.unread <= 0:
            block.data = None
        self._look_ahead()
        return piece

    def _look_ahead(self) -> None:
        while self._untouched and self._untouched[0].touched:
            self._untouched.popleft()
        # A reader that has used little may well be about to stop.
        if self._untouched and self._untouched[0].unread <= 2 * self._used:
            self._request(self._untouched[0])

    def _request(self, block: _Fetched) -> Future[bytes]:
        if block.data is None:
            block.data = self._pool.submit(self._fetch, block.start, block.stop - block.start)
        return block.data
