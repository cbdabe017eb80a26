"""Tells the stores that an earlier release filled wrongly from those that it filled as this one would.

A key holds the source and the settings, not how they were read, so stores say that in `about["reading"]`.
One that doesn't is looked over for the kinds of record whose reading has been corrected. Only if it may hold
some is its source read again and compared: texts by their hashes, chats by their tokens and loss masks.
"""

import re
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.documents import ArrayFile, Chat, PieceReader, Remark, Skipped
from lm_datamodules.errors import BadRecordError, FormatError, printable
from lm_datamodules.files.memo import Memo
from lm_datamodules.sources.base import Source
from lm_datamodules.store.checking import checked_documents
from lm_datamodules.store.folders import Folder
from lm_datamodules.store.manifest import READER_VERSION, Manifest, load_manifest
from lm_datamodules.store.parts import Holdout, Part, decide_holdout, route
from lm_datamodules.store.piece import Encoder
from lm_datamodules.store.shard import SHARD_SUFFIX, Shard, read_footer

# A large store is looked over at the starts of evenly spread shards.
_SCREENED_TOKENS = 2**27
_SCREENED_SHARDS = 256
_OPENING_TOKENS = 16
_CORRECTED_FORMAT = re.compile(r"(\.|'format': ')(csv|tsv|warc|wet|wat)\b", re.IGNORECASE)
_CORRECTED_OPENING = re.compile(r"\s*(WARC/|\[\s*\{)")
_CHATS_AT_ONCE = 512


def is_current(manifest: Manifest) -> bool:
    return READER_VERSION.items() <= manifest.about.items()


class _Difference(Exception):
    pass


