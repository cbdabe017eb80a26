"""The commit at which each Hub data set is read: the first one resolved, until it is refreshed."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import orjson

from lm_datamodules.errors import SourceError, StoreError
from lm_datamodules.files.memo import digest
from lm_datamodules.files.writing import atomic_write, temporary_path
from lm_datamodules.sources.hub.client import resolve_commit


def is_commit(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[0-9a-f]{40}", value) is not None


class Pin:
    """One revision's commit. A source shares it with its validation and test splits."""

    def __init__(self, repo: str, revision: str) -> None:
        self.repo = repo
        self.revision = revision
        self.path: Path | None = None
        self._refresh = False
        self._commit: str | None = None

    def attach(self, inputs: Path, refresh: bool) -> None:
        """Keep the record under `inputs`. Attaching again leaves a running job on its commit."""
        path = inputs / f"hub-{digest([self.repo, self.revision])}" / "pin.json"
        if refresh or path != self.path:
            self.path = path
            self._refresh = refresh
            self._commit = None

    def adopt(self, commit: str) -> None:
        self._commit = commit

    def commit(self) -> str:
        if self._commit is None:
            self._commit = self.revision if is_commit(self.revision) else self._find()
        return self._commit

    def known(self) -> str | None:
        """The commit, if the Hub needn't be asked for it."""
        recorded = self.path is not None and not self._refresh and os.path.exists(self.path)
        if recorded or self._commit or is_commit(self.revision):
            with suppress(StoreError):
                return self.commit()
        return None

    def _find(self) -> str:
        if self.path is None:
            return _resolved(self.repo, self.revision)
        try:
            if self._refresh or not self.path.exists():
                commit = _resolved(self.repo, self.revision)
                record = orjson.dumps({"repo": self.repo, "revision": self.revision, "commit": commit})
                if self._refresh:
                    with atomic_write(self.path) as file:
                        file.write(record)
                else:
                    _write_unless_present(self.path, record)
            return _recorded(self.path, self.repo)
        except OSError as error:
            raise StoreError(
                f"The commit of {self.repo} can't be kept in {self.path.parent} ({error}). Set "
                "LM_DATAMODULES_CACHE to a writable folder, or set revision to a full commit hash."
            ) from error


def _resolved(repo: str, revision: str) -> str:
    commit = resolve_commit(repo, revision)
    if not is_commit(commit):
        raise SourceError(f"The Hub gave {commit!r:.60} as the commit of {repo}. Check HF_ENDPOINT.")
    return commit


def _write_unless_present(path: Path, record: bytes) -> None:
    """The first writer wins, with no lock: a folder can't be renamed onto one that has a file in it."""
    staging = temporary_path(path.parent.parent)
    try:
        with atomic_write(staging / path.name) as file:
            file.write(record)
        staging.rename(path.parent)
    except OSError:
        if not path.exists():
            raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _recorded(path: Path, repo: str) -> str:
    try:
        commit = orjson.loads(path.read_bytes())["commit"]
    except (ValueError, LookupError, TypeError):
        commit = None
    if not is_commit(commit):
        # Resolving again could quietly move a run to other data.
        raise StoreError(
            f"{path}, which records the commit of {repo}, is damaged. Set revision to the commit that you "
            "were using, or move on to the latest with `lightning prepare --refresh`."
        )
    return str(commit)
