"""Standard input, copied to a file once per process so that it can be hashed and read again."""

import os
from multiprocessing.util import Finalize
from pathlib import Path

import xxhash

from lm_datamodules.errors import SourceError
from lm_datamodules.files.local import LocalFile, stamp_of
from lm_datamodules.files.writing import temporary_path, writable_folder

ORIGIN = "standard input"

_outcome: LocalFile | SourceError | None = None


def spooled_stdin(folder: Path | None) -> LocalFile:
    global _outcome
    if _outcome is None:
        if os.isatty(0):
            raise SourceError('The source is "-", but standard input is a terminal. Pipe the data in.')
        # Should the copy be interrupted, a second try must not take the rest for the whole.
        _outcome = SourceError("Standard input was only partly read, and can't be read again. Run again.")
        try:
            _outcome = _spool(writable_folder(folder))
        except OSError as error:
            _outcome = SourceError(f"Can't copy standard input to {folder}: {error.strerror}.")
    if isinstance(_outcome, SourceError):
        raise SourceError(str(_outcome))
    return _outcome


def _spool(folder: Path) -> LocalFile:
    path = temporary_path(folder)
    hasher = xxhash.xxh3_128()
    # Unlike atexit, this also runs in a multiprocessing child, and never in a fork of the owner.
    Finalize(None, path.unlink, kwargs={"missing_ok": True}, exitpriority=0)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as copy:
        # Not sys.stdin: multiprocessing replaces that with /dev/null in its children.
        while block := os.read(0, 1 << 20):
            hasher.update(block)
            copy.write(block)
    status = path.stat()
    return LocalFile(str(path), ORIGIN, status.st_size, stamp_of(status), hasher.hexdigest())
