import gzip
import io
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_datamodules.errors import LMDataWarning, SourceError
from lm_datamodules.sources import FileSource, files
from tests.support.reading import items, texts


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.authorization = self.headers.get("Authorization")
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if site.ranges else 0
        # Taken before the client has its answer, and with that the chance to set new drops.
        stop = site.drops.pop(0) if site.drops else None
        self.send_response(206 if start else site.status)
        for name, value in {"Content-Length": len(site.body) - start, **site.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(site.body[start:stop])

    def log_message(self, *args):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.status, server.body, server.headers = 200, b"a\n", {"ETag": '"1"'}
    server.ranges, server.drops = False, []
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def parquet():
    out = io.BytesIO()
    pq.write_table(pa.table({"text": ["a", "b"]}), out, row_group_size=1)
    return out.getvalue()


def test_formats_are_read_from_a_server_without_ranges(site):
    for name, site.body in {"a.jsonl.gz?x=1": gzip.compress(b'"a"\n"b"'), "a.parquet": parquet()}.items():
        assert texts(FileSource(f"{site.url}/{name}")) == ["a", "b"]


@pytest.mark.parametrize("headers", [({"ETag": "1"}, {"ETag": "2"}), ({}, {})])
def test_a_new_version_has_a_new_identity_and_stops_a_reader_of_the_old(site, headers):
    site.headers = headers[0]
    old = FileSource(f"{site.url}/a.txt")
    assert texts(old) == ["a\n"]
    site.headers, site.body = headers[1], b"b\n"
    assert FileSource(f"{site.url}/a.txt").identity() != old.identity()
    with pytest.raises(SourceError, match="changed"):
        texts(old)


def test_two_files_with_one_etag_are_told_apart(site):
    assert FileSource(f"{site.url}/a.txt").identity() != FileSource(f"{site.url}/b.txt").identity()


def test_a_dropped_connection_is_an_error(site):
    site.headers["Content-Length"] = 100
    with pytest.raises(SourceError, match="stopped after 2 of 100"):
        texts(FileSource(f"{site.url}/a.txt", on_error="skip"))


def test_a_web_page_is_not_taken_for_the_file(site):
    site.headers["Content-Type"] = "text/html; charset=utf-8"
    with pytest.raises(SourceError, match="web page"):
        FileSource(f"{site.url}/a.txt").identity()


def test_a_warm_cache_outlasts_an_outage_but_not_a_deletion(site, tmp_path):
    source = FileSource(f"{site.url}/a.txt")
    source.attach(tmp_path)
    identity = source.identity()
    site.status = 503
    source.attach(tmp_path)
    with pytest.warns(LMDataWarning, match="seen last time"):
        assert source.identity() == identity
    for site.status, refresh in ((503, True), (404, False)):
        source.attach(tmp_path, refresh)
        with pytest.raises(SourceError, match=str(site.status)):
            source.identity()


def test_credentials_are_sent_and_never_shown_or_stored(site, tmp_path):
    source = FileSource(site.url.replace("://", "://me:secret@") + "/a.txt?secret")
    source.attach(tmp_path)
    seen = [items(source), source.describe(), source.identity()]
    assert site.authorization == "Basic bWU6c2VjcmV0"
    site.status = 403
    with pytest.raises(SourceError) as error:
        items(source)
    seen += [error.value, *(path.read_text() for path in tmp_path.rglob("*.json"))]
    assert "secret" not in repr(seen)


def test_fsspec_files_folders_and_globs(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 1)
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{root}/z.txt": b"z\n", f"{root}/sub/a.parquet": parquet()})
    assert texts(FileSource(root)) == texts(FileSource(f"{root}/**/*.*")) == ["a", "b", "z\n"]
    assert texts(FileSource(f"{root}/z.txt")) == ["z\n"]
    with pytest.raises(SourceError, match=r"No file matches.*z\.txt"):
        texts(FileSource(f"{root}/*.csv"))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_goes_on_after_a_dropped_connection(site, ranges):
    lines = [f"line {number}" for number in range(300_000)]
    site.body, site.ranges = "\n".join(lines).encode(), ranges
    source = FileSource(f"{site.url}/a.txt", split="lines")
    source.identity()
    site.drops = [1_500_000, 2_500_000]
    assert texts(source) == lines and not site.drops


def test_a_file_that_changes_between_two_attempts_is_not_spliced(site):
    site.body, site.ranges = b"a line\n" * 400_000, True
    (reader,) = FileSource(f"{site.url}/a.txt", split="lines").readers()
    site.drops = [1_500_000]
    next(documents := reader())
    site.headers = {"ETag": '"2"'}
    with pytest.raises(SourceError, match="changed on the server"):
        list(documents)
