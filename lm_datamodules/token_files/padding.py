"""Finds padding among ready-made tokens, where nothing marks it but that one id repeats."""

from collections import Counter

import numpy as np

from lm_datamodules.documents import ArrayFile
from lm_datamodules.token_files.sample import sampled_ranges
from lm_datamodules.token_files.stream import TokenStream

_SHORTEST_RUN = 8  # A few EOS in a row are empty documents.
_EDGE = 3
_SAMPLED_ROWS = 128
_MOST_PADDING = 0.01


def repeated_ids(stream: TokenStream) -> list[tuple[int, float]]:
    """Each id whose long runs make up over 1% of the targets, with that share."""
    repeats = Counter[int]()
    targets = 0
    for start, stop in sampled_ranges(stream.tokens):
        ids = stream.read(start, stop)
        mask = stream.read_mask(start, stop)
        is_target = np.ones(len(ids), bool) if mask is None else mask != 0
        borders = np.flatnonzero(ids[1:] != ids[:-1]) + 1
        lengths = np.diff(borders, prepend=0, append=len(ids))
        in_long_run = np.repeat(lengths >= _SHORTEST_RUN, lengths)
        repeats.update(ids[in_long_run & is_target].tolist())
        targets += int(is_target.sum())
    return [(id_, count / targets) for id_, count in repeats.most_common() if count > _MOST_PADDING * targets]


def row_padding(tokens: ArrayFile, width: int) -> int | None:
    """The id with a run of which most rows end, or most rows begin, if there is one."""
    if width < _EDGE or not tokens.count:
        return None
    rows = np.memmap(tokens.path, tokens.dtype, "r", tokens.offset, (tokens.count // width, width))
    sample = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
    for edge in (sample[:, -_EDGE:], sample[:, :_EDGE]):
        runs = Counter(row[0] for row in edge.tolist() if len(set(row)) == 1)
        for id_, count in runs.items():
            if count > len(sample) / 2:
                return int(id_)
    return None
