"""A chat as texts and special ids, and the loss mask over its tokens.

`tokenizers` 1.0 reports no offsets, so a place in the text becomes a place in the ids by encoding the
stretch that leads up to it from the last special token: a *probe*.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.documents import Remark
from lm_datamodules.errors import TokenizerError

# Text, and the ids of special tokens.
Parts = list[str | int]


class Place(NamedTuple):
    """`offset` characters into the text that follows a chat's first `specials` special tokens."""

    specials: int
    offset: int


@dataclass(frozen=True)
class RenderedChat:
    """`parts` are texts and special ids in turn, with text (maybe empty) first and last.

    `spans` are the stretches in the loss, or with `spans_are_left_out` those that are not.
    """

    parts: Parts
    spans: list[tuple[Place, Place]]
    spans_are_left_out: bool = False
    remarks: tuple[Remark, ...] = ()

    def probes(self) -> Iterator[Parts]:
        for span in self.spans:
            for specials, offset in span:
                index = 2 * specials
                yield [*self.parts[max(index - 1, 0) : index], str(self.parts[index])[:offset]]


def loss_mask(
    chat: RenderedChat, ids: NDArray[np.integer[Any]], probes: Iterator[NDArray[np.integer[Any]]]
) -> NDArray[np.uint8]:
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
        before, through = next(probes), next(probes)
        origin = origins[start.specials]
        # A token that straddles the start differs from the probe's last, and so counts as the span's.
        actual = ids[origin : origin + len(before)]
        differing = np.flatnonzero(actual != before[: len(actual)])
        first = origin + (differing[0] if len(differing) else len(actual))
        mask[first : origins[end.specials] + len(through)] = not chat.spans_are_left_out
    return mask
