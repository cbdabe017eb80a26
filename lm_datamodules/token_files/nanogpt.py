"""nanoGPT's files: bare ids, uint16 unless the user says otherwise."""

from pathlib import Path
from typing import Any

import numpy as np

from lm_datamodules.documents import ArrayFile
from lm_datamodules.token_files.header import FileGroup, Header
from lm_datamodules.token_files.survey import Surveyed, copy_tokens, create

_TEXT_BYTES = bytes(range(32, 127)) + b"\t\n\r"


def dtype_for(vocab_size: int) -> str:
    return "<u2"


def read(file: FileGroup, head: bytes, size: int, dtype: str | None) -> Header:
    if size == 0:
        raise file.error("is empty. Write it again, or leave it out.")
    if head.startswith(b"version https://git-lfs"):
        raise file.error("is a Git LFS pointer, not the tokens. Fetch them with git lfs pull.")
    if dtype is None and len(head) >= 64 and not head.translate(None, _TEXT_BYTES):
        raise file.error(
            'holds text, not uint16 ids. Rename it to .txt, or set dtype="uint8" if its bytes are the ids.'
        )
    return Header("nanogpt", _whole_array(file, size, dtype or "uint16"), bare=True)


def _whole_array(file: FileGroup, size: int, dtype: str) -> ArrayFile:
    count, rest = divmod(size, np.dtype(dtype).itemsize)
    if rest:
        raise file.error(
            f"has {size:,} bytes, which is not a whole number of {dtype} ids. "
            "It is truncated, or it needs another dtype."
        )
    return ArrayFile(file.path, dtype, 0, count)


def write(split: Surveyed, folder: Path, dtype: np.dtype[Any]) -> tuple[str, int]:
    with create(folder / f"{split.name}.bin") as file:
        copy_tokens(split.stream, file, dtype)
    return f"{split.name}.bin", split.stream.tokens
