"""What a `set_mix` costs, and a resume with many of them: `python -m benchmarks.steering`.

Three corpora of random tokens in one stage, steered in a plain loop. Times are the process's CPU time.
"""

import argparse
import tempfile
import time
import warnings
from statistics import median

from lm_datamodules import Corpus, CurriculumDataModule, LMDataWarning, RandomTokenSource, StageDataModule

_NAMES = "abc"


def curriculum(epochs: int, cache: str) -> CurriculumDataModule:
    corpora = [
        Corpus(name=name, source=RandomTokenSource(tokens=10**6, seed=seed))
        for seed, name in enumerate(_NAMES)
    ]
    mix = dict.fromkeys(_NAMES, 1.0)
    stage = StageDataModule(
        name="all", mix=mix, epochs=epochs, tokens_per_epoch="4M", seq_len=64, batch_size=4
    )
    data = CurriculumDataModule(corpora=corpora, stages=[stage], tokenizer="bytes", cache_dir=cache)
    data.prepare_data()
    return data


def measure(epochs: int, decisions: int, cache: str) -> str:
    data = curriculum(epochs, cache)
    start = time.process_time()
    data.setup("fit")
    setup = time.process_time() - start

    loader = data.train_dataloader(epoch=0)
    batches = iter(loader)
    times = []
    for number in range(decisions):
        start = time.process_time()
        data.set_mix({"a": 1, "b": 1, "c": 1 + number % 7})
        next(batches)
        times.append(time.process_time() - start)

    resumed = curriculum(epochs, cache)
    resumed.setup("fit")
    state = loader.state_dict()
    start = time.process_time()
    resumed.train_dataloader(epoch=0).load_state_dict(state)
    resume = time.process_time() - start
    decision = 1e3 * median(times)
    return f"setup {setup:.2f} s, a decision and its batch {decision:.1f} ms, resume {resume:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--decisions", type=int, default=100)
    args = parser.parse_args()
    warnings.simplefilter("ignore", LMDataWarning)  # The corpora are read many times over.
    with tempfile.TemporaryDirectory() as cache:
        for epochs in args.epochs:
            print(f"{epochs:,} epochs: {measure(epochs, args.decisions, cache)}", flush=True)


if __name__ == "__main__":
    main()
