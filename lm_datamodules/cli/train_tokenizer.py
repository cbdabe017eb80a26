"""`train-tokenizer`: train a byte-level BPE on the stages' training text."""

from collections.abc import Iterator
from pathlib import Path

from lm_datamodules.cli import COMMANDS
from lm_datamodules.cli.config import load_data
from lm_datamodules.config.parser import config_parser
from lm_datamodules.datamodules.base import BaseDataModule
from lm_datamodules.errors import naming, printable
from lm_datamodules.store.corpus import CorpusSources
from lm_datamodules.store.folders import Cache
from lm_datamodules.tokenization import load_tokenizer
from lm_datamodules.tokenization.training import train_bpe


def main(args: list[str]) -> None:
    parser = config_parser("train-tokenizer", COMMANDS["train-tokenizer"])
    parser.add_argument("--output", type=str, required=True, help="The folder for the tokenizer's files.")
    parser.add_argument("--vocab_size", type=int, required=True, help="Ids in all, special tokens included.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a tokenizer that is there.")
    data, config = load_data(parser, args)
    train_bpe(_training_texts(data), config.vocab_size, Path(config.output), overwrite=config.overwrite)
    print(printable(f"Wrote {config.output}. Use it with --data.tokenizer {config.output}"))


def _training_texts(data: BaseDataModule) -> Iterator[str]:
    # The config's own tokenizer may be the one still to be trained.
    tokenizer = load_tokenizer("bytes")
    cache = Cache(data.shared.cache_dir)
    trained = {name for stage in data.stage_settings() if stage.seq_lens for name in stage.drawn}
    for settings, sources in data.declared():
        if settings.name in trained:
            with naming(settings):
                yield from CorpusSources(settings, sources, tokenizer, cache).training_texts()
