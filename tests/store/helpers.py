"""Build and read stores through `CorpusSources`, here or in a child process. Nothing here imports torch."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import xxhash

from lm_datamodules.settings import StageSettings
from lm_datamodules.sources import files
from lm_datamodules.store import piece
from lm_datamodules.store.corpus import CorpusSources
from lm_datamodules.store.folders import Cache
from lm_datamodules.tokenization import load_tokenizer
from tests.support.data import EOS

ROOT = Path(__file__).parents[2]


def corpus(source, cache=None, tokenizer="bytes", val_source=None, **settings):
    stage = StageSettings(**{"name": "a", "seq_len": 8, "batch_size": 1, "val_fraction": 0.1} | settings)
    given = {"train": source} | ({} if val_source is None else {"val": val_source})
    return CorpusSources(stage, given, load_tokenizer(tokenizer), Cache(cache and str(cache)))


def build(source, cache=None, executor=None, **settings):
    """The opened splits."""
    made = corpus(source, cache, **settings)
    made.prepare(executor)
    return made.open()


def ids(split):
    return split.stream.read(0, split.stream.tokens).tolist()


def contents(splits):
    """Each split's tokens and document ends."""
    return {
        name: (ids(split), split.stream.document_ends(0, split.stream.tokens).tolist())
        for name, split in splits.items()
    }


def is_held_out(text, fraction=0.1):
    return xxhash.xxh3_64_intdigest(text.encode()) < fraction * 2**64


def expected(texts, fraction=0.1):
    """`contents` for short texts and the "bytes" tokenizer, worked out without the store."""
    sides = {"train": ([], []), "val": ([], [])}
    for text in texts:
        tokens, ends = sides["val" if is_held_out(text, fraction) else "train"]
        tokens += [*text.encode(), EOS]
        ends.append(len(tokens))
    return {name: side for name, side in sides.items() if side[0]}


def shrink(monkeypatch, shard=2000, batch=1000, piece_bytes=10_000):
    """Make a small source span many batches, shards and pieces."""
    monkeypatch.setattr(piece, "SHARD_TOKENS", shard)
    monkeypatch.setattr(piece, "BATCH_CHARACTERS", batch)
    monkeypatch.setattr(files, "PIECE_BYTES", piece_bytes)


def shard_stamps(folder):
    """What changes when a shard under `folder` is written again."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).rglob("*.shard")}


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def flip_bit(path, offset=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.001)


@contextmanager
def child(source, **job):
    """A running tests.store.child that has finished its imports. It starts work on `go`."""
    command = [sys.executable, "-m", "tests.store.child", json.dumps({"source": source, **job})]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
            yield process
        finally:
            process.kill()


def go(process):
    process.stdin.write("\n")
    process.stdin.flush()


def outcome(process):
    """What the child built, as `contents` gives it, or its error's message."""
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    result = json.loads(output.splitlines()[-1])
    return result if isinstance(result, str) else {name: tuple(side) for name, side in result.items()}


def run_child(source, **job):
    with child(source, **job) as process:
        go(process)
        return outcome(process)
