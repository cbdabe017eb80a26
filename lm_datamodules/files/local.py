"""Fingerprints local files by content, without reading them on every start."""

import hashlib
import io
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, BinaryIO, NamedTuple

import xxhash

from lm_datamodules.errors import SourceError, printable
from lm_datamodules.files.listing import reporting, unreadable
from lm_datamodules.files.memo import Memo
from lm_datamodules.files.names import shown

EMPTY_CONTENT = xxhash.xxh3_128_hexdigest(b"")

# Files this large are also remembered one by one, for other globs and lists that name them.
_OWN_MEMO_BYTES = 16 << 20


class LocalFile(NamedTuple):
    """A file's content hash, and the `stamp` (size, times, inode) that it had when it was hashed."""

    path: str
    origin: str
    size: int
    stamp: str
    content: str

    @property
    def seekable(self) -> bool:
        return True

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with reporting(self.origin), _WatchedFile(self.path, self.origin) as file:
            # A touched file, or a copy on another machine, has another stamp and the same content.
            stamp = stamp_of(file.status)
            if stamp != self.stamp and _rehash(self.path, stamp) != self.content:
                raise _changed(self.origin)
            yield file


class _WatchedFile(io.FileIO):
    """Refuses to hand out bytes once the file has been written to."""

    def __init__(self, path: str, origin: str) -> None:
        super().__init__(path)
        self.origin, self.status = origin, os.fstat(self.fileno())

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        now = os.fstat(self.fileno())
        if now.st_mtime_ns != self.status.st_mtime_ns or now.st_size != self.status.st_size:
            raise _changed(self.origin)
        return data


def _changed(origin: str) -> SourceError:
    return SourceError(f"{origin} changed while it was in use. Let its writer finish, then run again.")


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def hashed_files(names: list[str], memo: Memo, memo_key: object) -> list[LocalFile]:
    """These files with their content hashes. Only those whose stamps aren't remembered are read."""
    folder = os.path.join(os.getcwd(), "") if any(name[0] != "/" for name in names) else ""
    known: dict[str, str] = memo.recall("hashes", memo_key) or {}
    statuses = [_status_of(name) for name in names]
    seen_at = time.time()
    files = []
    hashes = {}
    for name, status in zip(names, statuses, strict=True):
        path = name if name[0] == "/" else folder + name
        stamp = stamp_of(status)
        # ascii(), because JSON can't hold a file name that isn't UTF-8.
        if (content := known.get(key := f"{stamp} {path!a}")) is None:
            own_memo = memo if status.st_size >= _OWN_MEMO_BYTES else Memo()
            own_key = [path.encode(errors="backslashreplace").decode(), stamp]
            find = partial(_steady, path, status, seen_at, partial(_hash, path))
            content = own_memo.get("file", own_key, find)
        hashes[key] = content
        files.append(LocalFile(path, shown(name), status.st_size, stamp, content))
    if hashes != known:
        memo.remember("hashes", memo_key, hashes)
    return files


def remembered(memo: Memo, kind: str, path: str, detail: object, find: Callable[[], Any]) -> Any:
    """The JSON value that `find` gives, asked for again only once the file at `path` has changed."""
    status = os.stat(path)
    key = [ascii(os.path.realpath(path)), stamp_of(status), detail]
    return memo.get(kind, key, partial(_steady, path, status, time.time(), find))


def _steady(path: str, status: os.stat_result, seen_at: float, read: Callable[[], Any]) -> Any:
    """What `read` gives, provided that the file has `status` throughout."""
    _outwait_clock_tick(status, seen_at)
    value = read()
    if stamp_of(_status_of(path)) != stamp_of(status):
        raise _changed(shown(path))
    return value


def _outwait_clock_tick(status: os.stat_result, seen_at: float) -> None:
    """File times move in ticks. Once a file's tick is over, any edit changes its stamp."""
    tick = 0.025 if status.st_ctime_ns % 1_000_000_000 else 2.0
    # Counted from when the file was seen, so that files dated by a clock that runs ahead share one wait.
    if (left := min(status.st_ctime, seen_at) + tick - time.time()) > 0:
        time.sleep(left)


def _hash(path: str) -> str:
    with reporting(path), open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@lru_cache(maxsize=64)
def _rehash(path: str, stamp: str) -> str:
    return _hash(path)


def _status_of(name: str) -> os.stat_result:
    try:
        status = os.stat(name)
    except OSError as error:
        raise unreadable(name, error) from None
    if stat.S_ISREG(status.st_mode):
        return status
    if stat.S_ISDIR(status.st_mode):
        raise SourceError(f"{printable(name)} is a folder. End the glob with /* to read its files.")
    raise SourceError(
        f"{printable(name)} is a pipe or a device, which can't be read twice. "
        'Pipe it to standard input and use "-", or save it first.'
    )
