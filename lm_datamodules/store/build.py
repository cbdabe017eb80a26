"""Bring a source's stores up to what a stage needs, as a map over the source's pieces."""

import pickle
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from tqdm import tqdm

from lm_datamodules.documents import PieceReader
from lm_datamodules.errors import SourceError, StoreError
from lm_datamodules.files.memo import digest
from lm_datamodules.files.writing import writing_to
from lm_datamodules.sources import Source
from lm_datamodules.store.folders import Folder, drop_set_aside
from lm_datamodules.store.manifest import Manifest, Need, chain, load_manifest
from lm_datamodules.store.parts import Holdout, decide_holdout
from lm_datamodules.store.piece import Encoder, PieceJob, Request, build_piece
from lm_datamodules.store.shard import Shard

# Every submitted piece carries a copy of the tokenizer, which the executor holds until the piece is done.
_MAX_SUBMITTED = 2048
_SUBMITTED_BYTES = 2**30


@dataclass(frozen=True)
class Target:
    """A store to build: the `recipe` that its key hashes, how much of it is needed, and notes for people."""

    recipe: dict[str, Any]
    need: Need
    about: dict[str, Any]

    @property
    def key(self) -> str:
        return digest(self.recipe)


def is_ready(folder: Folder, need: Need) -> bool:
    manifest = load_manifest(folder)
    used = manifest and manifest.covering(need)
    if manifest is None or used is None:
        return False
    sizes = folder.sizes()
    if not manifest.damaged(sizes):
        return True
    if used.damaged(sizes):
        return False
    # Only unneeded shards are damaged. Drop them from the manifest, or `cache verify` would keep failing.
    with suppress(StoreError):
        manifest.rescanned(folder).save(folder)
        drop_set_aside(folder)
    return True


def build(
    source: Source,
    encoder: Encoder,
    wanted: Holdout,
    targets: dict[str, Target],
    stores: Folder,
    executor: Executor | None,
    label: str,
) -> None:
    """Build, extend or repair the store of each side in `targets`, in one reading of `source`."""
    folders = {side: stores / target.key for side, target in targets.items()}

    def unready() -> list[str]:
        return [side for side, target in targets.items() if not is_ready(folders[side], target.need)]

    if not unready():
        return
    first_folder = next(iter(folders.values()))
    with ExitStack() as stack:
        with writing_to(first_folder):
            stack.enter_context(first_folder.building())
        sides = unready()  # Whoever held the lock may have done the work.
        if not sides:
            return
        for folder in folders.values():
            folder.tidy()
        if executor is not None:
            stack.enter_context(_explaining_dead_workers())
        readers = source.readers()
        skip_errors = source.on_error == "skip"
        known = next(filter(None, map(load_manifest, folders.values())), None)
        holdout: Holdout | None = Holdout(**known.holdout) if known else wanted
        if not known and wanted.fraction:
            question = (readers, encoder.tokenizer, skip_errors, wanted)
            holdout = (
                executor.submit(decide_holdout, *question).result() if executor else decide_holdout(*question)
            )

        if holdout is not None and readers:
            builds = {side: _Build(folders[side], targets[side], holdout, len(readers)) for side in sides}
            with progress_bar(f"Tokenizing {label}") as bar:
                jobs = _Jobs(readers, builds, encoder, holdout, skip_errors, bar)
                if executor is None:
                    jobs.run_here()
                else:
                    jobs.run_on(executor)
            if all(store.finish() for store in builds.values()):
                return
        for folder in folders.values():
            folder.remove(list(folder.sizes()))
    raise SourceError(f"{source.describe()} gave no document. {source.explain_empty()}")


