"""`prepare`: build the caches, here or on a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager

from lm_datamodules.cli import COMMANDS
from lm_datamodules.cli.config import load_data
from lm_datamodules.config.parser import config_parser
from lm_datamodules.errors import ConfigError, StoreError, import_extra
from lm_datamodules.files.names import redact
from lm_datamodules.terminal import format_table


def main(args: list[str]) -> None:
    parser = config_parser("prepare", COMMANDS["prepare"])
    parser.add_argument("--refresh", action="store_true", help="Look again at what remote sources hold now.")
    parser.add_argument("--scheduler", type=str | None, help="A Dask scheduler's address, to tokenize there.")
    data, config = load_data(parser, args)
    if config.scheduler is not None:
        with _cluster(config.scheduler) as executor:
            data.prepare_data(executor=executor, refresh=config.refresh)
        print("The cache is ready.")
        return
    data.prepare_data(refresh=config.refresh)
    data.setup("validate")
    rows: list[list[object]] = [["corpus", "split", "tokens", "documents", "store"]]
    for name, splits in data.opened.splits.items():
        for split_name, split in splits.items():
            stored = (f"{split.documents:,}", split.store.folder) if split.store else ("-", split.description)
            rows.append([name, split_name, f"{split.stream.tokens:,}", *stored])
    print(format_table(rows, left=(0, 1, 4)))


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    distributed = import_extra("distributed", "dask", "Tokenizing on a cluster")
    try:
        # A malformed address would leave a half-built client, whose finalizer can deadlock a later one.
        distributed.comm.get_address_host_port(address)
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Can't reach a Dask scheduler at {redact(f'{address}: {error}')}. "
            "Start one with `dask scheduler`."
        ) from None
    # Not pure: a piece's result is the files that it writes.
    with client, client.get_executor(pure=False) as executor:
        try:
            yield executor
        except distributed.KilledWorker as error:
            raise StoreError(
                "Dask workers died on one piece of the source until it gave up. See their logs and their "
                "memory limit, then run again: finished shards are kept."
            ) from error
        except CancelledError as error:
            raise StoreError(
                f"The Dask scheduler at {redact(address)} was lost, or cancelled the work. "
                "Run again: finished shards are kept."
            ) from error
