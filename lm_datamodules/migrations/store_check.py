"""Tells the stores that an earlier release filled wrongly from those that it filled as this one would.

A key holds the source and the settings, not how they were read, so stores say that in `about["reading"]`.

Version  Release  Read wrongly
1        79fe06f  Chats in many ways, quotes in tables, web archives
2        f5acfde  Labels and marks on answers, columns beside the text, empty turns, wikiextractor's files

An older store is compared with its source: texts by their hashes, chats by their tokens and loss masks. But
the source of a large store, or one that is no file, is read only if the store shows a sign of such records.
"""

import re
from collections import Counter, defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.documents import ArrayFile, Chat, PieceReader, Remark, Skipped
from lm_datamodules.errors import BadRecordError, FormatError, StoreError, printable
from lm_datamodules.files.memo import Memo
from lm_datamodules.sources.base import Source
from lm_datamodules.sources.files import FileSource
from lm_datamodules.store.checking import checked_documents
from lm_datamodules.store.folders import Folder
from lm_datamodules.store.manifest import READER_VERSION, Manifest, load_manifest
from lm_datamodules.store.parts import Holdout, Part, decide_holdout, route
from lm_datamodules.store.piece import Encoder
from lm_datamodules.store.shard import SHARD_SUFFIX, Shard, read_footer

