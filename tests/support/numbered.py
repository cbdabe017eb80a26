"""Corpora in which no token occurs twice, so that a row says which text it is."""

import random
from functools import cache

from tokenizers import Tokenizer, models, pre_tokenizers

from lm_datamodules import Corpus, CurriculumDataModule, IterableSource, StageDataModule
from tests.support.data import ready

NAMES, ROOM = "abcd", 5000


@cache
def tokenizer():
    words = {f"w{number}": number for number in range(len(NAMES) * ROOM)}
    made = Tokenizer(models.WordLevel(words, unk_token="w0"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return made


def source(name, tokens=2001):
    chooser, start, texts = random.Random(name), NAMES.index(name) * ROOM + 1, []
    stop = start + tokens
    while start < stop:
        end = min(stop, start + chooser.randint(5, 40))
        texts.append(" ".join(f"w{number}" for number in range(start, end)))
        start = end
    return IterableSource(texts, cache_key=f"{name}{tokens}")


def data_settings(text, tokens=2001, **settings):
    return {"source": source(text, tokens), "add_eos": False, "val_fraction": 0} | settings


def corpus(name, text=None, **settings):
    return Corpus(name=name, **data_settings(text or name, **settings))


def stage(name, text=None, **settings):
    """With `text`, it has that corpus as its own source."""
    settings = {"seq_len": 10, "batch_size": 1} | settings
    return StageDataModule(name=name, **(data_settings(text, **settings) if text else settings))


def curriculum(*stages, corpora=None, **shared):
    return CurriculumDataModule(stages=list(stages), corpora=corpora, tokenizer=tokenizer(), **shared)


def name_of(row):
    return NAMES[row[0] // ROOM]


def targets(loader):
    """Each row's targets. Padding and blank rows are left out."""
    rows = ([token for token in row if token >= 0] for batch in loader for row in batch["labels"].tolist())
    return [row for row in rows if row]


def epochs(data):
    return epochs_as_set_up(ready(data))


def epochs_as_set_up(data):
    return [targets(data.train_dataloader(epoch=epoch)) for epoch in range(data.num_epochs)]


def served(data):
    return [row for epoch in epochs(data) for row in epoch]
