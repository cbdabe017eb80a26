"""What `order_by` takes: the name of a score, or an object that scores documents."""

import re
from typing import Protocol, runtime_checkable

from lm_datamodules.errors import ConfigError
from lm_datamodules.values import check_count

_MOST_BINS = 10_000


@runtime_checkable
class Scorer(Protocol):
    def fingerprint(self) -> str: ...


def order_name(order_by: str | Scorer) -> str:
    """What stands for it in a checkpoint, in the cache and in messages."""
    return order_by if isinstance(order_by, str) else order_by.fingerprint()


def check_order(order_by: object, bins: int) -> None:
    check_count("order_bins", bins)
    if bins > _MOST_BINS:
        raise ConfigError(f"`order_bins` can be at most {_MOST_BINS:,}; got {bins:,}.")
    is_known = isinstance(order_by, str) and re.fullmatch("length|compression|column:.+", order_by)
    if order_by is not None and not is_known:
        raise ConfigError(
            "`order_by` must be 'length', 'compression' or 'column:NAME', as in 'column:level'; got "
            f"{order_by!r}."
        )