class _Build:
    """One store while it is built: its shards so far, and how much it still needs."""

    def __init__(self, folder: Folder, target: Target, holdout: Holdout, pieces: int) -> None:
        self.folder = folder
        self.need = target.need
        self._whole_need = target.need
        old = load_manifest(folder)
        listed = old.shards if old else ()
        self.manifest = Manifest(target.recipe, target.about, asdict(holdout), pieces, listed)
        if old is None:
            self.manifest.save(folder)  # So that `cache list` and `cache remove` know a half-built store.
        self.shards = self.manifest.survey(folder)
        self.has_tokens = False

    def request(self, piece: int) -> Request | None:
        """What this store still wants of `piece`, or None if it has enough.

        Earlier pieces that are still under way count as empty, so it may ask for too much.
        """
        run = chain(self.shards[piece])
        if self.need.met or self.need.after(run).met or (run and run[-1].last):
            return None
        return Request(self.folder, self.need, self.shards[piece], opens_store=not self.has_tokens)

    def count(self, piece: int, written: list[Shard]) -> None:
        """Add the shards that were just written, and take the whole piece off the need."""
        self.shards[piece] = self.shards[piece] + written
        run = chain(self.shards[piece])
        self.need = self.need.after(run)
        self.has_tokens |= any(shard.tokens for shard in run)

    def finish(self) -> bool:
        """Write the manifest, unless the store came out empty."""
        # Naming the shards that are known spares two requests for each in object storage.
        known = replace(self.manifest, shards=tuple(shard for run in self.shards.values() for shard in run))
        manifest = known.rescanned(self.folder)
        if manifest.covering(self._whole_need) is None:
            manifest = known.rescanned(self.folder)  # A listing can miss a file that is being replaced.
        if manifest.covering(self._whole_need) is None:
            raise StoreError(
                f"Shards that were just written are not in {self.folder}. Workers and this process must "
                "see the same `cache_dir`: a shared file system, or a URL. If they do, the store was removed "
                "meanwhile, so run again."
            )
        if manifest.complete and not manifest.documents:
            return False
        manifest.save(self.folder)
        drop_set_aside(self.folder)
        return True


@dataclass
class _Jobs:
    """Tokenizes piece after piece, here or on an executor, until every store has what it needs."""

    readers: list[PieceReader]
    builds: dict[str, _Build]
    encoder: Encoder
    holdout: Holdout
    skip_errors: bool
    bar: "tqdm[Any]"

    def run_here(self) -> None:
        for piece, job in self._jobs():
            self._count(piece, build_piece(job, self.bar.update) if job else {})

    def run_on(self, executor: Executor) -> None:
        pending: dict[int, Future[dict[str, list[Shard]]] | None] = {}

        def collect_oldest() -> None:
            piece = next(iter(pending))
            future = pending.pop(piece)
            written = future.result() if future else {}
            self.bar.update(sum(shard.tokens for shards in written.values() for shard in shards))
            self._count(piece, written)

        try:
            for piece, job in self._jobs():
                pending[piece] = executor.submit(build_piece, job) if job else None
                while not self._have_enough and len(pending) >= self._max_in_flight(
                    done=piece + 1 - len(pending)
                ):
                    collect_oldest()
            while pending and not self._have_enough:
                collect_oldest()
            # The rest lie beyond the budget, so their errors don't count: a local build never reads them.
            wait([future for future in pending.values() if future and not future.cancel()])
        finally:
            for future in filter(None, pending.values()):
                future.cancel()

    @property
    def _have_enough(self) -> bool:
        return all(store.need.met for store in self.builds.values())

    @cached_property
    def _most_submitted(self) -> int:
        return max(16, min(_MAX_SUBMITTED, _SUBMITTED_BYTES // len(pickle.dumps(self.encoder))))

    def _max_in_flight(self, done: int) -> int:
        """How many pieces may be under way at once."""
        builds = self.builds.values()
        shared_bos = self.encoder.bos_id is not None and self.encoder.bos_id == self.encoder.eos_id
        if shared_bos and not all(store.has_tokens for store in builds):
            return 1  # Only the store's first document takes a BOS, and its piece isn't known yet.
        if any(store.need == Need() for store in builds):
            return self._most_submitted
        # Under a budget, grow with the work done, so that at most as much again is wasted.
        return min(self._most_submitted, max(1, done))

    def _jobs(self) -> Iterator[tuple[int, PieceJob | None]]:
        pieces = len(self.readers)
        for piece, reader in enumerate(self.readers):
            if self._have_enough:
                return
            requests = {
                side: request for side, store in self.builds.items() if (request := store.request(piece))
            }
            job = PieceJob(reader, piece, pieces, self.encoder, self.holdout, self.skip_errors, requests)
            yield piece, job if requests else None

    def _count(self, piece: int, written: dict[str, list[Shard]]) -> None:
        for side, store in self.builds.items():
            store.count(piece, written.get(side, []))
        self.bar.set_postfix_str(f"piece {piece + 1} of {len(self.readers)}", refresh=False)


@contextmanager
def _explaining_dead_workers() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor as error:
        raise StoreError(
            f"A worker of the executor died ({error}). Run again with a new one: finished shards are kept."
        ) from error


def progress_bar(doing: str, tokens: int | None = None) -> "tqdm[Any]":
    seconds = 0.2 if sys.stderr.isatty() else 30
    delay = 0 if tokens is None else 2  # Work on tokens that are stored already is often over at once.
    return tqdm(desc=doing, total=tokens, unit=" tokens", unit_scale=True, mininterval=seconds, delay=delay)
