"""Finds the text that a record offers beside what is trained on, so that none is dropped unasked."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lm_datamodules.errors import BadRecordError, list_some, printable
from lm_datamodules.sources.columns import USE_TRANSFORM, Field, from_json, is_blank, listed, plain_name
from lm_datamodules.sources.messages import is_message

_METADATA = re.compile(
    r"rejected|non_preferred|(^|_)(u?u?id|idx|index|url|source|dataset|category|type|task|topic|subject|domain"
    r"|level|split|lang|language|licen[cs]e|model|generator|name|date|time|timestamp|hash|meta|metadata|tag|at)s?$"
)
_CHOICES = re.compile(
    r"[a-e]|(op|answer_?)[a-e]|(\w+_)?(choice|option|ending|distractor|candidate|alternative)s?_?\w?"
)
_ANSWER = re.compile(r"reply|response|answer|completion|output|solution|generation|gold|truth|expected")
# A few words under these names are more likely an author, a platform or a class than part of a task.
_LABELS = ("user", "human", "target", "system", "developer")
_COUNTS = ("reply", "replies")  # A post's number of them, or its flag, is no text.
_LEFT_OUT = "text in other columns"


def lost_fields(
    record: Mapping[Any, Any], fields: Iterable[Field], kept: list[str], answers: Iterable[Field] = ()
) -> list[Field]:
    """Those of `fields` whose text isn't in `kept`. In choices and in `answers`, a number is text too."""
    lost = []
    whole = set(kept)
    fields = list(dict.fromkeys(fields))
    joined = "\0".join(kept) if fields else ""
    for field in fields:
        with_numbers = field in answers or bool(_CHOICES.fullmatch(plain_name(field)))
        if not all(text in whole or text in joined for text in _texts(field.of(record), with_numbers)):
            lost.append(field)
    return lost


def left_out(lost: list[Field], as_it_is: str) -> BadRecordError:
    """`as_it_is` holds the settings under which the record is read without the `lost` fields."""
    message = (
        f"the text in {list_some(map(str, lost), 8)} would be left out. If that is meant, set {as_it_is}. "
        f"Or name all that is to be trained on, with prompt_columns and answer_column. {USE_TRANSFORM}"
    )
    return BadRecordError(printable(message), _LEFT_OUT)


def unanswered(lost: list[Field], as_it_is: str) -> BadRecordError:
    message = (
        f"the chat ends with no answer. If one of {list_some(map(str, lost), 8)} holds it, name that with "
        f"answer_column. To train on the chat as it is, set {as_it_is}. {USE_TRANSFORM}"
    )
    return BadRecordError(printable(message), _LEFT_OUT)


def is_label(field: Field, record: Mapping[Any, Any]) -> bool:
    name = plain_name(field)
    if name in _COUNTS:
        return bool(re.fullmatch(r"[\d.,]+[km]?|true|false", plain_name(field.of(record))))
    if name not in _LABELS:
        return False
    value = field.of(record)
    return not isinstance(value, str) or not (
        _is_prose(value, words=4) or value.rstrip().endswith((".", "?"))
    )


def other_columns(record: Mapping[Any, Any]) -> list[Field]:
    """The columns that hold something, and aren't metadata by their names."""
    return [
        Field(column)
        for column, value in record.items()
        if not _METADATA.search(plain_name(column)) and not is_blank(value)
    ]


def is_part_of_task(field: Field, record: Mapping[Any, Any]) -> bool:
    """Whether it holds some words, or the choices of a question."""
    return bool(_CHOICES.fullmatch(plain_name(field))) or any(map(_is_prose, _texts(field.of(record))))


def is_named_like_an_answer(column: object) -> bool:
    return bool(_ANSWER.search(plain_name(column)))


def may_be_answer(field: Field, record: Mapping[Any, Any]) -> bool:
    return is_named_like_an_answer(field) or is_part_of_task(field, record)


def _is_prose(text: str, words: int = 3) -> bool:
    """Some scripts have no spaces."""
    return len(text.split(maxsplit=words)) >= words or (len(text) > 3 * words and not text.isascii())


def _texts(value: object, with_numbers: bool = False) -> Iterator[str]:
    """The texts in a value, apart from its messages' roles."""
    value = listed(from_json(value))
    if isinstance(value, str):
        yield from filter(None, [value.strip()])
    elif isinstance(value, Mapping):
        labels = ("role", "from", "type") if is_message(value) or "type" in value else ()
        for key, item in value.items():
            if key not in labels:
                yield from _texts(item, with_numbers)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, with_numbers)
    elif with_numbers and isinstance(value, int | float) and not is_blank(value):
        yield str(value)
