"""What each validation set is, so that scores are compared only where they are of one set."""

import numpy as np
import xxhash

from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.files.memo import digest


def validation_sets(curriculum: OpenCurriculum) -> dict[str, dict[str, str]]:
    """For each, a hash of its `text` in any order and under any tokenizer, and one of its `rows`."""
    return {name: _identify(curriculum, name) for name in curriculum.having("val")}


def _identify(curriculum: OpenCurriculum, name: str) -> dict[str, str]:
    split, corpus, (seq_len, stage) = (
        curriculum.splits[name]["val"],
        curriculum.corpora[name],
        curriculum.scoring[name],
    )
    stream, in_order, total = split.stream, xxhash.xxh3_64(), 0
    text: object = split.identity  # Ready-made tokens have no text to know them by.
    if split.store is not None and split.store.stream.tokens == stream.tokens:
        for hashes in split.store.columns("hash"):
            in_order.update(hashes.tobytes())
            total += int(hashes.sum(dtype=np.uint64))
        text = [str(total % 2**64), split.store.documents, stream.masked]
    scored = corpus.val_tokens if (corpus.val_tokens or stream.tokens) < stream.tokens + seq_len else None
    cut = [stream.tokens, scored, seq_len, corpus.packing, stage.position_ids]
    rows = [text, in_order.hexdigest(), curriculum.tokenizer.fingerprint, *cut]
    return {"text": digest(text)[:16], "rows": digest(rows)[:16]}
