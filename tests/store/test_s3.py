"""Sources and the cache on a real S3 server."""

import logging
import os
import shutil
from types import SimpleNamespace

import pytest

from lm_datamodules.cli import main
from lm_datamodules.errors import SourceError, StoreError
from lm_datamodules.sources import FileSource, files
from lm_datamodules.store.folders import RemoteFolder
from lm_datamodules.terminal import format_size
from tests.store.helpers import build, contents, corpus, expected, ids, jsonl, shard_stamps, shrink
from tests.support.data import documents
from tests.support.hub import parquet
from tests.support.s3 import ACCESS_KEY, SECRET_KEY

REMOTE = "s3://bucket/cache"

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_shards(s3, monkeypatch):
    shrink(monkeypatch, shard=12_000, piece_bytes=30_000)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


@pytest.fixture
def new_node(tmp_path_factory, monkeypatch):
    """Switch to an empty local disk, and return it."""

    def switch():
        folder = tmp_path_factory.mktemp("node")
        monkeypatch.setenv("LM_DATAMODULES_CACHE", str(folder))
        return folder

    return switch


def test_each_node_fetches_only_what_it_needs(s3, source, texts, new_node, encoded):
    assert contents(build(source, REMOTE)) == expected(texts)
    encoded.clear()
    node = new_node()
    assert (
        ids(build(source, REMOTE, max_tokens=100, val_docs=1)["train"]) == expected(texts)["train"][0][:100]
    )
    fetched = shard_stamps(node)
    assert len(fetched) == 2 < len(shard_stamps(s3.folder))
    assert contents(build(source, REMOTE)) == expected(texts)
    assert shard_stamps(node).items() > fetched.items()
    assert not encoded


def test_sources_are_read_from_s3_and_an_edit_rebuilds(s3, texts):
    for name, part in (("a", texts[:400]), ("b", texts[400:])):
        s3.put(f"text/{name}.jsonl", jsonl(part))
    assert contents(build("s3://bucket/text/*.jsonl", REMOTE)) == expected(texts)
    s3.put("text/b.jsonl", jsonl(documents("B", 50)))
    assert contents(build("s3://bucket/text")) == expected(texts[:400] + documents("B", 50))


@pytest.mark.parametrize("piece_bytes", [1 << 20, 64 << 20])
def test_parquet_costs_its_footer_and_the_columns_that_are_read(s3, monkeypatch, piece_bytes):
    monkeypatch.setattr(files, "PIECE_BYTES", piece_bytes)
    records = [{"text": os.urandom(500).hex(), "image": os.urandom(20_000)} for _ in range(500)]
    s3.put("a.parquet", parquet(records))
    readers = FileSource("s3://bucket/a.parquet").readers()
    assert next(readers[0]()).content == records[0]["text"]
    assert len(s3.relay.carried["down"]) < 400_000
    assert [each.content for reader in readers for each in reader()] == [each["text"] for each in records]
    assert len(s3.relay.carried["down"]) < 1_500_000  # Of 10.5 MB.


def test_a_source_cut_off_in_its_download_is_an_error(s3, texts):
    s3.put("a.jsonl", jsonl(texts))
    s3.relay.drop_after("down", 20_000)
    with pytest.raises(SourceError, match=r"s3://bucket/a\.jsonl"):
        build("s3://bucket/a.jsonl", val_fraction=0)
    s3.relay.limits.clear()
    assert contents(build("s3://bucket/a.jsonl", val_fraction=0)) == expected(texts, 0)


