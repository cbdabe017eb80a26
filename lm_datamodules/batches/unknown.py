"""Refuses a corpus that the tokenizer can't spell."""

from lm_datamodules.batches.corpora import OpenCorpora


def check_unknown(corpora: OpenCorpora) -> None:
    """See `max_unknown`."""
