"""What rebuilds, what is reused, and the cache commands."""

import json
import shutil
import struct
from pathlib import Path

import fsspec
import numpy as np
import pytest
import xxhash

from lm_datamodules.batches.row_table import RowTable
from lm_datamodules.cli import main
from lm_datamodules.errors import ConfigError, LMDataWarning, StoreError
from lm_datamodules.sources import FileSource, IterableSource
from lm_datamodules.sources.tokens import TokenArraySource
from lm_datamodules.store.folders import Cache
from lm_datamodules.terminal import format_size
from lm_datamodules.tokenization import load_tokenizer
from tests.store.helpers import build, contents, corpus, expected, flip_bit, ids, shard_stamps
from tests.support.data import write_jsonl
from tests.support.tokenizers import CHATML, write_tokenizer

pytestmark = pytest.mark.usefixtures("small")


def folder_of(splits, split="train"):
    return splits[split].store.folder.path


def test_what_decides_the_tokens_rebuilds(source, texts, tmp_path):
    changes = [
        {},
        {"source": FileSource(source, filters={"text": {"contains_any": ["river"]}})},
        {"source": FileSource(source, filters={"text": {"contains_any": ["stone"]}})},
        {"tokenizer": write_tokenizer(tmp_path / "one")},
        {"tokenizer": write_tokenizer(tmp_path / "two", normalizer={"type": "Lowercase"})},
        {"tokenizer": load_tokenizer("bytes", eos_token="\n")},
        {"add_bos": True},
        {"add_eos": False},
        {"val_fraction": 0.2},
    ]
    built = [build(**{"source": source} | change) for change in changes]
    assert len({tuple(ids(splits["train"])) for splits in built}) == len(changes)
    edited = [text.replace("river", "rover") for text in texts]
    assert contents(build(write_jsonl(Path(source), edited))) == expected(edited)


@pytest.mark.parametrize(
    ("template", "role"), [(None, "eos_token"), ("{{ bos_token }}" + CHATML, "bos_token")]
)
def test_a_token_that_only_the_chat_template_writes_rebuilds(tmp_path, template, role):
    folder = write_tokenizer(tmp_path / "bpe", chat_template=template)
    source = IterableSource([{"messages": [{"role": "user", "content": "Hi"}]}], cache_key="k")
    for token, id_ in (("<|thinking|>", 272), ("<|/thinking|>", 273)):
        tokenizer = load_tokenizer(folder, **{role: token})
        assert id_ in ids(build(source, tokenizer=tokenizer, add_eos=False, val_fraction=0)["train"])


def test_nothing_else_rebuilds(source, tmp_path, cache, encoded):
    bpe = write_tokenizer(tmp_path / "bpe")
    first, stamps = contents(build(source, tokenizer=bpe)), shard_stamps(cache)
    encoded.clear()
    moved = shutil.move(source, tmp_path / "moved.jsonl")
    settings = {"name": "b", "seq_len": 99, "batch_size": 7, "packing": "best_fit", "shuffle": False}
    assert contents(build(moved, tokenizer=shutil.move(bpe, tmp_path / "elsewhere"), **settings)) == first
    assert shard_stamps(cache) == stamps
    copy = shutil.copytree(cache, tmp_path / "copy")
    assert contents(build(moved, copy, tokenizer=tmp_path / "elsewhere")) == first
    assert not encoded


def test_a_larger_budget_tokenizes_only_the_new_part(source, texts, encoded):
    whole, counts = expected(texts)["train"][0], []
    for budget in (3000, 20_000, 100, None):
        assert ids(build(source, max_tokens=budget, val_docs=2)["train"]) == whole[:budget]
        counts.append(len(encoded))
    assert 0 < counts[0] < counts[1] == counts[2] < counts[3]
    assert counts[0] < len(texts) / 5
    assert len(encoded) == len(set(encoded))


def test_extending_a_store_leaves_its_reader_alone(source, texts, cache):
    reader = build(source, max_tokens=9000)["train"]
    before, stamps = (
        reader.stream.read(0, 10).tolist(),
        shard_stamps(cache),
    )  # Later shards aren't mapped yet.
    build(source)
    assert shard_stamps(cache).items() > stamps.items()
    assert ids(reader) == expected(texts)["train"][0][:9000]
    assert ids(reader)[:10] == before
    assert build(source, max_tokens=9000)["train"].identity == reader.identity


