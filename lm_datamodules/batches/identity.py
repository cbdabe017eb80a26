"""Decide whether a saved position still means the same batches, and name the change if it doesn't."""

from collections.abc import Iterator
from typing import Any

from lm_datamodules.errors import ResumeError

# "tokenizer" and "seed"; "begun", the trained stages in order; "stages", what decides the rows of those
# and of the stages mixed into them; "about", descriptions that are shown but not compared.
Identity = dict[str, Any]

_MEANINGS = {
    "tokenizer": "the tokenizer",
    "eos_id": "the id of the EOS that ends its documents (`eos_token`)",
    "train.source.data": "the content of the source",
    "val.source.data": "the content of the validation source",
    "train.tokens": "the number of training tokens (`max_tokens`)",
    "val.tokens": "the number of validation tokens (`val_docs`)",
}


def check_resumable(saved: Identity, present: Identity) -> None:
    changes = describe_changes(saved, present)
    if changes:
        raise ResumeError(
            f"Can't resume, because the batches would differ: {'; '.join(changes)}. Undo the change, or "
            "start a new run from the checkpoint's weights. Stages that haven't begun may be edited freely."
        )


def describe_changes(before: Identity, now: Identity) -> list[str]:
    changes = []
    if before["tokenizer"] != now["tokenizer"]:
        # Every store changes with it, which would only bury the cause.
        return [
            f"the tokenizer changed ({before['about']['tokenizer']} then, {now['about']['tokenizer']} now)"
        ]
    if before["seed"] != now["seed"]:
        changes.append(f"`seed` was {before['seed']} and is {now['seed']}")
    if before["begun"] != now["begun"][: len(before["begun"])]:
        return [*changes, f"the stages trained were {before['begun']} and are {now['begun']}"]
    for name, stage in before["stages"].items():
        if name not in now["stages"]:
            continue  # It is no longer mixed in, which the mixing stage's own settings show.
        present = now["stages"][name]
        # Each side has only the keys that mattered to it, and an earlier release recorded no `eos_id`.
        shared = [key for key in stage if key in present]
        differences = [each for key in shared for each in _differences(stage[key], present[key], key)]
        content = [path for path, _, _ in differences if path.startswith("train.source")]
        for path, old, new in differences:
            if content and path.startswith(("train.tokens", "val.")):
                continue  # These follow from the source.
            what = _MEANINGS.get(path) or f"`{path.removeprefix('train.').removeprefix('source.')}`"
            if path.endswith("source.data"):
                sources = before["about"]["sources"][name], now["about"]["sources"][name]
                changes.append(f"in stage '{name}', {what} changed ({sources[0]} then, {sources[1]} now)")
            else:
                changes.append(f"in stage '{name}', {what} was {old!r} and is {new!r}")
    return changes


def _differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path, old, new
