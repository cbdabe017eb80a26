"""`export`: write each corpus's tokens in another trainer's format."""

from pathlib import Path

from lm_datamodules.cli import COMMANDS
from lm_datamodules.cli.config import load_data
from lm_datamodules.config.parser import config_parser
from lm_datamodules.errors import ConfigError
from lm_datamodules.files.names import is_url
from lm_datamodules.terminal import format_table
from lm_datamodules.token_files.export import FORMATS, check_output, export
from lm_datamodules.token_files.survey import Vocabulary


def main(args: list[str]) -> None:
    parser = config_parser("export", COMMANDS["export"])
    parser.add_argument("--format", choices=FORMATS, required=True, help="The format to write.")
    parser.add_argument("--output", type=str, required=True, help="A new or empty local folder.")
    parser.add_argument(
        "--drop-loss-mask", action="store_true", help="Leave loss masks out, so that every token is a target."
    )
    parser.add_argument(
        "--drop-borders", action="store_true", help="Let documents with no EOS between them run together."
    )
    data, config = load_data(parser, args)
    if is_url(config.output):
        raise ConfigError("--output must be a local folder. Export there, then upload it.")
    output = Path(config.output).expanduser()
    check_output(output)  # Before tokenizing, which may take hours.
    data.prepare_data()
    data.setup("validate")

    tokenizer = data.tokenizer
    eos_id = tokenizer.eos_id if tokenizer.has_eos else None
    written = export(
        {
            stage: {name: split.stream for name, split in splits.items()}
            for stage, splits in data.opened.splits.items()
        },
        output,
        format=config.format,
        vocabulary=Vocabulary(tokenizer.known_as or "unknown", tokenizer.vocab_size, eos_id),
        drop_loss_mask=config.drop_loss_mask,
        drop_borders=config.drop_borders,
    )
    rows = [[each.stage, each.split, f"{each.tokens:,}", each.dtype, output / each.path] for each in written]
    print(format_table([["corpus", "split", "tokens", "dtype", "path"], *rows], left=(0, 1, 3, 4)))
