"""OpenAI's encodings, through `tiktoken`."""

import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash

from lm_datamodules.errors import TokenizerError, import_extra
from lm_datamodules.files.names import redact
from lm_datamodules.tokenization.base import Ids, Tokenizer

PREFIX = "tiktoken:"
_CHARACTERS_PER_THREAD = 100_000


def get_encoding(name: str) -> Any:
    tiktoken = import_extra("tiktoken", "tiktoken", f"The tokenizer '{PREFIX}{name}'")
    known = tiktoken.list_encoding_names()
    if name not in known:
        raise TokenizerError(f"tiktoken has no encoding '{name}'. Choose one of: {', '.join(known)}.")
    try:
        return tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise TokenizerError(
            f"tiktoken can't get the vocabulary of '{name}' ({redact(str(error))}). Check the connection, "
            "or set TIKTOKEN_CACHE_DIR to a folder that a connected machine has filled."
        ) from None


class TiktokenTokenizer(Tokenizer):
    """A `tiktoken.Encoding`. Its pattern splits before a space, so continued texts need no care."""

    def __init__(self, encoding: Any, name: str | None, named_tokens: Mapping[str, str]) -> None:
        self._encoding = encoding
        spellings = sorted(encoding.special_tokens_set)
        special_tokens = {token: encoding.encode_single_token(token) for token in spellings}
        # These encodings have no BOS, and GPT-2's practice is to let the end of text serve as both.
        usual = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
        super().__init__(
            name=name,
            vocab_size=encoding.n_vocab,
            special_tokens=special_tokens,
            named_tokens=(usual if "<|endoftext|>" in special_tokens else {}) | dict(named_tokens),
        )
        self.known_as = name or PREFIX + encoding.name

    @property
    def engine(self) -> str:
        return "tiktoken"

    def encode_batch(self, texts: list[str], continued: Collection[int] = ()) -> list[Ids]:
        threads = min(os.cpu_count() or 1, 8, sum(map(len, texts)) // _CHARACTERS_PER_THREAD)
        if threads < 2:
            return self._encode(texts)
        size = -(-len(texts) // threads)
        with ThreadPoolExecutor(threads) as pool:
            shares = pool.map(self._encode, [texts[i : i + size] for i in range(0, len(texts), size)])
            return [ids for share in shares for ids in share]

    def _encode(self, texts: list[str]) -> list[Ids]:
        encode = self._encoding.encode_to_numpy
        return [encode(text, disallowed_special=()) if text else np.empty(0, np.uint32) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        try:
            return str(self._encoding.decode(ids, errors="replace"))
        except KeyError:
            # The special tokens leave unused ids between them, which a model can still sample.
            return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, id_: int) -> bytes:
        try:
            return bytes(self._encoding.decode_single_token_bytes(id_))
        except KeyError:
            return "\N{REPLACEMENT CHARACTER}".encode()

    def _identity(self) -> object:
        # tiktoken's README reads the same two attributes to extend an encoding.
        ranks = self._encoding._mergeable_ranks
        pattern = self._encoding._pat_str
        tokens = sorted(ranks, key=ranks.get)
        layout = np.array([sorted(ranks.values()), list(map(len, tokens))], "<u4")
        return [
            "tiktoken",
            pattern,
            self.special_tokens,
            xxhash.xxh3_128_hexdigest(layout.tobytes() + b"".join(tokens)),
        ]

    def _ordinary_id(self, token: str) -> int | None:
        try:
            return int(self._encoding.encode_single_token(token))
        except KeyError:
            return None
