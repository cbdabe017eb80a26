"""A store's description, and the rule that strings its shards into one token stream.

Shards are immutable and say where in their piece they belong, so the manifest only caches what the folder
holds. That is why builders need no lock to be correct, and why a killed build loses one shard at most.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import orjson

from lm_datamodules.documents import IS_CHAT, Remark
from lm_datamodules.errors import StoreError
from lm_datamodules.files.memo import digest
from lm_datamodules.files.writing import writing_to
from lm_datamodules.store.folders import Folder
from lm_datamodules.store.shard import SHARD_SUFFIX, Shard, read_footer

MANIFEST = "manifest.json"
FORMAT = 1
# In `about`. Raise it when a correction changes how records are read: see `migrations/store_check.py`.
READER_VERSION = {"reading": 3}
_KIND = "lm-datamodules store"


@dataclass(frozen=True)
class Need:
    """How much of a store a stage uses: so many tokens, so many documents, or else all of it."""

    tokens: int | None = None
    documents: int | None = None

    @property
    def met(self) -> bool:
        return any(count is not None and count <= 0 for count in (self.tokens, self.documents))

    def less(self, tokens: int, documents: int) -> "Need":
        return Need(
            None if self.tokens is None else self.tokens - tokens,
            None if self.documents is None else self.documents - documents,
        )

    def after(self, shards: Sequence[Shard]) -> "Need":
        return self.less(sum(shard.tokens for shard in shards), sum(shard.documents for shard in shards))


@dataclass(frozen=True)
class Manifest:
    """`recipe` is what the key hashes, and `about` is for people. `shards` is an unbroken prefix."""

    recipe: dict[str, Any]
    about: dict[str, Any]
    holdout: dict[str, Any]
    pieces: int
    shards: tuple[Shard, ...] = ()

    @property
    def complete(self) -> bool:
        return bool(self.shards) and self.shards[-1].last and self.shards[-1].piece == self.pieces - 1

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def has_chats(self) -> bool:
        """Also chats that are already rendered, and prompts with their completions."""
        return any(shard.masked or IS_CHAT.reason in shard.skipped for shard in self.shards)

    @property
    def skipped(self) -> Counter[str]:
        return Counter({key: count for key, count in self._counts().items() if not Remark.is_one(key)})

    @property
    def remarks(self) -> Counter[str]:
        """How many records each `Remark` was made of, on both sides of the holdout."""
        return self._counts() - self.skipped

    def _counts(self) -> Counter[str]:
        latest = {shard.piece: shard.skipped for shard in self.shards}
        return sum((Counter(counts) for counts in latest.values()), Counter())

    def covering(self, need: Need) -> "Manifest | None":
        """This manifest cut down to the shards that `need` takes, or None if it has too few."""
        if need == Need():
            return self if self.complete else None
        for count, shard in enumerate(self.shards, start=1):
            need = need.less(shard.tokens, shard.documents)
            if need.met:
                return replace(self, shards=self.shards[:count])
        return self if self.complete else None

    def damaged(self, sizes: dict[str, int]) -> list[Shard]:
        """The listed shards that are missing, or not the size they were written with."""
        return [shard for shard in self.shards if sizes.get(shard.name) != shard.size]

    def survey(self, folder: Folder) -> dict[int, list[Shard]]:
        """Every whole shard in the folder, listed here or not, by piece."""
        listed = {shard.name: shard for shard in self.shards}
        found = defaultdict(list)
        for name, size in folder.sizes().items():
            shard = listed.get(name)
            if (shard is None or shard.size != size) and name.endswith(SHARD_SUFFIX):
                footer = read_footer(folder, name, size)
                shard = footer[0] if footer else None
            if shard is not None and shard.name == name and shard.pieces == self.pieces:
                found[shard.piece].append(shard)
        return found

    def rescanned(self, folder: Folder) -> "Manifest":
        """This manifest with the longest unbroken prefix that the folder holds now."""
        found = self.survey(folder)
        shards = []
        for piece in range(self.pieces):
            run = chain(found[piece])
            shards += run
            if not (run and run[-1].last):
                break
        return replace(self, shards=tuple(shards))

    def save(self, folder: Folder) -> None:
        fields = {**vars(self), "shards": [shard._asdict() for shard in self.shards]}
        content = {"kind": _KIND, "format": FORMAT, **fields, "checksum": digest(fields)}
        with writing_to(folder):
            folder.write(MANIFEST, orjson.dumps(content, option=orjson.OPT_INDENT_2))


def load_manifest(folder: Folder) -> Manifest | None:
    """The folder's manifest, or None if there is none or it is damaged."""
    version, manifest = _parse(_read(folder))
    if version is not None and version > FORMAT:
        raise StoreError(
            f"The store in {folder} has format {version}, and this release reads up to format {FORMAT}. "
            "Upgrade lm-datamodules, or use another `cache_dir`."
        )
    return manifest


def is_store(folder: Folder) -> bool:
    return _parse(_read(folder))[0] is not None


def chain(shards: Iterable[Shard], start: int = 0) -> list[Shard]:
    """The longest run of one piece's shards that begins at part `start` and has no gap or overlap.

    Builders that ran at once may have left shards that overlap, so some may go unused.
    """
    end = float("inf")
    reached: dict[float, Shard | None] = {start: None}
    for shard in sorted(shards, key=lambda shard: (shard.start, shard.stop)):
        if shard.start in reached:
            reached.setdefault(end if shard.last else shard.stop, shard)
    run = []
    link = reached[max(reached)]
    while link is not None:
        run.append(link)
        link = reached[link.start]
    return run[::-1]


def _read(folder: Folder) -> bytes:
    try:
        return folder.read(MANIFEST)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return b""


@lru_cache(maxsize=4)  # A start asks for each manifest three times, and a huge store's is slow to parse.
def _parse(content: bytes) -> tuple[int | None, Manifest | None]:
    """The format (None if this is no manifest of ours), and the manifest if it is whole and of ours."""
    try:
        fields = orjson.loads(content)
    except orjson.JSONDecodeError:
        return None, None
    if not isinstance(fields, dict) or fields.pop("kind", None) != _KIND:
        return None, None
    version = fields.pop("format", None)
    if version != FORMAT or fields.pop("checksum", None) != digest(fields):
        return version if isinstance(version, int) else 0, None
    return FORMAT, Manifest(**{**fields, "shards": tuple(Shard(**shard) for shard in fields["shards"])})
