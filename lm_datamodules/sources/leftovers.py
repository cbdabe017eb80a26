"""Finds the text that a record offers beside what is trained on, so that none is dropped without a word."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lm_datamodules.documents import Remark
from lm_datamodules.errors import list_some, printable
from lm_datamodules.sources.columns import Field, from_json, is_blank, listed, plain_name
from lm_datamodules.sources.messages import is_message

_METADATA = re.compile(
    r"rejected|non_preferred|(^|_)(u?u?id|idx|index|url|source|dataset|category|type|task|topic|subject|domain"
    r"|level|split|lang|language|licen[cs]e|model|generator|name|date|time|timestamp|hash|meta|metadata|tag|at)s?$"
)
_CHOICES = re.compile(r"[a-e]|op[a-e]|(choice|option|ending|distractor)s?_?\w?")
# A few words under these names are more likely an author, a platform or a class than part of a task.
_LABELS = ("user", "human", "target", "system", "developer")
_NAME_THEM = "Say which columns to train on: with prompt_columns and answer_column, or text_column."


def left_out(record: Mapping[Any, Any], fields: Iterable[Field], kept: list[str]) -> list[Remark]:
    """A remark on those of `fields` whose text isn't in `kept`."""
    fields = list(dict.fromkeys(fields))
    whole = set(kept)
    joined = "\0".join(kept) if fields else ""
    lost = [
        str(field)
        for field in fields
        if not all(text in whole or text in joined for text in _texts(field.of(record)))
    ]
    return (
        [Remark.of(printable(f"the text in {list_some(lost, 8)} is left out. {_NAME_THEM}"))] if lost else []
    )


def unanswered(record: Mapping[Any, Any], used: list[Field]) -> Remark:
    taken = {field.column for field in used}
    others = [name for name, value in record.items() if name not in taken and not is_blank(value)]
    hint = f" If one of {list_some(others, 8)} holds it, name that with answer_column." if others else ""
    return Remark.of(printable(f"the chat has no answer, so only its prompt is trained on.{hint}"))


def is_label(field: Field, record: Mapping[Any, Any]) -> bool:
    if plain_name(field) not in _LABELS:
        return False
    value = field.of(record)
    return not isinstance(value, str) or not (
        _is_prose(value, words=4) or value.rstrip().endswith((".", "?"))
    )


def task_columns(record: Mapping[Any, Any]) -> Iterator[Field]:
    """The columns that look like part of the task: some words, or the choices of a question."""
    for column, value in record.items():
        name = plain_name(column)
        if not _METADATA.search(name) and (_CHOICES.fullmatch(name) or any(map(_is_prose, _texts(value)))):
            yield Field(column)


def _is_prose(text: str, words: int = 3) -> bool:
    """Some scripts have no spaces."""
    return len(text.split(maxsplit=words)) >= words or (len(text) > 3 * words and not text.isascii())


def _texts(value: object) -> Iterator[str]:
    """The texts in a value, apart from its messages' roles."""
    value = listed(from_json(value))
    if isinstance(value, str):
        yield from filter(None, [value.strip()])
    elif isinstance(value, Mapping):
        labels = ("role", "from", "type") if is_message(value) or "type" in value else ()
        yield from (text for key, item in value.items() if key not in labels for text in _texts(item))
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
