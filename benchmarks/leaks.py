"""The CPU time and memory of `plan --leaks`, beside the CPU time of `prepare` on the same text.

    python -m benchmarks.leaks FOLDER

FOLDER holds .txt files. If it doesn't exist, Debian's documentation is fetched into it.
"""

import argparse
import json
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path
from statistics import median

from benchmarks.text import fetch_debian_docs, read_documents
from lm_datamodules import LMDataWarning, StageDataModule
from lm_datamodules.analysis.leaks.search import find_leaks


def measure(source: Path, tokenizer: str) -> tuple[float, float, int, int]:
    """The seconds of `prepare` and of the search, the search's peak bytes, and the held-out runs."""
    with tempfile.TemporaryDirectory() as cache:
        data = StageDataModule(
            name="text", source=source, seq_len=1024, batch_size=1, tokenizer=tokenizer, cache_dir=cache
        )
        data.tokenizer.decode(data.tokenizer.encode_batch(["Loading it is off both clocks."])[0])
        start = time.process_time()
        data.prepare_data()
        preparing = time.process_time() - start
        data.setup("fit")
        start = time.process_time()
        (leak,) = find_leaks(data.state.plan)
        searching = time.process_time() - start
        tracemalloc.start()
        find_leaks(data.state.plan)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return preparing, searching, peak, leak.runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizers", nargs="+", default=["openai-community/gpt2", "bytes"])
    parser.add_argument("--copies", type=int, default=1, help="Repeat the text so many times.")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore", LMDataWarning)
    texts = read_documents([fetch_debian_docs(args.folder)], 2**40)
    megabytes = args.copies * sum(len(text.encode()) for text in texts) / 1e6
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "text.jsonl"
        with source.open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts * args.copies)
        for tokenizer in args.tokenizers:
            results = [measure(source, tokenizer) for _ in range(args.repeats)]
            preparing, searching, peak, runs = map(median, zip(*results, strict=True))
            print(
                f"{tokenizer}, {megabytes:.0f} MB: prepare {megabytes / preparing:.0f} MB/s, leaks "
                f"{megabytes / searching:.0f} MB/s ({preparing / searching:.2f} of it), "
                f"peak {peak / 1e6:.0f} MB for {runs:,.0f} held-out runs"
            )


if __name__ == "__main__":
    main()
