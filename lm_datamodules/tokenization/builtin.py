"""The two tokenizers that need no files: "bytes" and "chars"."""

import re
import string
from collections.abc import Collection, Mapping
from itertools import groupby

import numpy as np

from lm_datamodules.tokenization.base import Ids, Tokenizer, UnencodableText

BOS, EOS = "<|bos|>", "<|eos|>"
CHARS = " !$&',-.3:;?" + string.ascii_uppercase + string.ascii_lowercase + "\n"
_CHARS_TO_IDS = bytes.maketrans(CHARS.encode(), bytes(range(len(CHARS))))
_NOT_IN_CHARS = re.compile(f"[^{re.escape(CHARS)}]")


class ByteTokenizer(Tokenizer):
    """Ids 0-255 are UTF-8 bytes; BOS is 256 and EOS 257."""

    def __init__(self, named_tokens: Mapping[str, str]) -> None:
        special_tokens = {BOS: 256, EOS: 257}
        super().__init__(
            name="bytes", vocab_size=258, special_tokens=special_tokens, named_tokens=named_tokens
        )

    @property
    def engine(self) -> str:
        return "numpy"

    def encode_batch(self, texts: list[str], continued: Collection[int] = ()) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def token_bytes(self, id_: int) -> bytes:
        return bytes([id_]) if id_ < 256 else super().token_bytes(id_)

    def _decode(self, ids: list[int]) -> str:
        return "".join(
            bytes(run).decode(errors="replace") if is_text else "".join((BOS, EOS)[i - 256] for i in run)
            for is_text, run in groupby(ids, lambda i: i < 256)
        )

    def _identity(self) -> object:
        return "bytes"

    def _ordinary_id(self, token: str) -> int | None:
        return ord(token) if len(token) == 1 and token.isascii() else None


class CharTokenizer(Tokenizer):
    """The 65 characters of Tiny Shakespeare, then EOS."""

    def __init__(self, named_tokens: Mapping[str, str]) -> None:
        super().__init__(
            name="chars",
            vocab_size=len(CHARS) + 1,
            special_tokens={EOS: len(CHARS)},
            named_tokens=named_tokens,
        )

    @property
    def engine(self) -> str:
        return "numpy"

    def check(self, text: str) -> None:
        if match := _NOT_IN_CHARS.search(text):
            raise UnencodableText(
                f"The character {match[0]!r} (U+{ord(match[0]):04X}) is not among the 65 that the 'chars' "
                "tokenizer knows. The 'bytes' tokenizer encodes any text.",
                match.start(),
            )

    def encode_batch(self, texts: list[str], continued: Collection[int] = ()) -> list[Ids]:
        for text in texts:
            self.check(text)
        return [np.frombuffer(text.encode().translate(_CHARS_TO_IDS), np.uint8) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return "".join(CHARS[i] if i < len(CHARS) else EOS for i in ids)

    def _identity(self) -> object:
        return ["chars", CHARS]

    def _ordinary_id(self, token: str) -> int | None:
        return CHARS.index(token) if len(token) == 1 and token in CHARS else None
