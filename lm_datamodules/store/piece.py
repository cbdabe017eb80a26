"""Tokenize one piece of a source into shards. This is the unit of work that an executor runs.

The calling thread reads and writes; encoder threads tokenize batches meanwhile, each on every core.
"""

from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.documents import Chat, PieceReader, Skipped
from lm_datamodules.errors import SourceError
from lm_datamodules.store.checking import checked_documents
from lm_datamodules.store.folders import Folder
from lm_datamodules.store.manifest import Need, chain
from lm_datamodules.store.parts import Holdout, Part, route
from lm_datamodules.store.shard import COLUMNS, Encoded, Shard, ShardFile
from lm_datamodules.tokenization import Tokenizer

_TRAILING_SPACES = 4  # In tokens, with the EOS before them.

# None of these changes a token. A shard is the most work that an interruption loses.
SHARD_TOKENS = 2**26
SHARD_DOCUMENTS = 2**20
BATCH_CHARACTERS = 2**21
_SMALLEST_BATCH = 2**14
_PART_OVERHEAD = 64  # Bounds a batch of tiny documents.
_ENCODERS = 2


@dataclass(frozen=True)
class Encoder:
    """Turns parts into tokens, with `bos_id` and `eos_id` around each document where they are set."""

    tokenizer: Tokenizer
    bos_id: int | None
    eos_id: int | None

    @property
    def dtype(self) -> str:
        return "<u2" if self.tokenizer.vocab_size <= 2**16 else "<u4"

    def encode(self, parts: list[Part], opens_store: bool) -> Encoded:
        texts = [part for part in parts if isinstance(part[0], str)]
        continued = {number for number, part in enumerate(texts) if not part[1]}
        text_ids = iter(self.tokenizer.encode_batch([str(part[0]) for part in texts], continued))
        chats = [content for content, _, _ in parts if isinstance(content, Chat)]
        chat_ids = iter(self.tokenizer.encode_chats(chats) if chats else ())
        bos, eos = (np.array([] if id_ is None else [id_], self.dtype) for id_ in (self.bos_id, self.eos_id))
        # When BOS is EOS, each document's EOS opens the next, and only the very first needs its own.
        every_bos = self.bos_id is not None and self.bos_id != self.eos_id

        arrays: list[NDArray[Any]] = []
        masks = []
        index = []
        origins = []
        position = 0
        for content, first, entry in parts:
            ids, mask = next(chat_ids) if isinstance(content, Chat) else (next(text_ids), None)
            if isinstance(content, Chat) and not content.plain:
                opens = closes = False  # Its template writes what it needs.
            else:
                opens = first and (every_bos or (opens_store and not arrays))
                closes = entry is not None
                if self.tokenizer.parses_special_tokens:
                    opens = opens and self._lacks_bos(ids)
                    closes = closes and self._lacks_eos(ids)
            if mask is not None:
                masks.append((position, np.concatenate([np.zeros(opens * len(bos), np.uint8), mask])))
            if opens:
                arrays.append(bos)
            arrays.append(ids)
            if closes:
                arrays.append(eos)
            position += opens * len(bos) + len(ids) + closes * len(eos)
            if entry is not None:
                index.append((position, entry.hash, entry.size, 0, entry.line))
                origins.append(entry.origin)

        whole_mask = None
        if masks:
            whole_mask = np.ones(position, np.uint8)
            for start, mask in masks:
                whole_mask[start : start + len(mask)] = mask
        tokens = np.concatenate(arrays, dtype=self.dtype, casting="unsafe")
        return Encoded(tokens, whole_mask, np.array(index, np.uint64).reshape(-1, len(COLUMNS)), origins)

    def _lacks_bos(self, ids: NDArray[Any]) -> bool:
        return not len(ids) or ids[0] != self.bos_id

    def _lacks_eos(self, ids: NDArray[Any]) -> bool:
        """Templates often write a newline after the last EOS."""
        last = ids[-_TRAILING_SPACES:].tolist()
        if self.eos_id not in last:
            return True
        return bool(self.tokenizer.decode(last[len(last) - last[::-1].index(self.eos_id) :]).strip())


@dataclass(frozen=True)
class Request:
    """What one store wants of a piece: `need` from the piece's start, given the shards it already has.

    `opens_store` says that no earlier piece has a document for this store.
    """

    folder: Folder
    need: Need
    existing: list[Shard]
    opens_store: bool


@dataclass(frozen=True)
class PieceJob:
    reader: PieceReader
    piece: int
    pieces: int
    encoder: Encoder
    holdout: Holdout
    skip_errors: bool
    requests: dict[str, Request]


