"""What `decontaminate` and `dedup` cost in `prepare_data` and in the loader.

    python -m benchmarks.cleaning --documents 10000000

The documents are made up, of about 45 bytes. A tenth are copies, and the test set is 10,000 of them. Each
step runs in a fresh process, whose own memory (Linux's RssAnon, without mapped files) is read every 5 ms.
"""

import argparse
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.ordering import own_bytes
from lm_datamodules import LMDataWarning, StageDataModule

_BATCHES, _ROWS, _SEQ_LEN = 3000, 32, 1024
_TEST_DOCUMENTS = 10_000


def write_records(path: Path, numbers: Any) -> None:
    with path.open("w") as file:
        for block in np.array_split(numbers, 100):
            file.writelines(
                f'{{"text":"This is the made-up document number {n}."}}\n' for n in block.tolist()
            )


def measure(folder: Path, settings: dict[str, Any]) -> str:
    warnings.simplefilter("ignore", LMDataWarning)
    shape = {"seq_len": _SEQ_LEN, "batch_size": _ROWS, "tokenizer": "bytes", "cache_dir": folder}
    data = StageDataModule(name="text", source=folder / "text.jsonl", **shape | settings)
    sizes = [own_bytes()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(own_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.process_time()
    data.prepare_data()
    seconds = time.process_time() - start
    done.set()
    peak = (max(sizes) - sizes[0]) / 1e6
    plain = StageDataModule(name="text", source=folder / "text.jsonl", **shape)
    data.setup("fit")
    plain.setup("fit")
    own, usual = np.median(
        [[batch_time(data, epoch), batch_time(plain, epoch)] for epoch in range(9)], axis=0
    )
    return f"{seconds:.2f} s, peak +{peak:.0f} MB, a batch {1e6 * own:.0f} µs, {own / usual:.2f}x a plain one"


def batch_time(data: StageDataModule, epoch: int) -> float:
    start = time.process_time()
    batches = sum(1 for _ in islice(data.train_dataloader(epoch=epoch), _BATCHES))
    return (time.process_time() - start) / batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--documents", type=int, default=10**6)
    count = parser.parse_args().documents
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        numbers = generator.permutation(count) % (count * 9 // 10)
        write_records(folder / "text.jsonl", numbers)
        write_records(folder / "test.jsonl", generator.choice(numbers, _TEST_DOCUMENTS))
        checked = {"test_source": folder / "test.jsonl"}
        steps = {
            "tokenizing, with nothing to compare": {},
            "the default check": checked,
            "a warm start": checked,
            "dedup too": checked | {"dedup": True},
        }
        for label, settings in steps.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                print(f"{label}: {pool.submit(measure, folder, settings).result()}", flush=True)


if __name__ == "__main__":
    main()