def test_an_interrupted_upload_is_not_taken_for_complete(s3, source, texts, encoded, monkeypatch):
    commit, count = RemoteFolder.commit, iter(range(100))

    def second_is_cut(self, temporary, name):
        if next(count) == 1:
            s3.relay.drop_after("up", temporary.stat().st_size // 2)
        commit(self, temporary, name)

    monkeypatch.setattr(RemoteFolder, "commit", second_is_cut)
    with pytest.raises(StoreError, match=f"Can't use the cache at {REMOTE}"):
        build(source, REMOTE)
    s3.relay.limits.clear()
    encoded.clear()
    assert contents(build(source, REMOTE)) == expected(texts)
    assert 0 < len(encoded) < len(texts)


def test_objects_that_a_server_kept_in_part_are_written_again(s3, source, texts, new_node):
    build(source, REMOTE)
    for pattern in ("000000*.shard", "manifest.json"):
        for path in s3.folder.rglob(pattern):
            s3.put(path, path.read_bytes()[:300])
        new_node()
        assert contents(build(source, REMOTE)) == expected(texts)


def test_an_interrupted_download_is_not_taken_for_complete(s3, source, texts, new_node):
    build(source, REMOTE)
    node = new_node()
    s3.relay.drop_after("down", 60_000)
    with pytest.raises(StoreError, match="Can't use the cache"):
        build(source, REMOTE)
    assert list(node.glob("mirrors/*/*/.lock")), "the download had not begun"
    assert not list(node.rglob("*.partial"))
    with pytest.raises(StoreError, match="prepare"):
        corpus(source, REMOTE).open()
    s3.relay.limits.clear()
    assert contents(build(source, REMOTE)) == expected(texts)


def test_a_changed_byte_is_caught_in_the_download_and_can_be_repaired(s3, source, texts, new_node, capsys):
    build(source, REMOTE)
    shard = min(s3.folder.rglob("*.shard"))
    s3.put(shard, b"?" + shard.read_bytes()[1:])
    new_node()
    with pytest.raises(StoreError, match="arrived damaged"):
        build(source, REMOTE)
    with pytest.raises(SystemExit, match="damaged"):
        main(["cache", "verify", "--cache_dir", REMOTE])
    assert contents(build(source, REMOTE)) == expected(texts)
    main(["cache", "verify", "--cache_dir", REMOTE])
    assert not list(s3.folder.rglob("*.damaged"))


def test_too_little_disk_is_reported_before_any_download(source, new_node, monkeypatch):
    build(source, REMOTE)
    node = new_node()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    with pytest.raises(StoreError, match=r"needs 1\d\d\.\d kB in .* which has 50\.0 kB free"):
        build(source, REMOTE)
    assert not shard_stamps(node)


def test_list_and_remove_cover_the_bucket_and_the_local_copy(s3, source, cache, capsys):
    build(source, REMOTE)
    s3.put("cache/stores/notes.txt", b"mine")
    main(["cache", "list", "--cache_dir", REMOTE])
    listed = capsys.readouterr().out
    assert (listed.count("complete"), listed.count("local copy of")) == (4, 2)
    in_bucket = sum(path.stat().st_size for path in s3.folder.glob("cache/stores/*/*"))
    assert f"{format_size(in_bucket)} in {REMOTE}/stores" in listed
    main(["cache", "remove", "--all", "--cache_dir", REMOTE])
    assert [path.name for path in s3.folder.rglob("*") if path.is_file()] == ["notes.txt"]
    assert not shard_stamps(cache)


def test_errors_show_no_credentials(source, monkeypatch):
    with pytest.raises(StoreError) as in_url:
        build(source, f"s3://{ACCESS_KEY}:{SECRET_KEY}@bucket/cache")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"wrong-{SECRET_KEY}")
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
    with pytest.raises(StoreError, match="Check the address and the credentials") as refused:
        build(source, REMOTE)
    for error in (in_url, refused):
        assert "dummy" not in str(error.value)


def test_training_from_s3_leaves_no_credentials_anywhere(s3, texts, tmp_path, cache, caplog, capfd):
    from lm_datamodules import StageDataModule
    from tests.support.training import tiny_gpt, trainer

    caplog.set_level(logging.INFO)
    s3.put("a.jsonl", jsonl(texts))
    settings = {"name": "a", "seq_len": 16, "batch_size": 2, "tokenizer": "bytes", "packing": "best_fit"}
    data = StageDataModule(source="s3://bucket/a.jsonl", cache_dir=REMOTE, **settings)
    fitted = trainer(tmp_path, max_steps=2, limit_val_batches=1, logger=True)
    fitted.fit(tiny_gpt(), data)
    fitted.save_checkpoint(tmp_path / "last.ckpt")
    written = [
        path for folder in (tmp_path, cache, s3.folder) for path in folder.rglob("*") if path.is_file()
    ]
    assert {"last.ckpt", "manifest.json", "hparams.yaml"} <= {path.name for path in written}
    everything = (
        b"".join(path.read_bytes() for path in written) + repr([caplog.text, capfd.readouterr()]).encode()
    )
    assert ACCESS_KEY.encode() in s3.relay.carried["up"]
    assert ACCESS_KEY.encode() not in everything
    assert SECRET_KEY.encode() not in everything