def build_piece(job: PieceJob, report: Callable[[int], object] | None = None) -> dict[str, list[Shard]]:
    """Read the piece until every request is met. Returns each side's new shards, and reports token counts."""
    skipped: Counter[str] = Counter()
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(_ENCODERS, thread_name_prefix="lm-encoder")
        stack.callback(pool.shutdown, cancel_futures=True)
        writers = {
            side: _Writer(job, request, pool, skipped, report) for side, request in job.requests.items()
        }
        for writer in writers.values():
            stack.callback(writer.discard)
        documents = checked_documents(job.reader, job.encoder.tokenizer, job.skip_errors)
        wanting = dict(writers)
        for item in route(stack.enter_context(closing(documents)), job.holdout, job.encoder.tokenizer):
            if isinstance(item, Skipped):
                skipped[item.reason] += 1
            elif item[0] in wanting and not wanting[item[0]].add(item[1]):
                del wanting[item[0]]
                if not wanting:
                    break
        for writer in wanting.values():
            writer.start_encoding()  # One side's last batch is encoded while the other's shard is synced.
        for writer in wanting.values():
            writer.close_shard(last=True)
    return {side: writer.written for side, writer in writers.items()}


class _Writer:
    """Writes one side's parts, skipping those that existing shards hold."""

    def __init__(
        self,
        job: PieceJob,
        request: Request,
        pool: ThreadPoolExecutor,
        skipped: Counter[str],
        report: Callable[[int], object] | None,
    ) -> None:
        self._job = job
        self._request = request
        self._pool = pool
        self._skipped = skipped
        self._report = report
        self.written: list[Shard] = []
        self._need = request.need
        self._seen = 0
        self._batch: list[Part] = []
        self._batch_size = 0
        self._encoding: deque[Future[Encoded]] = deque()
        self._file: ShardFile | None = None
        self._finished = False
        self._skip_existing()

    def add(self, part: Part) -> bool:
        """Take the next part. Returns whether more are wanted."""
        self._seen += 1
        if self._seen <= self._start:
            return True
        self._batch.append(part)
        content = part[0]
        self._batch_size += _PART_OVERHEAD + (len(content) if isinstance(content, str) else _size(part))
        if self._batch_size < self._batch_limit and self._seen != self._next_existing and not self._counting:
            return True
        if self._counting and part[2] is not None:
            self._need = self._need.less(0, 1)
        if self._batch_size >= self._batch_limit:
            self._submit(waiting=_ENCODERS)
        file = self._file
        full = file is not None and (file.tokens >= SHARD_TOKENS or file.documents >= SHARD_DOCUMENTS)
        if full or self._need.met or self._seen == self._next_existing:
            self.close_shard(last=False)
        return not (self._need.met or self._finished)

    def start_encoding(self) -> None:
        if self._batch:
            opens_store = self._request.opens_store and self._seen == len(self._batch)
            self._encoding.append(self._pool.submit(self._job.encoder.encode, self._batch, opens_store))
            self._batch = []
            self._batch_size = 0

    def close_shard(self, last: bool) -> None:
        if self._seen < self._start:
            raise SourceError(
                f"Piece {self._job.piece} of the source has fewer documents than when it was last read, "
                "under the same fingerprint. Change the fingerprint or `cache_key` whenever the data changes."
            )
        self._submit(waiting=0)
        job = self._job
        file = self._open_file()
        place = {"piece": job.piece, "pieces": job.pieces, "start": self._start, "stop": self._seen}
        self.written.append(file.commit(**place, last=last, skipped=dict(self._skipped)))
        self._file = None
        self._skip_existing()

    def discard(self) -> None:
        if self._file is not None:
            self._file.discard()

    def _skip_existing(self) -> None:
        run = chain(self._request.existing, self._seen)
        self._start = run[-1].stop if run else self._seen
        self._finished = bool(run) and run[-1].last
        self._need = self._need.after(run)
        later = [shard.start for shard in self._request.existing if shard.start > self._start]
        self._next_existing = min(later, default=None)
        self._counting = self._need.documents is not None
        self._set_batch_limit()

    def _submit(self, waiting: int) -> None:
        """Start encoding the batch, and write results until only `waiting` are left."""
        self.start_encoding()
        while len(self._encoding) > waiting:
            encoded = self._encoding.popleft().result()
            self._open_file().append(encoded)
            self._need = self._need.less(len(encoded.tokens), 0)
            if self._report:
                self._report(len(encoded.tokens))
        self._set_batch_limit()

    def _set_batch_limit(self) -> None:
        # Batches shrink as a budget runs out, so that little is read beyond it.
        left = self._need.tokens
        self._batch_limit = min(
            BATCH_CHARACTERS, max(_SMALLEST_BATCH, left // 2) if left else BATCH_CHARACTERS
        )

    def _open_file(self) -> ShardFile:
        if self._file is None:
            self._file = ShardFile(self._request.folder, self._job.encoder.dtype)
        return self._file


def _size(part: Part) -> int:
    return part[2].size if part[2] else 0
