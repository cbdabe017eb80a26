"""What `order_by` takes: the name of a score, or an object that scores documents."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.errors import ConfigError
from lm_datamodules.values import check_count

_MOST_BINS = 10_000


class TokenizedDocument(NamedTuple):
    """A document's ids as stored, with any BOS and EOS, and for each whether training has it in the loss."""

    ids: NDArray[np.int64]
    is_target: NDArray[np.bool_]


class Scorer(ABC):
    """Gives each training document a difficulty. Any class with these two methods counts as one."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        # Not a Protocol, for which the config parser would demand the very same type annotations.
        has_methods = all(callable(getattr(other, name, None)) for name in ("fingerprint", "score"))
        return True if cls is Scorer and has_methods else NotImplemented

    @abstractmethod
    def fingerprint(self) -> str:
        """A short text that changes whenever the scores would. They are cached under it."""

    @abstractmethod
    def score(self, documents: Iterable[TokenizedDocument], tokenizer: Any) -> Iterable[float]:
        """A finite number for each document, in their order. `tokenizer` is the data's.

        Each number is saved as it is yielded. After an interruption, `documents` are those that have none.
        """


def order_name(order_by: str | Scorer) -> str:
    """What stands for it in a checkpoint, in the cache and in messages."""
    if isinstance(order_by, str):
        return order_by
    name = type(order_by).__name__
    fingerprint = order_by.fingerprint()
    if not (isinstance(fingerprint, str) and fingerprint):
        raise ConfigError(
            f"{name}.fingerprint() gave {fingerprint!r:.60}. Return a text that changes whenever its scores "
            "would, such as 'v1'."
        )
    return f"{name}({fingerprint})"


def check_order(order_by: object, bins: int) -> None:
    check_count("order_bins", bins)
    if bins > _MOST_BINS:
        raise ConfigError(f"`order_bins` can be at most {_MOST_BINS:,}; got {bins:,}.")
    is_name = isinstance(order_by, str) and re.fullmatch("length|compression|column:.+", order_by)
    if not (order_by is None or is_name or isinstance(order_by, Scorer)):
        raise ConfigError(
            "`order_by` must be 'length', 'compression' or 'column:NAME', as in 'column:level', or a scorer: "
            "an object with the methods `fingerprint` and `score`, such as lm_models.LossScorer(model=...); "
            f"got {order_by!r}."
        )
