"""What the files beside token files say of the tokenizer that made them."""

import json
import os
from contextlib import suppress

from lm_datamodules.errors import printable

_DESCRIPTIONS = ("meta.json", "metadata.json")
_KEYS = ("tokenizer", "tokenizer_name", "tokenizer_name_or_path")
_LARGEST_DESCRIPTION = 1 << 20


def tokenizers_named_in(folder: str) -> dict[str, str]:
    """A local folder's own tokenizer.json and those that its descriptions name, each with who says so."""
    definition = os.path.join(folder, "tokenizer.json")
    named = {definition: "The folder of the token files"} if os.path.isfile(definition) else {}
    for path in (os.path.join(folder, name) for name in _DESCRIPTIONS):
        # These files have no standard, so one that can't be read names nothing.
        with suppress(OSError, ValueError, RecursionError), open(path, "rb") as file:
            fields = json.loads(file.read(_LARGEST_DESCRIPTION))
            values = map(fields.get, _KEYS) if isinstance(fields, dict) else ()
            named |= {value: printable(path) for value in values if isinstance(value, str)}
    return named