@pytest.mark.parametrize("place", [0, 4, -1])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_lost_shard_is_caught_on_opening_and_rebuilt_alone(source, texts, encoded, capsys, place, damage):
    store = build(source)["train"].store
    shard = [shard for shard in store.manifest.shards if shard.tokens][place]
    damage(store.folder.path / shard.name)
    with pytest.raises(StoreError, match=f"{shard.name} is missing or truncated.*prepare"):
        corpus(source).open()
    main(["cache", "list"])
    assert "damaged" in capsys.readouterr().out
    encoded.clear()
    assert contents(build(source)) == expected(texts)
    assert len(encoded) == shard.documents
    main(["cache", "verify"])


@pytest.mark.parametrize("where", ["tokens", "index", "footer", "length", "magic", "manifest", "swapped"])
def test_verify_finds_a_flipped_bit_and_prepare_repairs_it(source, texts, cache, capsys, where):
    store = build(source)["train"].store
    shard, folder = store.manifest.shards[1], store.folder.path
    offsets = {"tokens": 5, "index": shard.data_size - 1, "footer": -40, "length": -24, "magic": -1}
    if where == "manifest":
        flip_bit(folder / "manifest.json", (folder / "manifest.json").read_text().index('"tokens": ') + 10)
    elif where == "swapped":  # A whole shard, in the wrong place.
        shutil.copy(folder / store.manifest.shards[0].name, folder / shard.name)
    else:
        flip_bit(folder / shard.name, offsets[where])
    with pytest.raises(SystemExit, match=r"1 store\(s\) are damaged"):
        main(["cache", "verify"])
    assert ("manifest.json" if where == "manifest" else shard.name) in capsys.readouterr().out
    assert contents(build(source)) == expected(texts)
    main(["cache", "verify"])
    assert capsys.readouterr().out.count("  ok\n") == 2
    assert not list(cache.rglob("*.damaged"))


def test_damage_beyond_the_budget_is_struck_off(source, texts):
    flip_bit(max(folder_of(build(source)).glob("*.shard")))
    with pytest.raises(SystemExit):
        main(["cache", "verify"])
    build(source, max_tokens=100)
    main(["cache", "verify"])
    assert contents(build(source)) == expected(texts)


def test_a_damaged_packing_table_is_found_and_rebuilt(source):
    split = build(source)["train"]
    index = RowTable(split, 128, Cache())
    index.build()
    whole = index.path.read_bytes()
    flip_bit(index.path, 8)
    with pytest.raises(SystemExit):
        main(["cache", "verify"])
    with pytest.raises(StoreError, match="packing table"):
        len(index)
    index.build()
    assert index.path.read_bytes() == whole
    assert not list(index.path.parent.glob("*.damaged"))


def test_list_shows_state_size_and_counts(source, texts, capsys):
    splits = build(source, val_docs=3)
    main(["cache", "list"])
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    tokens, ends = expected(texts)["train"]
    size = sum(path.stat().st_size for path in folder_of(splits).iterdir())
    figures = f"complete {size / 1000:.1f} kB {len(tokens):,} {len(ends)} a (train): {source}"
    assert lines[folder_of(splits).name[:12]].split()[1:] == figures.split()
    assert "partial" in lines[folder_of(splits, "val").name[:12]]


def test_list_says_what_else_takes_room(source, cache, capsys):
    files = fsspec.filesystem("memory")
    files.pipe_file("/listed/train.bin", np.tile(np.arange(256, dtype="<u2"), 10).tobytes())
    try:
        build("memory://listed/train.bin")
        remote = build(source, "memory://listed/cache")
    finally:
        files.rm("/listed", recursive=True)
    table = RowTable(build(TokenArraySource(list(range(250)) * 6))["train"], 16, Cache())
    table.build()
    copies = sum(path.stat().st_size for path in folder_of(remote).parent.glob("*/*"))
    main(["cache", "list"])
    listed = " ".join(capsys.readouterr().out.split())
    assert "There are no stores" in listed
    assert f"5.1 kB token files fetched from URLs {cache / 'inputs'}" in listed
    assert "3.0 kB token arrays from Python" in listed
    assert f"{format_size(table.path.stat().st_size)} best-fit tables" in listed
    assert f"{format_size(copies)} local copies of a remote cache's stores" in listed
    assert "fingerprints" in listed


def test_verify_covers_the_tables_of_ready_made_tokens():
    table = RowTable(build(TokenArraySource(list(range(250))))["train"], 16, Cache())
    table.build()
    flip_bit(table.path, 8)
    with pytest.raises(SystemExit, match=r"1 best-fit table\(s\) are damaged"):
        main(["cache", "verify"])
    table.build()
    main(["cache", "verify"])


def test_a_mistyped_folder_does_not_pass_verify(tmp_path):
    with pytest.raises(SystemExit, match="Nothing was verified"):
        main(["cache", "verify", "--cache_dir", str(tmp_path / "cahce")])


