"""Requests to the Hub: resolving a revision, reading parts of a file, and saying what went wrong.

`HfFileSystem` is not used for reading. It asks the rate-limited API about each file that it opens, and it
takes whatever comes back for the bytes that it asked for.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO
from urllib.parse import quote

from lm_datamodules.errors import LMDataError, SourceError, printable
from lm_datamodules.files.names import redact
from lm_datamodules.files.transfer import RangeReader

# (retries, seconds of silence allowed); retries wait 1, 2, 4, 8, 8... seconds. First contact fails
# quickly. A download that is under way has more to lose, so it holds on for longer.
FIRST_CONTACT = (1, 10.0)
DOWNLOAD = (5, 20.0)
READ_AHEAD_BYTES = 4 << 20


@dataclass(frozen=True)
class HubFile:
    """One file of a data set, at one commit."""

    repo: str
    commit: str
    path: str
    size: int
    seekable: bool = True

    @property
    def origin(self) -> str:
        return printable(f"hf://datasets/{self.repo}@{self.commit[:8]}/{self.path}")

    @property
    def content(self) -> str:
        return f"{self.repo}@{self.commit}/{self.path}"

    def open(self) -> BinaryIO:
        """For reading from start to end, in few requests."""
        return io.BufferedReader(self.open_unbuffered(), READ_AHEAD_BYTES)

    def open_unbuffered(self) -> RangeReader:
        return RangeReader(self._read_at, self.size)

    def _read_at(self, start: int, count: int) -> bytes:
        from huggingface_hub import constants, hf_hub_url

        if (count := min(count, self.size - start)) <= 0:
            return b""
        url = hf_hub_url(self.repo, self.path, repo_type="dataset", revision=self.commit)
        headers = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        # The Hub's own client retries, since it knows how long a rate limit lasts.
        retries, timeout = DOWNLOAD
        patience = retries, max(timeout, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        with explaining_failures(self.repo, self.commit, self.origin):
            content: bytes = _request("GET", url, patience, headers).content
        if len(content) != count:
            raise SourceError(
                f"{self.origin}: asked for {count:,} bytes and got {len(content):,}. If HF_ENDPOINT names a "
                "mirror, or there is a proxy on the way, it must honour HTTP Range requests."
            )
        return content


def resolve_commit(repo: str, revision: str) -> str:
    """The commit that a branch or tag points at now."""
    from huggingface_hub import constants

    url = f"{constants.ENDPOINT}/api/datasets/{repo}/revision/{quote(revision, safe='')}"
    with explaining_failures(repo, revision):
        return str(_request("GET", url, FIRST_CONTACT, params={"expand": "sha"}).json()["sha"])


def check_access(repo: str, commit: str) -> None:
    """Fail now, and clearly, if the files can't be downloaded. A gated data set still lists them."""
    from huggingface_hub import errors, hf_hub_url

    url = hf_hub_url(repo, ".gitattributes", repo_type="dataset", revision=commit)
    with explaining_failures(repo, commit):
        try:
            _request("HEAD", url, FIRST_CONTACT)
        except errors.EntryNotFoundError:
            return


def _request(
    method: Any, url: str, patience: tuple[int, float], headers: dict[str, str] | None = None, **options: Any
) -> Any:
    # Its __all__ is computed, so mypy can't see these.
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
        http_backoff,
    )

    retries, timeout = patience
    headers = build_hf_headers(library_name="lm-datamodules", headers=headers)
    response = http_backoff(method, url, max_retries=retries, timeout=timeout, headers=headers, **options)
    hf_raise_for_status(response)
    return response


@contextmanager
def explaining_failures(repo: str, revision: str, subject: str | None = None) -> Iterator[None]:
    """Turn whatever the Hub's libraries raise into an error that says what to do."""
    try:
        yield
    except (LMDataError, MemoryError):
        raise
    except Exception as error:
        # The cause is dropped because it may hold a signed download URL.
        message = _explanation(error, repo, revision, subject or f"The Hub data set {repo}")
        raise SourceError(printable(redact(message))) from None


def _explanation(error: Exception, repo: str, revision: str, subject: str) -> str:
    from huggingface_hub import constants, errors

    page = f"{constants.ENDPOINT}/datasets/{repo}"
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    status = getattr(getattr(error, "response", None), "status_code", 0)
    detail = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
    if isinstance(error, errors.GatedRepoError):
        if status == 403:
            return (
                f"{subject} is gated, and your token has no access to it. Accept its terms at {page}. "
                "A fine-grained token also needs permission to read gated repositories."
            )
        return f"{subject} is gated. Accept its terms at {page}, then {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{subject} doesn't exist, or is private. Check the name at {page}. If it is private, {log_in}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"The Hub data set {repo} has no revision {revision!r}. Set revision to a branch, tag or commit "
            f"listed at {page}. If this is a recorded commit that has since been removed, move on to the "
            "latest with `lightning prepare --refresh`."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{subject} is not in the cache, or not all that is needed of it, and HF_HUB_OFFLINE is set. "
            "Unset it, or run `lightning prepare` on a connected machine and copy the cache here."
        )
    if status in (401, 403):
        return f"{subject} was refused with HTTP {status}. Your token may have expired: {log_in}."
    if status in (408, 429) or status >= 500 or _is_network_failure(error):
        return (
            f"{subject} can't be reached at {constants.ENDPOINT} ({detail}). Check the connection, any "
            "proxy and HF_ENDPOINT, then run again: finished work is kept. To train offline, run "
            "`lightning prepare` on a connected machine and copy the cache here."
        )
    return f"{subject} can't be read ({detail}). Compare its files and settings with {page}."


def _is_network_failure(error: Exception) -> bool:
    # By name: huggingface_hub 1 raises the errors of httpx, and 2 those of httpx2.
    names = {kind.__name__ for kind in type(error).__mro__}
    return not names.isdisjoint({"TransportError", "ConnectionError", "TimeoutError"})
