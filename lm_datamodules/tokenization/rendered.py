"""A chat as texts and special ids, and the loss mask over its tokens.

`tokenizers` 1.0 reports no offsets, so a place in the text becomes a place in the ids by encoding the
stretch that leads up to it from the last special token: a *probe*.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.documents import Remark
from lm_datamodules.errors import TokenizerError

# Text, and the ids of special tokens.
Parts = list[str | int]
_Ids = NDArray[np.integer[Any]]
_Decoder = Callable[[_Ids], str]


class Place(NamedTuple):
    """`offset` characters into the text that follows a chat's first `specials` special tokens."""

    specials: int
    offset: int


class Hole(NamedTuple):
    """A part of a message that is outside the loss. From `text_end` to `end` it is white space."""

    start: Place
    text_end: Place
    end: Place


@dataclass(frozen=True)
class RenderedChat:
    """`parts` are texts and special ids in turn, with text (maybe empty) first and last.

    `spans` are the stretches in the loss, or with `spans_are_left_out` those that are not.
    """

    parts: Parts
    spans: list[tuple[Place, Place]]
    spans_are_left_out: bool = False
    remarks: tuple[Remark, ...] = ()
    holes: tuple[Hole, ...] = ()

    def probes(self) -> Iterator[Parts]:
        for span in (*self.spans, *self.holes):
            for specials, offset in span:
                index = 2 * specials
                yield [*self.parts[max(index - 1, 0) : index], str(self.parts[index])[:offset]]


def loss_mask(chat: RenderedChat, ids: _Ids, probes: Iterator[_Ids], decode: _Decoder) -> NDArray[np.uint8]:
    """1 on each token that is in the loss. Takes the ids of `chat.probes()` from `probes`."""
    special_ids = chat.parts[1::2]
    landmarks = np.flatnonzero(np.isin(ids, special_ids))
    if len(landmarks) != len(special_ids):
        raise TokenizerError(
            "The assistant's tokens can't be found: the tokenizer gives unknown characters the id of a token "
            "that its chat template uses. Train on whole chats, or give it an unknown token of its own."
        )
    origins = [0, *landmarks.tolist()]
    mask = np.full(len(ids), chat.spans_are_left_out, np.uint8)
    for start, end in chat.spans:
        # A token that straddles either end counts as the span's.
        first, _ = _reach(ids, origins[start.specials], next(probes), decode)
        last, is_inside_a_token = _reach(ids, origins[end.specials], next(probes), decode)
        mask[first : last + is_inside_a_token] = not chat.spans_are_left_out
    for hole in chat.holes:
        # A token that only takes its leading space from the hole is the next word's, and stays.
        first, _ = _reach(ids, origins[hole.start.specials], next(probes), decode)
        last, is_inside_a_token = _reach(ids, origins[hole.text_end.specials], next(probes), decode)
        last_space, _ = _reach(ids, origins[hole.end.specials], next(probes), decode)
        mask[first : max(last + is_inside_a_token, last_space)] = 0
    return mask


def _reach(ids: _Ids, origin: int, probe: _Ids, decode: _Decoder) -> tuple[int, bool]:
    """The end of the tokens that lie wholly within a probe's text, and whether some of that is left over."""
    actual = ids[origin : origin + len(probe)]
    differing = np.flatnonzero(actual != probe[: len(actual)])
    if not len(differing):
        return origin + len(actual), False
    # What follows can change how the text is split: "\n\n" is one token at the end, and two before a word.
    shared = max(int(differing[0]) - 1, 0)  # With the token before, as a decoder may trim its text's start.
    text = decode(probe[shared:])
    stop = origin + int(differing[0])
    while stop < len(ids) and text.startswith(covered := decode(ids[origin + shared : stop + 1])):
        stop += 1
        if covered == text:
            return stop, False
    return stop, True
