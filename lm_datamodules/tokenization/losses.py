"""What a tokenizer loses of a text: the characters that don't come back from its tokens.

Normalizing is no loss. So both sides are compared without case, accents, compatibility forms, white space
and control characters.
"""

import re
import unicodedata
from collections import Counter

import numpy as np

from lm_datamodules.errors import TokenizerError
from lm_datamodules.tokenization.base import Ids, Tokenizer

# Those of Latin, Greek and Cyrillic letters. Other marks, such as Hindi's vowel signs, are text.
_ACCENTS = re.compile("[\u0300-\u036f]")
_PROBED = [*range(0x21, 0x7F), *range(0xA1, 0x800, 31), *range(0x800, 0x30000, 97)]


def loses_nothing(tokenizer: Tokenizer) -> bool:
    """Whether it keeps ASCII and characters from all over Unicode, as only one that has every byte does."""
    characters = [chr(code) for code in _PROBED if unicodedata.category(chr(code))[0] != "C"]
    try:
        return not lost_characters(tokenizer, [" ".join(characters)])
    except TokenizerError:  # It refuses what it can't spell.
        return True


def lost_characters(tokenizer: Tokenizer, texts: list[str]) -> Counter[str]:
    """How often each character is dropped, or replaced by the unknown token."""
    lost = Counter[str]()
    for text, ids in zip(texts, tokenizer.encode_batch(texts), strict=True):
        lost.update(Counter(_normalized(text)) - Counter(_normalized(ordinary_text(tokenizer, ids))))
    return Counter({char: count for char, count in lost.items() if char.isprintable() and char != " "})


def ordinary_text(tokenizer: Tokenizer, ids: Ids) -> str:
    """The text of `ids`, less the special tokens and the unknown one."""
    left_out = {*tokenizer.special_tokens.values(), tokenizer.unknown_id} - {None}
    return tokenizer.decode(ids[~np.isin(ids, np.array(list(left_out)))])


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold()))
