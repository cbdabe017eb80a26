"""Whether a tokenizer is the one that a file names. Nothing is downloaded on a file's word."""

import os
import re
from contextlib import suppress

from lm_datamodules.errors import TokenizerError
from lm_datamodules.files.memo import Memo
from lm_datamodules.tokenization.base import Tokenizer
from lm_datamodules.tokenization.load import load_tokenizer

# What writers put where they know no name.
_NO_NAME = ("", "unknown", "unknowntokenizer")
_SAME_AS = {"r50kbase": "gpt2", "distilgpt2": "gpt2"}
_COMPARED_IDS = 256


def is_tokenizer_named(name: str, tokenizer: Tokenizer, memo: Memo) -> bool:
    """By their vocabularies if `name` is a local path, and else by the last part of their names."""
    if _short(name) in _NO_NAME and not os.path.exists(name):
        return True
    if os.path.exists(name):
        with suppress(TokenizerError):  # Something else has that name.
            named = load_tokenizer(name)
            key = [named.fingerprint, tokenizer.fingerprint]
            return key[0] == key[1] or memo.get("same-ids", key, lambda: _same_ids(named, tokenizer))
    return tokenizer.known_as is not None and _short(name) == _short(tokenizer.known_as)


def _same_ids(one: Tokenizer, other: Tokenizer) -> bool:
    """Whether their ordinary ids stand for the same text. Either may have added tokens, or a template."""
    special = {*one.special_tokens.values(), *other.special_tokens.values()}
    size = min(one.vocab_size, other.vocab_size)
    ids = (id_ for id_ in range(size - 1, -1, -max(1, size // _COMPARED_IDS)) if id_ not in special)
    return all(one.token_bytes(id_) == other.token_bytes(id_) for id_ in ids)


def _short(name: str) -> str:
    """'gpt2' for 'openai-community/gpt2', 'tiktoken:gpt2' and '/models/GPT-2/tokenizer.json'."""
    parts = [part for part in re.split(r"[/\\:]", name) if part not in ("", "tokenizer.json")]
    short = re.sub(r"[\W_]", "", parts[-1].casefold().removesuffix(".json")) if parts else ""
    return _SAME_AS.get(short, short)
