"""llm.c's files: a header of 256 int32, then ids, with EOS before each document."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from lm_datamodules.documents import ArrayFile
from lm_datamodules.token_files.header import DAMAGED, FileGroup, Header, expect_size
from lm_datamodules.token_files.survey import Surveyed, block_ends, block_ranges, copy_tokens, create

LLMC_HEADER_BYTES = 1024
# By dtype: the magic number and the version.
LLMC_KINDS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
# The size that llm.c's own scripts write. Its header counts tokens in an int32.
LLMC_SHARD_TOKENS = 100_000_000


def dtype_for(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 65_536 else "<u4"


def recognises(head: bytes, size: int) -> bool:
    words = np.frombuffer(head[: len(head) // 4 * 4], "<i4")
    if len(words) >= 2 and (words[0], words[1]) in LLMC_KINDS.values():
        return True
    # A damaged header, or one of llm.c's other files, must not pass for 512 tokens.
    if len(words) < 256 or words[16:].any():
        return False
    counted = words[2] > 0 and size - LLMC_HEADER_BYTES in (2 * int(words[2]), 4 * int(words[2]))
    return bool(counted or 20240000 <= words[0] < 20300000)


def read(file: FileGroup, head: bytes, size: int, dtype: str | None) -> Header:
    if size < LLMC_HEADER_BYTES:
        raise file.error(f"has {size:,} bytes, less than llm.c's header of 1,024. {DAMAGED}")
    magic, version, count = struct.unpack_from("<3i", head)
    found = next((name for name, kind in LLMC_KINDS.items() if kind == (magic, version)), None)
    if found is None:
        raise file.error(
            f"has a bad llm.c header: magic number {magic}, version {version}. Token files have 20240520 "
            "and 1, or 20240801 and 7. It is damaged, or it is another kind of file: leave it out."
        )
    tokens = ArrayFile(file.path, found, LLMC_HEADER_BYTES, count)
    expect_size(file, size, tokens, "its llm.c header")
    return Header("llmc", tokens)


def write(split: Surveyed, folder: Path, dtype: np.dtype[Any]) -> tuple[str, int]:
    stream = split.stream
    eos_id = split.vocabulary.eos_id
    # llm.c puts EOS before each document. Where it comes after them instead, the last one moves to the front.
    first_end = next(
        int(ends[0]) for block in block_ranges(stream) if len(ends := block_ends(stream, *block))
    )
    shift = int(stream.read(0, 1)[0] != eos_id and stream.read(first_end - 1, first_end)[0] == eos_id)
    if shift and stream.read(stream.tokens - 1, stream.tokens)[0] == eos_id:
        stream = stream.part(0, stream.tokens - 1)
    total = stream.tokens + shift
    # Equal shards, because llm.c refuses one that is smaller than a batch.
    shards = -(-total // LLMC_SHARD_TOKENS)
    for number in range(shards):
        start, stop = number * total // shards, (number + 1) * total // shards
        with create(folder / f"{split.name}_{number:06d}.bin") as file:
            file.write(
                struct.pack("<3i", *LLMC_KINDS[dtype.name], stop - start).ljust(LLMC_HEADER_BYTES, b"\0")
            )
            if start < shift:
                file.write(np.array([eos_id], dtype).data)
            copy_tokens(stream.part(max(start - shift, 0), stop - shift), file, dtype)
    return f"{split.name}_*.bin", total