# Files that gave no more than this take a second or two to read again.
_SMALL_STORE_TOKENS = 2**24
# A large store is looked over at the starts of evenly spread shards.
_SCREENED_TOKENS = 2**27
_SCREENED_SHARDS = 256
_OPENING_TOKENS = 16
_FORMAT_MISREAD_BY_1 = re.compile(r"(\.|'format': ')(csv|tsv|warc|wet|wat)\b", re.IGNORECASE)
_MISREAD_OPENINGS = {1: re.compile(r'\s*(<doc id="|WARC/|\[\s*\{)'), 2: re.compile(r'\s*<doc id="')}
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
    # What today's reading remarks on each shard that was compared and is right, by its checksum.
    _remarks: dict[str, dict[str, int]] = field(default_factory=dict)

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
        found = self.memo.recall("reading", [keys, READER_VERSION])
        found = found or {"fault": None, "right": [], "remarks": {}}
        right = set(found["right"])
        unknown = [stored for stored in shards if stored.shard.checksum not in right]
        if unknown and not found["fault"]:
            try:
                if self._is_quick(unknown) or self._may_differ(unknown, self._version(old, unknown, keys)):
                    found["remarks"] |= self._compare(unknown, next(filter(None, manifests.values()), None))
                found["right"] += [stored.shard.checksum for stored in unknown]
            except _Difference as difference:
                found["fault"] = printable(str(difference))
            except (BadRecordError, FormatError) as error:
                found["fault"] = f"it holds what is now refused ({str(error).partition('. ')[0].rstrip('.')})"
            self.memo.remember("reading", [keys, READER_VERSION], found)
        self._remarks.update(found["remarks"])
        fault: str | None = found["fault"]
        return fault

    def update_remarks(self, folder: Folder) -> None:
        """Has a right store's manifest say what a new one would, such as that it holds chats."""
        if not self._remarks or (manifest := load_manifest(folder)) is None:
            return
        shards = []
        for shard in manifest.shards:
            if (remarks := self._remarks.get(shard.checksum)) is not None:
                skips = {key: count for key, count in shard.skipped.items() if not Remark.is_one(key)}
                shard = shard._replace(skipped=skips | remarks)
            shards.append(shard)
        if tuple(shards) != manifest.shards:
            with suppress(StoreError):  # A read-only cache still opens.
                replace(manifest, shards=tuple(shards)).save(folder)

    def might_have_differed(self, folder: Folder, manifest: Manifest, version: int) -> bool:
        """Whether that version of the reader might have filled this store otherwise."""
        return self._may_differ([_StoredShard("", folder, shard) for shard in manifest.shards], version)

    def _is_quick(self, shards: "list[_StoredShard]") -> bool:
        tokens = sum(stored.shard.tokens for stored in shards)
        return isinstance(self.source, FileSource) and tokens <= _SMALL_STORE_TOKENS

    def _version(self, old: dict[str, Manifest | None], shards: "list[_StoredShard]", keys: list[str]) -> int:
        """The last version of the reader that filled these shards, or found them right."""
        if all(manifest and manifest.about.get("reading") == 2 for manifest in old.values()):
            return 2
        found = self.memo.recall("reading", [keys, {"reading": 2}]) or {"right": []}
        return 2 if {stored.shard.checksum for stored in shards} <= set(found["right"]) else 1

    def _may_differ(self, shards: "list[_StoredShard]", version: int) -> bool:
        """Whether they hold anything but plain text from a format which that version read rightly."""
        tokenizer = self.encoder.tokenizer
        template = tokenizer.chat_template
        specials = tokenizer.special_tokens
        if self.encoder.eos_id is None and template and not any(token in template for token in specials):
            return True  # Nothing would tell a chat from a text.
        reasons = {reason for stored in shards for reason in stored.shard.skipped}
        if any(stored.shard.masked for stored in shards):
            return True
        if any(reason.startswith(Remark.WARNING) for reason in reasons):
            return True
        if sum(stored.shard.tokens for stored in shards) > _SCREENED_TOKENS:
            reasons.discard("empty")  # Most large corpora have some, and few of those are instructions.
        has_skips = not all(map(Remark.is_one, reasons))
        if version == 1 and (has_skips or _FORMAT_MISREAD_BY_1.search(str(self.source.identity()))):
            return True
        sample = shards[:: -(-len(shards) // _SCREENED_SHARDS)]
        return not all(self._is_plain(stored, _SCREENED_TOKENS // len(sample), version) for stored in sample)

    def _is_plain(self, stored: "_StoredShard", limit: int, version: int) -> bool:
        """Whether its first `limit` tokens are plain text: no control token, table, archive or markup."""
        tokenizer = self.encoder.tokenizer
        footer = stored.footer() if version == 1 else None
        if footer and any(map(_FORMAT_MISREAD_BY_1.search, footer[1])):
            return False
        tokens = stored.tokens(0, limit)
        ends = stored.column("end").astype(np.int64)
        ends = ends[ends <= len(tokens)]
        starts = np.concatenate([[0], ends])
        is_control = np.zeros(tokenizer.vocab_size, bool)
        # Plain text may give the token for unknown words.
        control_ids = [
            id_ for token, id_ in tokenizer.special_tokens.items() if tokenizer.control_token_in(token)
        ]
        is_control[control_ids + ([tokenizer.eos_id] if tokenizer.has_eos else [])] = True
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
        likely = [id_ for id_ in np.unique(firsts) if tokenizer.decode([id_]).lstrip()[:1] in "<[W"]
        starts = starts[np.isin(firsts, likely)]
        openings = (tokenizer.decode(tokens[start : start + _OPENING_TOKENS]) for start in starts)
        return not any(map(_MISREAD_OPENINGS[version].match, openings))

    def _compare(self, shards: "list[_StoredShard]", manifest: Manifest | None) -> dict[str, dict[str, int]]:
        """Raises at the first difference. Returns the remarks on each shard, by its checksum."""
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
        remarks: dict[str, dict[str, int]] = {}
        for piece, in_piece in pieces.items():
            seen: Counter[str] = Counter()
            checks = [_ShardCheck(shard, self.encoder, seen) for shard in in_piece]
            self._compare_piece(readers[piece], holdout, checks, seen)
            remarks |= {check.stored.shard.checksum: check.remarks for check in checks}
        return remarks

    def _compare_piece(
        self, reader: PieceReader, holdout: Holdout, waiting: "list[_ShardCheck]", seen: Counter[str]
    ) -> None:
        tokenizer = self.encoder.tokenizer
        with closing(checked_documents(reader, tokenizer, self.source.on_error == "skip")) as documents:
            for item in route(documents, holdout, tokenizer):
                if isinstance(item, Remark):
                    seen[item.reason] += 1
                elif not isinstance(item, Skipped):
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
    """Takes all the parts of one side of a piece, and raises where those of its shard differ.

    `piece_remarks` counts the piece's remarks as it is read. `remarks` is what it held at the shard's end.
    """

    def __init__(self, stored: _StoredShard, encoder: Encoder, piece_remarks: Counter[str]) -> None:
        self.stored = stored
        self.remarks: dict[str, int] = {}
        self._piece_remarks = piece_remarks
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
        self.remarks = dict(self._piece_remarks)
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
