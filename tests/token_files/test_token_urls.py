import hashlib
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import fsspec
import pytest

from lm_datamodules.errors import LMDataWarning, SourceError, StoreError
from lm_datamodules.sources.kinds import is_token_path
from tests.support.data import stage, tokens
from tests.support.token_files import (
    ENDS,
    IDS,
    attached,
    datatrove,
    ends_of,
    ids_of,
    megatron,
    nanogpt,
    stream_of,
)


@pytest.fixture
def web(tmp_path):
    """Serves `folder`. `faults` gives a file's name a status, a length to claim, or an event to wait for."""
    site = SimpleNamespace(folder=tmp_path / "site", faults={}, held=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = site.folder / self.path[1:].partition("?")[0]
            fault = site.faults.get(path.name, {})
            if "status" in fault or not path.is_file():
                self.send_error(fault.get("status", 404))
                return
            body = path.read_bytes()
            self.send_response(200)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", fault.get("length", len(body)))
            self.end_headers()
            if "hold" in fault:
                site.held += 1
                fault["hold"].wait(60)
            else:
                self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site.url = f"http://127.0.0.1:{server.server_port}"
        yield site
        server.shutdown()


def fetched(cache):
    return {
        file: file.stat().st_ino for file in cache.rglob("*") if file.is_file() and file.suffix != ".json"
    }


def test_a_url_is_fetched_once_with_its_companions_and_again_when_it_changes(web, tmp_path):
    path, cache = datatrove(web.folder / "a.ds", loss=[0] + [1] * 10), tmp_path / "cache"
    source = attached(f"{web.url}/a.ds", cache)
    assert source.identity() == attached(path, cache).identity()
    assert (ids_of(stream_of(source)), stream_of(source).read_mask(0, 2).tolist()) == (IDS, [0, 1])
    copies = fetched(cache)
    source.attach(cache)
    assert ends_of(stream_of(source)) == ENDS and fetched(cache) == copies
    datatrove(path, [[9]], loss=[1])
    source.attach(cache)
    assert ids_of(stream_of(source)) == [9]


def test_a_cut_download_leaves_nothing(web, tmp_path):
    nanogpt(web.folder / "a.bin")
    web.faults["a.bin"] = {"length": 100}
    with pytest.raises(SourceError, match="22 of 100 bytes"):
        attached(f"{web.url}/a.bin", tmp_path / "cache").identity()
    assert not fetched(tmp_path / "cache")


@pytest.mark.parametrize("finished_by_another", [False, True])
def test_what_a_killed_download_left_is_gone_after_the_next_start(web, tmp_path, finished_by_another):
    nanogpt(web.folder / "a.bin")
    url, cache, hold = f"{web.url}/a.bin", tmp_path / "cache", threading.Event()
    web.faults["a.bin"] = {"hold": hold}
    script = "import sys; from lm_datamodules.sources.tokens import TokenFileSource as Source; "
    script += "source = Source(sys.argv[1]); source.attach(sys.argv[2]); source.identity()"
    with subprocess.Popen([sys.executable, "-c", script, url, cache]) as job:
        try:
            # The first request asks for the file's version, and the second downloads it.
            while web.held < 2:
                assert job.poll() is None
                time.sleep(0.01)
            web.faults.clear()
            if finished_by_another:
                attached(url, cache).identity()
        finally:
            job.kill()
            hold.set()
    assert list(cache.rglob("*.partial"))
    assert ids_of(stream_of(attached(url, cache))) == IDS
    assert not list(cache.rglob("*.partial"))


def test_too_little_disk_is_reported_before_any_download(web, tmp_path):
    megatron(web.folder / "a.bin")
    web.faults["a.idx"] = {"length": 10**18}
    with pytest.raises(StoreError, match="free"):
        attached(f"{web.url}/a.bin", tmp_path / "cache").identity()
    assert not fetched(tmp_path / "cache")


def test_a_failing_server_never_passes_for_a_missing_loss_mask(web, tmp_path):
    datatrove(web.folder / "a.ds", loss=[0] * 11)
    web.faults["a.ds.loss"] = {"status": 503}
    with pytest.raises(SourceError, match="503"):
        attached(f"{web.url}/a.ds", tmp_path / "cache").identity()
    web.faults["a.ds.loss"] = {"status": 403}
    with pytest.raises(SourceError, match=r"a\.ds\.loss answered with HTTP 403.*allow_403=True"):
        attached(f"{web.url}/a.ds", tmp_path / "cache").identity()
    stream = stream_of(attached(f"{web.url}/a.ds", tmp_path / "cache", allow_403=True))
    assert (ids_of(stream), stream.masked) == (IDS, False)


def test_credentials_reach_no_message_and_no_file(web, tmp_path):
    nanogpt(web.folder / "a.bin")
    url = web.url.replace("//", "//me:hunter2@") + "/a.bin?key=hunter2"
    assert is_token_path(url)
    source = attached(url, tmp_path / "cache")
    with pytest.raises(SourceError, match=r"/a\.bin holds the id") as error:
        source.token_files(10)
    assert "hunter2" not in f"{error.value} {source.describe()} {source.identity()}"
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "cache" / "inputs").iterdir())


@pytest.mark.parametrize("name", ["", "/", "/*.bin", "/a", "/a.idx", "/a.bin"])
def test_fsspec_folders_globs_and_prefixes(name, tmp_path):
    megatron(tmp_path / "data" / "a.bin", [[1, 2], [3]])
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.put(f"{tmp_path}/data/", root, recursive=True)
    try:
        assert is_token_path(root + name)
        assert not is_token_path(f"{root}/missing")
        stream = stream_of(attached(root + name, tmp_path / "cache"))
        assert (ids_of(stream), ends_of(stream)) == ([1, 2, 3], [2, 3])
    finally:
        memory.rm(root, recursive=True)


@pytest.mark.filterwarnings("error::lm_datamodules.LMDataWarning")
def test_another_split_beside_the_named_file_is_no_cause_for_a_warning(tmp_path):
    megatron(tmp_path / "data" / "train.bin", [[1, 2], [3]])
    megatron(tmp_path / "data" / "val.bin", [[4, 5]])
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.put(f"{tmp_path}/data/", root, recursive=True)
    try:
        assert ids_of(stream_of(attached(f"{root}/val.bin", tmp_path / "cache"))) == [4, 5]
        with pytest.raises(SourceError, match="Name each split"):
            attached(root, tmp_path / "cache").identity()
    finally:
        memory.rm(root, recursive=True)


@pytest.mark.parametrize("name", ["", "/*.bin", "/a"])
def test_a_cached_folder_named_by_a_plain_url_outlasts_its_server(name, tmp_path, monkeypatch):
    megatron(tmp_path / "data" / "a.bin", [list(range(250))])
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.put(f"{tmp_path}/data/", root, recursive=True)
    before = tokens(stage(source=root + name))
    memory.rm(root, recursive=True)

    def refuse(*args, **options):
        raise ConnectionError("refused")

    for method in ("info", "glob", "find", "ls"):
        monkeypatch.setattr(type(memory), method, refuse)
    with pytest.warns(LMDataWarning, match="seen last time"):
        assert tokens(stage(source=root + name)) == before


def test_a_cached_file_without_companions_outlasts_its_web_server(web):
    nanogpt(web.folder / "a.bin", range(1, 200))
    before = tokens(stage(source=f"{web.url}/a.bin"))
    web.faults = {name: {"status": 503} for name in ("a.bin", "a.idx")}
    with pytest.warns(LMDataWarning, match="seen last time"):
        assert tokens(stage(source=f"{web.url}/a.bin")) == before
