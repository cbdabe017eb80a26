"""`cache list|verify|remove`."""

import argparse

from lm_datamodules.cli import COMMANDS
from lm_datamodules.errors import ConfigError, StoreError, printable
from lm_datamodules.files.writing import CACHE_VARIABLE
from lm_datamodules.store import maintenance
from lm_datamodules.store.folders import Cache, LocalFolder
from lm_datamodules.terminal import format_size, format_table

_SHORT_KEY = 12


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="lightning cache", description=COMMANDS["cache"])
    parser.add_argument("action", choices=("list", "verify", "remove"))
    parser.add_argument("keys", nargs="*", metavar="KEY", help="The start of a store's key, as listed.")
    parser.add_argument("--all", action="store_true", help="Remove every store.")
    parser.add_argument("--cache_dir", help=f"Unset, ${CACHE_VARIABLE}, else ~/.cache/lm-datamodules.")
    options = parser.parse_intermixed_args(args)
    if options.action == "remove" and bool(options.keys) == options.all:
        raise ConfigError("Say what to remove: either keys from `lightning cache list`, or --all.")
    cache = Cache(options.cache_dir)
    stores = maintenance.list_stores(cache, options.keys)
    if not stores:
        print(printable(f"There are no stores in {cache.stores}"))
    if options.action == "list":
        if stores:
            _list(stores, cache)
        if not options.keys:
            _list_extras(maintenance.list_extras(cache))
    elif options.action == "verify":
        _verify(stores, None if options.keys else cache.tables)
    else:
        for store in stores:
            maintenance.remove(store.folder)
            print(printable(f"Removed {store.folder} ({format_size(store.size)})"))


def _list(stores: list[maintenance.StoreSummary], cache: Cache) -> None:
    rows = [
        [
            each.key[:_SHORT_KEY],
            each.state,
            format_size(each.size),
            f"{each.tokens:,}",
            f"{each.documents:,}",
            each.about,
        ]
        for each in stores
    ]
    print(format_table([["key", "state", "size", "tokens", "documents", "built for"], *rows], left=(0, 1, 5)))
    for folder, local_copy in ((cache.stores, False), (cache.mirror, True)):
        if sizes := [each.size for each in stores if each.local_copy == local_copy]:
            print(printable(f"{format_size(sum(sizes))} in {folder}"))


def _list_extras(extras: list[maintenance.Extra]) -> None:
    if extras:
        rows = [[format_size(each.size), each.kind, each.folder] for each in extras]
        print("\nAlso on this machine, and left by `cache remove`:")
        print(format_table([["size", "what", "in"], *rows], left=(1, 2)))


def _verify(stores: list[maintenance.StoreSummary], tables: LocalFolder | None) -> None:
    damaged = 0
    faults = []
    if tables is not None and tables.sizes():
        problems = maintenance.verify_files(tables, {})
        faults += [f"{len(problems)} best-fit table(s)"] if problems else []
        print(printable(f"{tables}  {'; '.join(problems) or 'ok'}"))
    elif not stores:  # A mistyped folder must not pass for a sound cache.
        raise StoreError("Nothing was verified. Check --cache_dir.")
    # Last, so that the error for a store of a newer format doesn't leave the others unchecked.
    for store in sorted(stores, key=lambda store: store.state == maintenance.NEWER_FORMAT):
        problems = maintenance.verify(store.folder)
        damaged += bool(problems)
        name = store.key[:_SHORT_KEY] + (" (local copy)" if store.local_copy else "")
        print(printable(f"{name}  {'; '.join(problems) or 'ok'}"))
    faults += [f"{damaged} store(s)"] if damaged else []
    if faults:
        raise StoreError(
            f"{' and '.join(faults)} are damaged. Run `lightning prepare` on their configs to repair them."
        )
