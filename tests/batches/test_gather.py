"""Every kind of batch against a token-by-token reference, on random mixes of files of every sort."""

import random
from itertools import accumulate, chain, islice, pairwise

import numpy as np
import pytest

from lm_datamodules import CurriculumDataModule, StageDataModule, TokenArraySource, inspect
from lm_datamodules.errors import StoreError
from tests.support import token_files
from tests.support.data import EOS, ready, stage
from tests.support.reading import lines_run


class Written:
    """Random documents in several files of a random format, and what is true of each token."""

    def __init__(self, folder, chooser, longest):
        documents = [
            [*chooser.choices(range(256), k=chooser.choice([0, 1, 3, chooser.randrange(longest)])), EOS]
            for _ in range(60)
        ]
        self.ids = list(chain(*documents))
        self.starts, self.mask = set(accumulate(map(len, documents))), [1] * len(self.ids)
        kind, dtype = chooser.choice(["llmc", "megatron", "datatrove"]), chooser.choice(["<u2", "<u4"])
        if kind == "llmc":  # Its documents cross files, and begin with EOS.
            self.starts = {at for at, token in enumerate(self.ids) if token == EOS}
            cuts = sorted(chooser.sample(range(1, len(self.ids)), 9))
            for number, (start, stop) in enumerate(pairwise([0, *cuts, len(self.ids)])):
                token_files.llmc(folder / f"{number}.bin", self.ids[start:stop], dtype)
            return
        self.mask = []
        for number in range(6):
            part = documents[10 * number : 10 * number + 10]
            loss = [int(chooser.random() < 0.7) for _ in chain(*part)]
            masked = kind == "datatrove" and chooser.random() < 0.7
            self.mask += loss if masked else [1] * len(loss)
            if kind == "megatron":
                token_files.megatron(folder / f"{number}.bin", part, dtype.replace("u4", "i4"))
            else:
                index = chooser.random() < 0.5
                token_files.datatrove(folder / f"{number}.ds", part, dtype, loss if masked else None, index)

    def row(self, spans, packed, seq_len, shift):
        cells = []  # (token, label, whether positions restart)
        for number, (start, stop) in enumerate(spans):
            for at in range(start, stop):
                is_target = self.mask[at] and not (number and at == start)
                restarts = at == start or (not packed and at in self.starts)
                cells.append((self.ids[at], self.ids[at] if is_target else -100, restarts))
        cells += [(0, -100, at == 0) for at in range(seq_len + 1 - len(cells))]
        positions = accumulate(cells[:-1], lambda last, cell: 0 if cell[2] else last + 1, initial=0)
        labels = [label for _, label, _ in cells[shift : shift + seq_len]]
        return [token for token, _, _ in cells[:-1]], labels, list(positions)[1:]


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_gives_the_rows_of_the_reference(seed, tmp_path):
    chooser = random.Random(seed)
    seq_len = 20_000 if seed % 20 == 0 else chooser.choice([1, 2, 7, 16, 70, 300])
    written = {name: Written(tmp_path / name, chooser, 3 * seq_len + 9) for name in "ab"}
    packing = {name: chooser.choice(["concat", "best_fit"]) for name in "ab"}
    common = {"seq_len": seq_len, "batch_size": chooser.randint(1, 5), "val_fraction": 0, "drop_last": False}
    own = {"a": {"mix": {"b": 0.4}, "position_ids": True}, "b": {"epochs": 0}}
    stages = [
        StageDataModule(name=name, source=tmp_path / name, packing=packing[name], **common, **own[name])
        for name in "ab"
    ]
    batch_format = chooser.choice(["dict", "hf"])
    data = ready(CurriculumDataModule(stages=stages, tokenizer="bytes", batch_format=batch_format))
    shift, epoch = int(batch_format == "dict"), data.state.plan.schedule[0]
    numbers, places = data.state.plan.order[0](np.arange(epoch.rows))
    expected = []
    for number, place in zip(numbers.tolist(), places.tolist(), strict=True):
        name, windows = "ab"[number], data.opened.windows(epoch.draws[number].key)
        spans = np.column_stack(windows.spans(np.array([place]))[1:]).tolist()
        expected.append(written[name].row(spans, packing[name] == "best_fit", seq_len, shift))
    expected += [written["a"].row([], False, seq_len, shift)] * (-epoch.rows % common["batch_size"])
    keys = ("input_ids", "labels", "position_ids")
    served = [zip(*(batch[key].tolist() for key in keys), strict=True) for batch in data.train_dataloader()]
    assert list(chain(*served)) == expected
    if seq_len < 1000:
        rows = inspect(data, 0).batches[0].rows
        assert [(row.input_ids, row.labels) for row in rows] == [row[:2] for row in expected[: len(rows)]]


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_long_row_of_tiny_documents_takes_no_loop_over_them(packing):
    source = TokenArraySource(np.tile([1, 2, 3, EOS], 100_000))
    data = stage(source=source, seq_len=131_072, batch_size=1, position_ids=True, packing=packing)
    batches = []
    documents_in_a_row = 131_072 / 4
    assert lines_run(lambda: batches.extend(islice(data.train_dataloader(), 1))) < documents_in_a_row
    assert batches[0]["position_ids"][0, :8].tolist() == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("value", [-5, 10**12, 399])
def test_a_damaged_table_is_an_error_and_never_a_read_outside_the_file(cache, value):
    def opened():
        return stage(source=TokenArraySource([1, 2, 3, EOS] * 200), packing="best_fit", drop_last=False)

    opened()
    for path in cache.glob("rows/*.rows"):
        table = np.memmap(path, "<i8", "r+")
        table[1] = value
        table.flush()
    with pytest.raises(StoreError, match="cache verify"):
        list(opened().train_dataloader())