def test_remove_deletes_only_stores(source, cache):
    splits = build(source)
    train, val = folder_of(splits), folder_of(splits, "val")
    (cache / "stores" / "mine").mkdir()
    others = [
        cache / "a.txt",
        cache / "stores/a.shard",
        cache / "stores/mine/manifest.json",
        train / "uv.lock",
    ]
    for path in others:
        path.write_text("{}")
    for args in ([], ["mine"], [".."], [""], [val.name, "--all"]):
        with pytest.raises(SystemExit, match="error"):
            main(["cache", "remove", *args])
    main(["cache", "remove", val.name[:12]])
    assert not val.exists()
    assert (train / "manifest.json").exists()
    main(["cache", "remove", "--all"])
    assert [path.name for path in train.iterdir()] == ["uv.lock"]
    assert all(path.exists() for path in others)


def test_a_newer_format_is_refused_by_name_and_left_alone(source, cache, capsys):
    folder = folder_of(build(source))
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"format": 2}))
    for attempt in (corpus(source).prepare, corpus(source).open, corpus(str(folder)).open):
        with pytest.raises(StoreError, match="has format 2, and this release reads up to format 1"):
            attempt()
    with pytest.raises(SystemExit, match="format 2"):
        main(["cache", "verify"])
    main(["cache", "list"])
    output = capsys.readouterr().out
    assert "  ok\n" in output
    assert "newer format" in output
    assert json.loads((folder / "manifest.json").read_text())["format"] == 2


def test_a_store_trains_from_a_plain_path_without_its_text(source, texts, tmp_path, cache):
    splits = build(source)
    train, val = (str(shutil.move(folder_of(splits, name), tmp_path / name)) for name in ("train", "val"))
    Path(source).unlink()
    assert contents(build(train, val_source=val)) == expected(texts)
    tokens = expected(texts)["train"][0]
    cut, tail = len(tokens) * 9 // 10, build(train, max_tokens=500)
    assert (ids(tail["train"]), ids(tail["val"])) == (tokens[:500], tokens[cut:])
    assert not shard_stamps(cache)
    with pytest.raises(ConfigError, match=r"another tokenizer \(bytes\)"):
        build(train, tokenizer="chars")
    min(Path(train).glob("*.shard")).unlink()
    with pytest.raises(StoreError, match="damaged"):
        build(train)


@pytest.mark.filterwarnings("error::lm_datamodules.LMDataWarning")
def test_a_partial_store_as_a_plain_path_says_so_where_that_matters(source):
    folder = str(folder_of(build(source, max_tokens=100)))
    build(folder, max_tokens=100, val_fraction=0)
    with pytest.raises(ConfigError, match=r"only the first .* set `max_tokens`"):
        build(folder)
    for settings in ({"max_tokens": 100}, {"max_tokens": 10**9, "val_fraction": 0}):
        with pytest.warns(LMDataWarning, match="only the first"):
            build(folder, **settings)
    with pytest.warns(LMDataWarning, match="only the first"):
        build(source, val_source=folder, max_tokens=100)


def test_a_chained_url_is_not_taken_for_a_folder():
    with pytest.raises(ConfigError, match="one URL"):
        Cache("simplecache::memory://cache")


def test_the_files_are_laid_out_as_documented(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["ab", "é"])
    folder = folder_of(build(path, val_fraction=0))
    manifest = json.loads((folder / "manifest.json").read_text())
    recipe = json.dumps(manifest["recipe"], sort_keys=True, separators=(",", ":"))
    assert (manifest["format"], folder.name) == (1, xxhash.xxh3_128_hexdigest(recipe.encode()))
    data = (folder / "000000of1-000000000-000000002-last.shard").read_bytes()
    length, footer_hash, magic = struct.unpack("<QQ8s", data[-24:])
    body, footer = data[: -24 - length], data[-24 - length : -24]
    assert (magic, footer_hash) == (b"LMDSHARD", xxhash.xxh3_64_intdigest(footer))
    assert json.loads(footer)["origins"] == [path]
    assert manifest["shards"][0]["checksum"] == xxhash.xxh3_128_hexdigest(body)
    assert np.frombuffer(body, "<u2", 8).tolist() == [97, 98, 257, 195, 169, 257, 0, 0]
    hashes = [xxhash.xxh3_64_intdigest(text.encode()) for text in ("ab", "é")]
    assert np.frombuffer(body[16:], "<u8").tolist() == [3, 6, *hashes, 2, 2, 0, 0, 1, 2]
