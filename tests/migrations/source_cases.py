"""Sources whose keys have changed since release f5acfde, as they were given then and as they are now."""

import json
from pathlib import Path

import datasets

from lm_datamodules import CurriculumDataModule, DatasetSource, FileSource, IterableSource, StageDataModule
from tests.support.data import documents

FIXTURE = Path(__file__).parents[1] / "fixtures" / "source_keys3"


class Column(FileSource):
    def __init__(self, path, column):
        super().__init__(path)
        self.column = column

    def read(self, piece):
        return (row[self.column] for row in super().read(piece))


def namesake(module, change):
    def read(self, piece):
        return (change(row["text"]) for row in FileSource.read(self, piece))

    return type("Notes", (FileSource,), {"read": read, "__module__": module})("splits/train.jsonl")


def write_inputs():
    names = ["splits/train.jsonl", "splits/valid.jsonl", "shards/part-0.jsonl", "shards/part-1"]
    for letter, name in zip("ABCD", names, strict=True):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in documents(letter, 30)))


def curriculum(*sources, **settings):
    common = {"seq_len": 16, "batch_size": 4, "val_fraction": 0.1} | settings
    stages = [StageDataModule(name=f"s{n}", source=source, **common) for n, source in enumerate(sources)]
    return CurriculumDataModule(stages=stages, tokenizer="bytes", seed=5)


THEN = {
    "subclass": lambda: curriculum(Column("splits/train.jsonl", "text")),
    "namesakes": lambda: curriculum(namesake("mine", str.upper), namesake("yours", str.lower)),
    "list": lambda: curriculum(IterableSource(documents("L", 30), cache_key="v1")),
    "function": lambda: curriculum(IterableSource(lambda: documents("F", 30), cache_key="v1")),
    "dataset": lambda: curriculum(
        DatasetSource(datasets.Dataset.from_dict({"text": documents("D", 30)}), cache_key="v1")
    ),
    "splits": lambda: curriculum("splits"),
    "splits, validated": lambda: curriculum("splits", val_source="splits/valid.jsonl"),
    "shards": lambda: curriculum("shards"),
}
NOW = THEN | {"splits": lambda: curriculum(["splits"])}
