"""DataModules over the fixture's inputs, and digests of all that they serve. Run them inside the fixture."""

import hashlib
import json
from pathlib import Path

import numpy as np

from lm_datamodules import (
    CurriculumDataModule,
    FileSource,
    HubSource,
    IterableSource,
    RandomTokenSource,
    Source,
    StageDataModule,
    TokenArraySource,
    TokenFileSource,
)
from tests.support.data import documents

FIXTURE = Path(__file__).parents[1] / "fixtures" / "release1"


class Squares(Source):
    def fingerprint(self):
        return "v1"

    def pieces(self):
        return range(3)

    def read(self, piece):
        return ({"text": f"{n} squared is {n * n}"} for n in range(30 * piece, 30 * piece + 30))


class Shouting(FileSource):
    def read(self, piece):
        return (row["text"].upper() for row in super().read(piece))


SOURCES = {
    **{name: lambda name=name: f"inputs/{name}" for name in ("a.txt", "a.csv", "a.tsv", "a.json", "a.jsonl")},
    **{
        name: lambda name=name: f"inputs/{name}" for name in ("a.parquet", "a.arrow", "a.txt.bz2", "a.csv.xz")
    },
    **{name: lambda name=name: f"inputs/{name}" for name in ("a.jsonl.gz", "a.jsonl.zst", "chat.jsonl")},
    **{name: lambda name=name: f"inputs/{name}" for name in ("nanogpt.bin", "megatron", "a.npy")},
    **{name: lambda name=name: f"inputs/{name}" for name in ("texts", "llmc")},
    "datatrove": lambda: TokenFileSource("inputs/datatrove", check_tokenizer=False),  # It names GPT-2.
    "glob": lambda: "inputs/texts/**/part*",
    "list": lambda: ["inputs/b.jsonl", "inputs/texts/part10.txt", "inputs/a.csv"],
    "lines": lambda: FileSource("inputs/a.txt", split="lines", max_docs=60),
    "filtered": lambda: FileSource("inputs/a.csv", filters={"n": {"at_least": 1}}, fraction_range=(0.1, 0.9)),
    "assistant": lambda: FileSource("inputs/chat.jsonl", assistant_only=True, include_reasoning=True),
    "token glob": lambda: TokenFileSource("inputs/llmc/*.bin", format="llmc"),
    "array": lambda: TokenArraySource(np.arange(900) * 7 % 258),
    "random": lambda: RandomTokenSource(tokens=3000, seed=3),
    "iterable": lambda: IterableSource(iter(documents("I", 50)), cache_key="v1"),
    "custom": Squares,
    "subclass": lambda: Shouting("inputs/a.jsonl"),
    "hub parquet": lambda: HubSource("owner/parquet", val_split="validation"),
    "hub jsonl": lambda: HubSource("owner/jsonl"),
}
MODES = {
    "plain": {},
    "positions": {"position_ids": True, "drop_last": False},
    "best_fit": {"packing": "best_fit", "position_ids": True, "seq_len": 72, "batch_format": "hf"},
    "sliding": {"stride": 11, "shuffle": False, "batch_format": "tuple", "max_tokens": 700},
}


def publish(hub):
    read = {name: Path("inputs", name).read_bytes() for name in ("a.parquet", "a.jsonl.gz", "b.jsonl")}
    hub.push("owner/parquet", {"train.parquet": read["a.parquet"], "validation.parquet": read["a.parquet"]})
    hub.push("owner/jsonl", {"train-0.jsonl.gz": read["a.jsonl.gz"], "train-1.jsonl.gz": read["a.jsonl.gz"]})


def stage(name, source, **settings):
    usual = {"seq_len": 16, "batch_size": 3, "val_fraction": 0.1}
    return StageDataModule(name=name, source=source, **usual | settings)


def lone(source, mode):
    as_released = {"holdout": "tail", "packing": "concat", "val_docs": 1000, "decontaminate": False}
    return stage("a", SOURCES[source](), tokenizer="bytes", epochs=2, seed=5, **as_released | MODES[mode])


A, B, CHAT, TOKENS = "inputs/a.jsonl", "inputs/b.jsonl", SOURCES["assistant"], "inputs/megatron"
REPLAY = {"replay_from": ["a"], "replay_ratio": 0.3}
CURRICULA = {
    "lengths": lambda: [stage("a", A, seq_len=[16, 24, 16])],
    "short epochs": lambda: [stage("a", A, tokens_per_epoch=1500, epochs=5)],
    "replay": lambda: [stage("a", A), stage("b", B, seq_len=24, epochs=4, **REPLAY)],
    "one source twice": lambda: [stage("a", A), stage("b", A, seq_len=32, tokens_per_epoch=900)],
    "every kind": lambda: [
        stage("a", A, drop_last=False),
        stage("chat", CHAT(), epochs=0, packing="best_fit"),
        stage("tokens", TOKENS, epochs=0),
        stage("bare", "inputs/nanogpt.bin", epochs=0, shuffle=False),
        stage("b", B, seq_len=80, position_ids=True, mix={"a": 0.1, "chat": 0.2, "tokens": 0.1, "bare": 0.1}),
    ],
}
# In these, release 1 serves some text twice before the rest has come once.
REPEATING = {
    "growing": lambda: [stage("a", A, seq_len=[8, 16, 32], tokens_per_epoch=960)],
    "half, then replay": lambda: [
        stage("a", A, tokens_per_epoch=960),
        stage("b", B, seq_len=32, tokens_per_epoch=960, **REPLAY),
        stage("c", A, seq_len=24, tokens_per_epoch=720),
    ],
}


def curriculum(name):
    return CurriculumDataModule(stages=(CURRICULA | REPEATING)[name](), tokenizer="bytes", seed=5)


def digest(loader):
    batches = [batch if isinstance(batch, dict) else dict(enumerate(batch)) for batch in loader]
    plain = [{key: [str(each.dtype), each.tolist()] for key, each in batch.items()} for batch in batches]
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


def served(data):
    validation = data.val_dataloader()
    return {
        "keys": [
            split.store and split.store.folder.path.name
            for splits in data.opened.splits.values()
            for split in splits.values()
        ],
        "train": [digest(data.train_dataloader(epoch=epoch)) for epoch in range(data.num_epochs)],
        "val": list(map(digest, validation.values() if isinstance(validation, dict) else [validation])),
    }
