"""What `setup` checks once the stores are open: that the data is what the settings suggest, on every rank."""

from collections.abc import Iterator
from typing import Any

from lm_datamodules.batches.coverage import lost_in_reading, lost_in_rows
from lm_datamodules.batches.identity import describe_changes, identity_of, outdated_stores
from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.errors import ConfigError
from lm_datamodules.files.memo import digest
from lm_datamodules.sampling.order import LATEST_VERSION

_TINY_VALIDATION_SET = 100_000  # Tokens.


def shortfalls(opened: OpenCurriculum) -> Iterator[str]:
    """Where the data is less than the settings or the records suggest."""
    yield from lost_in_reading(opened)
    yield from lost_in_rows(opened)
    for name in opened.having("train"):
        corpus, splits = opened.corpora[name], opened.splits[name]
        tokens = splits["train"].stream.tokens
        if corpus.max_tokens is not None and tokens < corpus.max_tokens:
            yield (
                f"{corpus.label}: `max_tokens` is {corpus.max_tokens:,}, but the source has only {tokens:,} "
                "training tokens."
            )
        if (table := opened.order_tables.get(name)) is not None and table.tokens < tokens:
            yield (
                f"{corpus.label}: {table.scores.unscored:,} of {table.scores.documents:,} training documents "
                f"have no score for `order_by` ({corpus.order_by}). They are skipped as bad records, with "
                f"their {tokens - table.tokens:,} tokens."
            )
        only_held_out = name not in opened.first_drawn_in and splits["train"].identity.get("val_fraction")
        if only_held_out and (scored := splits["val"].stream.tokens) < _TINY_VALIDATION_SET:
            yield (
                f"{corpus.label} is never trained on, and only its holdout is scored: {scored:,} of "
                f"{scored + tokens:,} tokens. To score all of it, list it under `corpora` with its text as "
                "`val_source`, and no `source`."
            )


def as_seen(opened: OpenCurriculum, fitting: bool) -> dict[str, Any]:
    """What must be the same on every rank."""
    sizes: list[object] = [(each.batch_size, each.tokens_per_batch) for each in opened.stages.values()]
    sizes += [(each.val_batch_size, each.val_seq_len, each.val_tokens) for each in opened.corpora.values()]
    sizes.append(opened.shared.order_version or LATEST_VERSION)
    sizes += [table.checksum for table in opened.order_tables.values()]
    splits = {
        name: {of: split.identity for of, split in each.items()} for name, each in opened.splits.items()
    }
    rest = digest([sizes, splits, outdated_stores(opened)])
    return {"identity": identity_of(opened) if fitting else None, "rest": rest}


def check_agreement(seen: list[dict[str, Any]]) -> None:
    for rank, each in enumerate(seen[1:], start=1):
        first = seen[0]["identity"]
        changes = describe_changes(first, each["identity"]) if first else []
        if changes or each["rest"] != seen[0]["rest"]:
            detail = (
                "; ".join(changes)
                or "their stages, batch sizes, `order_by`, `order_version` or evaluation data differ"
            )
            raise ConfigError(
                f"Ranks 0 and {rank} would see different data. From rank 0 to rank {rank}: {detail}. "
                "Give every process the same config and the same files."
            )