@dataclass(frozen=True)
class StoreChecker:
    """Checks the stores of one source. Each shard is checked once, since `memo` keeps the result."""

    source: Source
    encoder: Encoder
    holdout: Holdout
    memo: Memo

    def fault_in(self, folders: dict[str, Folder], keys: list[str]) -> str | None:
        """What is wrong in these stores, by side, if anything. It raises if the source can't be read."""
        manifests = {side: load_manifest(folder) for side, folder in folders.items()}
        old = {side: found for side, found in manifests.items() if found is None or not is_current(found)}
        shards = [
            _StoredShard(side, folders[side], shard)
            for side in old
            for shard in _shards_in(folders[side], old[side])
        ]
        if not shards:
            return None
        found = self.memo.recall("reading", [keys, READER_VERSION]) or {"fault": None, "right": []}
        right = set(found["right"])
        unknown = [stored for stored in shards if stored.shard.checksum not in right]
        if unknown and not found["fault"]:
            try:
                if self._may_differ(unknown):
                    self._compare(unknown, next(filter(None, manifests.values()), None))
                found["right"] += [stored.shard.checksum for stored in unknown]
            except _Difference as difference:
                found["fault"] = printable(str(difference))
            except (BadRecordError, FormatError) as error:
                found["fault"] = f"it holds what is now refused ({str(error).rstrip('.')})"
            self.memo.remember("reading", [keys, READER_VERSION], found)
        fault: str | None = found["fault"]
        return fault

    def might_have_differed(self, folder: Folder, manifest: Manifest) -> bool:
        """Whether an earlier release might have filled this store otherwise."""
        return self._may_differ([_StoredShard("", folder, shard) for shard in manifest.shards])

    def _may_differ(self, shards: "list[_StoredShard]") -> bool:
        """Whether they hold anything but plain text from a format whose reading is as it was."""
        tokenizer = self.encoder.tokenizer
        template = tokenizer.chat_template
        specials = tokenizer.special_tokens
        if self.encoder.eos_id is None and template and not any(token in template for token in specials):
            return True  # Nothing would tell a chat from a text.
        reasons = {reason for stored in shards for reason in stored.shard.skipped}
        if sum(stored.shard.tokens for stored in shards) > _SCREENED_TOKENS:
            reasons.discard("empty")  # Most large corpora have some, and few of those are instructions.
        if (
            any(stored.shard.masked for stored in shards)
            or any(not reason.startswith((Remark.WARNING, Remark.MILD)) for reason in reasons)
            or _CORRECTED_FORMAT.search(str(self.source.identity()))
        ):
            return True
        sample = shards[:: -(-len(shards) // _SCREENED_SHARDS)]
        return not all(self._is_plain(stored, _SCREENED_TOKENS // len(sample)) for stored in sample)

    def _is_plain(self, stored: "_StoredShard", limit: int) -> bool:
        """Whether its first `limit` tokens are plain text: no control token, table, archive or JSON."""
        tokenizer = self.encoder.tokenizer
        footer = stored.footer()
        if footer and any(map(_CORRECTED_FORMAT.search, footer[1])):
            return False
        tokens = stored.tokens(0, limit)
        ends = stored.column("end").astype(np.int64)
        ends = ends[ends <= len(tokens)]
        starts = np.concatenate([[0], ends])
        is_control = np.zeros(tokenizer.vocab_size, bool)
        is_control[
            [*tokenizer.special_tokens.values(), *([tokenizer.eos_id] if tokenizer.has_eos else [])]
        ] = True
        controls = is_control.take(tokens, mode="clip")
        if self.encoder.eos_id is not None:
            if (tokens[ends - 1] != self.encoder.eos_id).any():
                return False
            controls[ends - 1] = False
        starts = starts[starts < len(tokens)]
        has_bos = tokens[starts] == self.encoder.bos_id
        controls[starts[has_bos]] = False
        starts += has_bos
        if controls.any():
            return False
        firsts = tokens[starts := starts[starts < len(tokens)]]
        likely = [id_ for id_ in np.unique(firsts) if tokenizer.decode([id_]).lstrip()[:1] in "[W"]
        starts = starts[np.isin(firsts, likely)]
        openings = (tokenizer.decode(tokens[start : start + _OPENING_TOKENS]) for start in starts)
        return not any(map(_CORRECTED_OPENING.match, openings))

    def _compare(self, shards: "list[_StoredShard]", manifest: Manifest | None) -> None:
        readers = self.source.readers()
        skips = self.source.on_error == "skip"
        holdout: Holdout | None = Holdout(**manifest.holdout) if manifest else self.holdout
        if manifest is None and self.holdout.fraction:
            holdout = decide_holdout(readers, self.encoder.tokenizer, skips, self.holdout)
        if holdout is None or any(stored.shard.pieces != len(readers) for stored in shards):
            raise _Difference("its source now gives other documents")
        pieces: dict[int, list[_StoredShard]] = defaultdict(list)
        for stored in shards:
            pieces[stored.shard.piece].append(stored)
        for piece, in_piece in pieces.items():
            checks = [_ShardCheck(shard, self.encoder) for shard in in_piece]
            self._compare_piece(readers[piece], holdout, checks)

    def _compare_piece(self, reader: PieceReader, holdout: Holdout, waiting: "list[_ShardCheck]") -> None:
        tokenizer = self.encoder.tokenizer
        with closing(checked_documents(reader, tokenizer, self.source.on_error == "skip")) as documents:
            for item in route(documents, holdout, tokenizer):
                if not isinstance(item, Skipped):
                    side, part = item
                    waiting = [check for check in waiting if check.stored.side != side or check.take(part)]
                    if not waiting:
                        return
        for check in waiting:
            check.finish()


def _shards_in(folder: Folder, manifest: Manifest | None) -> list[Shard]:
    """Also the shards that no manifest lists, since a build would take them in."""
    if manifest is not None:
        return sorted((shard for found in manifest.survey(folder).values() for shard in found), key=_place)
    sizes = folder.sizes().items()
    footers = (read_footer(folder, name, size) for name, size in sizes if name.endswith(SHARD_SUFFIX))
    return sorted((footer[0] for footer in footers if footer), key=_place)


def _place(shard: Shard) -> tuple[int, int]:
    return shard.piece, shard.start


@dataclass(frozen=True)
class _StoredShard:
    """A shard that is read in ranges, since it may lie in object storage."""

    side: str
    folder: Folder
    shard: Shard

    def footer(self) -> tuple[Shard, list[str]] | None:
        return read_footer(self.folder, self.shard.name, self.shard.size)

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        return self._read(self.shard.token_file("").tokens, start, stop)

    def mask(self, start: int, stop: int) -> NDArray[Any]:
        mask = self.shard.token_file("").mask
        return np.ones(stop - start, np.uint8) if mask is None else self._read(mask, start, stop)

    def column(self, name: str) -> NDArray[Any]:
        return self._read(self.shard.column("", name), 0, self.shard.documents)

    def _read(self, array: ArrayFile, start: int, stop: int) -> NDArray[Any]:
        width = np.dtype(array.dtype).itemsize
        stop = min(stop, array.count)
        first, last = array.offset + start * width, array.offset + stop * width
        return np.frombuffer(
            self.folder.read(self.shard.name, first, last) if start < stop else b"", array.dtype
        )


class _ShardCheck:
    """Takes all the parts of one side of a piece, and raises where those of its shard differ."""

    def __init__(self, stored: _StoredShard, encoder: Encoder) -> None:
        self.stored = stored
        self._encoder = encoder
        self._seen = 0  # Parts of the piece so far.
        self._row = 0  # The next row of the shard's index.
        self._chats: dict[int, Part] = {}  # By their rows in the index.

    def take(self, part: Part) -> bool:
        """Returns whether more are wanted."""
        shard = self.stored.shard
        content, _, entry = part
        self._seen += 1
        if self._seen > shard.start and entry is not None:
            if self._row < shard.documents and isinstance(content, Chat):
                self._chats[self._row] = part
            elif self._row == shard.documents or self._hashes[self._row] != entry.hash:
                self._check_chats()
                raise _Difference(f"the text of {entry.origin}, line {entry.line}, is missing or differs")
            self._row += 1
        if len(self._chats) == _CHATS_AT_ONCE:
            self._check_chats()
        if self._seen == shard.stop and not shard.last:
            self.finish()
            return False
        return True

    def finish(self) -> None:
        self._check_chats()
        if (self._seen, self._row) != (self.stored.shard.stop, self.stored.shard.documents):
            raise _Difference("it holds records that are now skipped")

    def _check_chats(self) -> None:
        chats = self._chats
        self._chats = {}
        if not chats:
            return
        right = self._encoder.encode(list(chats.values()), opens_store=False)
        first, last = self._bounds[min(chats)], self._bounds[max(chats) + 1]
        tokens = self.stored.tokens(first, last)
        mask = self.stored.mask(first, last)
        start = 0
        for (row, (_, _, entry)), end in zip(chats.items(), right.index[:, 0].tolist(), strict=True):
            assert entry is not None
            there = slice(self._bounds[row] - first, self._bounds[row + 1] - first)
            chat = f"the chat of {entry.origin}, line {entry.line},"
            if not np.array_equal(tokens[there], right.tokens[start:end]):
                raise _Difference(f"{chat} is missing or has other tokens")
            if (mask[there] != (1 if right.mask is None else right.mask[start:end])).any():
                raise _Difference(f"{chat} has other tokens in the loss")
            start = end

    @cached_property
    def _hashes(self) -> list[int]:
        return list(self.stored.column("hash").tolist())

    @cached_property
    def _bounds(self) -> list[int]:
        return [0, *self.stored.column("end").tolist()]
