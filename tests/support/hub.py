"""A Hugging Face Hub on loopback, real enough for `datasets` and `huggingface_hub` to use unchanged.

Import `hub_fixture` into a test module and ask for `hub`. It points this process, and any that it starts,
at a fresh server. `tests.support.hub_corpora` fills it with small copies of the presets' repositories.
"""

import hashlib
import io
import json
import re
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import yaml

from lm_datamodules.documents import Document
from lm_datamodules.sources.hub import pieces

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.+))?)?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def parquet(rows, row_group_size=100):
    """A Parquet file of these records. Uncompressed, so that its size is easy to reason about."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = io.BytesIO()
    pq.write_table(
        pa.Table.from_pylist(rows),
        file,
        row_group_size=row_group_size,
        compression="none",
        write_statistics=False,
    )
    return file.getvalue()


def card(configs, **options):
    """A README.md that declares `{config: {split: pattern}}`, with reader options for every config."""
    declared = [
        {
            "config_name": name,
            "data_files": [{"split": split, "path": path} for split, path in splits.items()],
            **options,
        }
        for name, splits in configs.items()
    ]
    return f"---\n{yaml.safe_dump({'configs': declared})}---\n".encode()


def texts(source):
    """The content of every document in a source."""
    return [item.content for reader in source.readers() for item in reader() if isinstance(item, Document)]


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)  # commit -> {path: bytes}
    refs: dict = field(default_factory=dict)  # branch or tag -> commit
    gated: bool = False


class LoopbackHub:
    """Serves repositories from memory, counts what is asked of it, and fails on demand.

    Attributes:
        requests: The path of every request so far.
        sent: Bytes sent so far, by path in the repository.
        fault: Called with a file's path before it is sent. It may return "drop" (hang up half-way),
            "ignore range" (send the whole file) or an HTTP status.
        silent: Accept connections, and never answer.
    """

    TOKEN = "hf_loopback_reader"
    SIGNATURE = "signed-for-one-reader"

    def __init__(self):
        self.repositories = {}
        self.requests = []
        self.sent = Counter()
        self.fault = lambda path: None
        self.silent = False
        self.stopped = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repo, files, *, ref="main", gated=False):
        """Point `ref` at a commit that holds exactly `files`, and return that commit."""
        commit = hashlib.sha1(
            repr((repo, [(path, _oid(files[path])) for path in files])).encode()
        ).hexdigest()
        repository = self.repositories.setdefault(repo, Repository(gated=gated))
        repository.commits[commit] = files
        repository.refs[ref] = commit
        return commit

    def stop(self):
        if not self.stopped.is_set():
            self.stopped.set()
            self._server.shutdown()
            self._server.server_close()


def _oid(content):
    return hashlib.sha1(content).hexdigest()


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        with suppress(ConnectionError):  # Clients may hang up.
            raise


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub = self.server.hub
        url = urlsplit(self.path)
        hub.requests.append(url.path)
        if hub.silent:
            hub.stopped.wait()
        elif match := _API.fullmatch(url.path):
            repo, kind, revision, folder = match.groups()
            if commit := self._find(repo, revision):
                self._send_api(
                    repo, commit, kind, unquote(folder or ""), "recursive=true" in url.query.lower()
                )
        elif match := _FILE.fullmatch(url.path):
            repo, revision, path = match.groups()
            if commit := self._find(repo, revision):
                self._send_file(hub.repositories[repo], commit, unquote(path))
        else:
            self._send(404)

    do_HEAD = do_GET

    def _find(self, repo, revision):
        repository = self.server.hub.repositories.get(repo)
        if repository is None:
            # The Hub doesn't tell strangers whether a repository is missing or private.
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        revision = unquote(revision or "main")
        commit = repository.refs.get(revision, revision)
        if commit not in repository.commits:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        return commit

    def _send_api(self, repo, commit, kind, folder, recursive):
        files = self.server.hub.repositories[repo].commits[commit]
        if kind != "tree":
            answer = {"id": repo, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            return self._send(200, body=json.dumps(answer).encode())
        prefix = f"{folder}/" if folder else ""
        entries = {}
        for path in (path for path in files if path.startswith(prefix)):
            parts = path.removeprefix(prefix).split("/")
            for depth in range(1, len(parts) + 1 if recursive else 2):
                name = prefix + "/".join(parts[:depth])
                content = files.get(name, b"")
                kind = "file" if name in files else "directory"
                entries[name] = {"type": kind, "path": name, "size": len(content), "oid": _oid(content)}
        if not entries:
            return self._send(404, {"X-Error-Code": "EntryNotFound"})
        return self._send(200, body=json.dumps([entries[name] for name in sorted(entries)]).encode())

    def _send_file(self, repository, commit, path):
        hub = self.server.hub
        token = self.headers.get("Authorization")
        # A gated repository shows its card and its file names to everyone.
        if repository.gated and path != "README.md" and token != f"Bearer {hub.TOKEN}":
            return self._send(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        content = repository.commits[commit].get(path)
        if content is None:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET" and path.endswith(".parquet") and "Signature=" not in self.path:
            # Like the Hub, which sends large files on to a signed URL.
            return self._send(302, {"Location": f"{hub.url}{self.path}?Signature={hub.SIGNATURE}"})
        fault = hub.fault(path)
        if isinstance(fault, int):
            return self._send(fault)
        status = 200
        headers = {"ETag": f'"{_oid(content)}"', "X-Repo-Commit": commit, "Accept-Ranges": "bytes"}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and fault != "ignore range":
            start, stop = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            status, content = 206, content[start:stop]
        cut = len(content) // 2 if fault == "drop" else None
        if self.command == "GET":
            hub.sent[path] += len(content[:cut])
        return self._send(status, headers, content, cut)

    def _send(self, status, headers=None, body=b"", cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])


@pytest.fixture(name="hub")
def hub_fixture(monkeypatch, tmp_path):
    """A running `LoopbackHub` that stands in for the real one, with no token and empty caches."""
    import datasets
    from huggingface_hub import HfFileSystem, constants

    server = LoopbackHub()
    home = tmp_path / "huggingface"
    environment = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": home,
        "HF_HUB_CACHE": home / "hub",
        "HF_TOKEN_PATH": home / "token",
        "HF_HUB_OFFLINE": 0,
        "HF_DATASETS_OFFLINE": 0,
        # Without these two the libraries report to other hosts.
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "HF_UPDATE_DOWNLOAD_COUNTS": 0,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "LM_DATAMODULES_CACHE": tmp_path / "cache",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    # Both libraries read the environment once, on import.
    for module, name, value in [
        (constants, "ENDPOINT", server.url),
        (constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"),
        (constants, "HF_HUB_CACHE", str(home / "hub")),
        (constants, "HF_TOKEN_PATH", str(home / "token")),
        (constants, "HF_HUB_OFFLINE", False),
        (constants, "HF_HUB_DISABLE_TELEMETRY", True),
        (datasets.config, "HF_ENDPOINT", server.url),
        (datasets.config, "HF_HUB_OFFLINE", False),
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (datasets.config, "USE_PARQUET_EXPORT", False),
    ]:
        monkeypatch.setattr(module, name, value)
    HfFileSystem.clear_instance_cache()
    pieces._footer.cache_clear()
    yield server
    server.stop()
