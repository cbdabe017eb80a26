"""Trains a byte-level BPE with rustbpe, since `tokenizers` 1.0 has no trainer."""

import warnings
from collections.abc import Iterable
from itertools import chain, pairwise
from pathlib import Path

import orjson

from lm_datamodules.errors import ConfigError, LMDataWarning, TokenizerError, import_extra
from lm_datamodules.files.writing import atomic_write
from lm_datamodules.tokenization.builtin import BOS, EOS
from lm_datamodules.tokenization.chat import CHAT_TEMPLATE
from lm_datamodules.tokenization.definition import Json, added_token
from lm_datamodules.tokenization.files import DEFINITION
from lm_datamodules.tokenization.template_input import THINKING_END, THINKING_START

TURN = "<|turn|>"
SPECIAL_TOKENS = (BOS, EOS, TURN, THINKING_START, THINKING_END)
# Where words end. Marks (\p{M}), such as the vowel signs of Hindi and Thai, count as letters. The engines
# have a fast path for this very text of the pattern, and not for a variant of it.
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CONFIG = "tokenizer_config.json"
# Left beside a new tokenizer, these would override its config.
_STALE = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")


def train_bpe(texts: Iterable[str], vocab_size: int, output: Path, *, overwrite: bool = False) -> None:
    """Train on `texts`, and write tokenizer.json and tokenizer_config.json into the folder `output`.

    Args:
        texts: Read once, as a stream. Memory grows with the number of distinct words.
        vocab_size: Counts the 256 bytes, the merges, and `SPECIAL_TOKENS`, which come last.
        output: Created if need be.
        overwrite: Whether to replace a tokenizer that is already there.
    """
    smallest = 256 + len(SPECIAL_TOKENS)
    if not smallest <= vocab_size < 2**31:
        raise ConfigError(
            f"vocab_size is {vocab_size}, but must be at least {smallest} (the 256 bytes and "
            f"{len(SPECIAL_TOKENS)} special tokens) and under 2**31."
        )
    rustbpe = import_extra("rustbpe", "train", "Training a tokenizer")
    output = Path(output)
    _check_output(output, overwrite)
    remaining = filter(None, texts)
    first = next(remaining, None)
    if first is None:
        raise TokenizerError(
            "There is no text to train the tokenizer on. Check the sources and their filters."
        )

    trainer = rustbpe.Tokenizer()
    ordinary = vocab_size - len(SPECIAL_TOKENS)
    trainer.train_from_iterator(chain([first], remaining), ordinary, buffer_size=512, pattern=_SPLIT)
    tokens = [bytes(token) for token, _ in sorted(trainer.get_mergeable_ranks(), key=lambda entry: entry[1])]
    if len(tokens) < ordinary:
        warnings.warn(
            f"The text gives only {len(tokens) + len(SPECIAL_TOKENS)} tokens, not {vocab_size}: "
            "every word in it is already one token. Train on more text for a larger vocabulary.",
            LMDataWarning,
            stacklevel=2,
        )
    _write(output, _definition(tokens))


def _check_output(output: Path, overwrite: bool) -> None:
    present = [name for name in (DEFINITION, _CONFIG, *_STALE) if (output / name).exists()]
    if present and not overwrite:
        raise TokenizerError(
            f"{output} already holds a tokenizer ({', '.join(present)}), which models may depend on. "
            "Choose another folder, or pass --overwrite."
        )
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TokenizerError(f"Can't make the folder {output} ({error}). Choose another.") from error


def _write(output: Path, definition: Json) -> None:
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "additional_special_tokens": [TURN, THINKING_START, THINKING_END],
        "chat_template": CHAT_TEMPLATE,
        "clean_up_tokenization_spaces": False,
    }
    try:
        for name, content in ((_CONFIG, config), (DEFINITION, definition)):
            with atomic_write(output / name) as file:
                file.write(orjson.dumps(content, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
        for name in _STALE:
            (output / name).unlink(missing_ok=True)
    except OSError as error:
        raise TokenizerError(
            f"Can't write the tokenizer to {output} ({error}). Choose another folder."
        ) from error


def _definition(tokens: list[bytes]) -> Json:
    # The format spells each byte as a printable character: itself, or else the next one from U+0100 on.
    unprintable = [*range(33), *range(127, 161), 173]
    table = {byte: 256 + index for index, byte in enumerate(unprintable)}

    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(table)

    ranks = {token: rank for rank, token in enumerate(tokens)}
    vocab = {spell(token): rank for token, rank in ranks.items()}
    special = {token: id_ for id_, token in enumerate(SPECIAL_TOKENS, len(tokens))}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": _SPLIT}, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [added_token(token, id_, {"special": True}) for token, id_ in special.items()],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": vocab | special,
            "merges": [" ".join(map(spell, _halves(token, ranks))) for token in tokens[256:]],
        },
    }


def _halves(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    """The two tokens merged into `token`. rustbpe reports only ranks, so this replays the merges."""
    pieces = [bytes([byte]) for byte in token]
    while len(pieces) > 2:
        _, at = min((ranks.get(a + b, len(ranks)), at) for at, (a, b) in enumerate(pairwise(pieces)))
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return pieces
