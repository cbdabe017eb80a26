"""What is asked of the Hub: Parquet in a few large requests, and nothing twice from an hf:// URL."""

import io
import os
import threading
import time
import tracemalloc
from itertools import islice
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from lm_datamodules import FileSource, HubSource
from lm_datamodules.errors import LMDataWarning, SourceError
from lm_datamodules.files import ahead
from tests.support.data import stage, tokens
from tests.support.hub import hub_fixture, parquet, texts  # noqa: F401
from tests.support.token_files import megatron

REPO = "owner/corpus"
URL = f"hf://datasets/{REPO}"


def push_pages(hub, rows, group_rows):
    """A kilobyte a row, with small columns around the text as in FineWeb."""
    pages = [Random(row).randbytes(490).hex() for row in range(rows)]
    columns = {"text": pages, "url": [f"page/{row}" for row in range(rows)], "score": [3.5] * rows}
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=group_rows, compression="none")
    hub.push(REPO, {"train.parquet": file.getvalue()})
    return pages


def scored():
    return HubSource(REPO, filters={"score": {"at_least": 3}})


def data_requests(hub):
    """Each range counts twice, since it is redirected."""
    return sum(path.endswith(".parquet") for path in hub.requests)


@pytest.fixture
def small_blocks(monkeypatch):
    """Everything at a 32nd of its size."""
    for name in ("SMALL_BLOCK_BYTES", "LARGE_BLOCK_BYTES", "GAP_BYTES"):
        monkeypatch.setattr(ahead, name, getattr(ahead, name) // 32)


class TestParquet:
    @pytest.mark.slow
    @pytest.mark.parametrize("group_rows", [100, 1000, 10_000, 70_000])
    def test_preparing_70_mb_takes_at_most_20_requests(self, hub, group_rows):
        push_pages(hub, 70_000, group_rows)
        stage(source=scored(), val_fraction=0.01)
        assert data_requests(hub) <= 20
        assert (
            68_000_000 < hub.sent.total() < 90_000_000
        )  # The start is read twice: first to choose the holdout.

    @pytest.mark.parametrize("group_rows", [50, 700, 6000])
    def test_many_row_groups_share_a_request_and_no_byte_comes_twice(self, hub, group_rows):
        pages = push_pages(hub, 6000, group_rows)
        assert texts(scored()) == pages
        assert data_requests(hub) <= 12
        (files,) = hub.repositories[REPO].commits.values()
        assert hub.sent.total() < len(files["train.parquet"]) + 2**16  # The first look for the footer.

    def test_large_columns_that_are_not_read_are_not_fetched(self, hub):
        chat = [{"role": "user", "content": "Hi"}]
        records = [{"messages": chat, "messages_html": os.urandom(12_000)} for _ in range(300)]
        hub.push(REPO, {"train.parquet": parquet(records)})
        assert len(texts(HubSource(REPO))) == 300
        assert hub.sent.total() < 100_000 and data_requests(hub) == 2 * (1 + 3)

    @pytest.mark.parametrize(("group_rows", "rows"), [(100, 300), (100, 2000), (24_000, 300)])
    def test_stopping_early_leaves_most_of_the_file_alone(self, hub, group_rows, rows):
        push_pages(hub, 24_000, group_rows)
        documents = HubSource(REPO).readers()[0]()
        assert len(list(islice(documents, rows))) == rows
        documents.close()
        assert hub.sent.total() < 6_000_000
        assert not any(thread.name.startswith("lm-fetcher") for thread in threading.enumerate())

    def test_the_next_block_arrives_while_the_reader_is_busy(self, hub, small_blocks):
        push_pages(hub, 4000, 100)
        documents = HubSource(REPO).readers()[0]()
        assert len(list(islice(documents, 2000))) == 2000
        deadline = time.monotonic() + 10
        # 2 MB have been read, and the footer has 0.1 MB.
        while hub.sent.total() < 2_100_000 + ahead.LARGE_BLOCK_BYTES:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        documents.close()
        assert hub.sent.total() < 2_200_000 + 2 * ahead.LARGE_BLOCK_BYTES

    @pytest.mark.slow
    @pytest.mark.parametrize("group_rows", [100, 24_000])
    def test_memory_does_not_grow_with_the_file_or_its_row_groups(self, hub, small_blocks, group_rows):
        push_pages(hub, 24_000, group_rows)
        (reader,) = scored().readers()
        tracemalloc.start()
        try:
            assert sum(1 for _ in reader()) == 24_000
            assert tracemalloc.get_traced_memory()[1] < 12_000_000
        finally:
            tracemalloc.stop()

    def test_a_failure_in_the_background_is_raised_where_its_rows_are_read(self, hub, small_blocks):
        push_pages(hub, 4000, 100)
        documents = HubSource(REPO).readers()[0]()
        hub.fault = lambda path: 410 if hub.sent.total() > 2_000_000 else None
        assert len(list(islice(documents, 1800))) == 1800
        with pytest.raises(SourceError, match=r"train\.parquet.*410"):
            list(documents)


def lines(word):
    return b"".join(b'{"text": "%s %d"}\n' % (word, number) for number in range(100))


class TestUrls:
    @pytest.mark.parametrize("path", ["/text/a.jsonl", "/text", "@main/text/*", "/tokens", "/tokens/a.bin"])
    def test_a_warm_start_fetches_no_data_and_a_new_commit_is_seen(self, hub, tmp_path, path):
        def push(word):
            megatron(tmp_path / "a.bin", [list(word * 100)])
            files = {f"tokens/{name}": (tmp_path / name).read_bytes() for name in ("a.bin", "a.idx")}
            hub.push(REPO, {"text/a.jsonl": lines(word), **files})

        push(b"old")
        first = tokens(stage(source=URL + path))
        hub.sent.clear()
        assert tokens(stage(source=URL + path)) == first
        assert not hub.sent
        push(b"new")
        assert tokens(stage(source=URL + path)) != first

    def test_only_the_named_token_file_is_fetched_and_only_once(self, hub):
        hub.push(REPO, dict.fromkeys(["a.bin", "b.bin"], b"\1\0" * 500))
        tokens(stage(source=f"{URL}/a.bin"))
        assert hub.sent == {"a.bin": 1000}

    def test_text_is_known_by_its_bytes_as_earlier_stores_and_checkpoints_know_it(self, hub):
        hub.push(REPO, {"a.jsonl": lines(b"a")})
        assert FileSource(f"{URL}/a.jsonl").contents() == {
            f"download-{xxhash.xxh3_128_hexdigest(lines(b'a'))}"
        }

    def test_a_job_stays_on_its_commit_and_lists_a_folder_once(self, hub):
        hub.push(REPO, {f"{number}.txt": b"old\n" for number in range(5)})
        readers = FileSource(URL).readers()
        hub.push(REPO, {f"{number}.txt": b"new\n" for number in range(5)})
        hub.requests.clear()
        assert [document.content for reader in readers for document in reader()] == ["old\n"] * 5
        assert not [path for path in hub.requests if path.startswith("/api")]

    def test_a_warm_cache_outlasts_the_hub(self, hub):
        hub.push(REPO, {"a.jsonl": lines(b"a")})
        first = tokens(stage(source=f"{URL}/a.jsonl"))
        hub.stop()
        with pytest.warns(LMDataWarning, match="seen last time"):
            assert tokens(stage(source=f"{URL}/a.jsonl")) == first
