"""Stages that share a source must hold out the same text, or one trains on the other's validation set."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import permutations, product

import numpy as np

from lm_datamodules.errors import ConfigError, LMDataWarning, naming_stage
from lm_datamodules.store.corpus import CorpusSupplies
from lm_datamodules.store.supply import Split, SplitName


def check_shared_rules(corpora: Sequence[CorpusSupplies]) -> None:
    """Before anything is tokenized: the same `val_fraction`, of the same documents or token files."""
    for one, other in _sharing_pairs(corpora):
        names = f"Stages '{one.settings.name}' and '{other.settings.name}' share a source"
        if one.val_fraction != other.val_fraction:
            raise ConfigError(
                f"{names} but hold out {one.val_fraction:g} and {other.val_fraction:g} of it, so one would "
                "train on the other's validation text. Give both the same `val_fraction`, or a `val_source`."
            )
        if one.val_fraction and (clash := one.given["train"].holdout_clash(other.given["train"])):
            raise ConfigError(f"{names} {clash}")


def warn_of_trained_evaluation_files(corpora: Sequence[CorpusSupplies]) -> None:
    """Compares whole files, which costs nothing. `plan` compares documents."""
    for scored, trained in product(corpora, repeat=2):
        training = trained.given["train"]
        for split, source in scored.given.items():
            if (
                split != "train"
                and source.is_whole
                and training.is_whole
                and source.contents() & training.contents()
            ):
                warnings.warn(
                    f"The `{split}_source` of stage '{scored.settings.name}' is also in the `source` of "
                    f"stage '{trained.settings.name}', so it may score training text.",
                    LMDataWarning,
                    stacklevel=1,
                )


def check_tiny_holdouts(
    corpora: Sequence[CorpusSupplies], splits: Mapping[str, Mapping[SplitName, Split]]
) -> None:
    """Check corpora that share a source where one is too small for the usual holdout rule.

    That one holds out its lowest-hash text instead, and the larger one may train on that text.
    """
    for one, other in _sharing_pairs(corpora):
        tiny, large = (splits[corpus.settings.name]["train"].store for corpus in (one, other))
        if tiny is None or large is None or (lowest := tiny.manifest.holdout["lowest"]) is None:
            continue
        # A text whose tail is held out is indexed by the hashes of its two parts, not by `lowest`.
        whole = [np.array([lowest], np.uint64)]
        trained = np.concatenate([*tiny.columns("hash"), *(whole if tiny.manifest.holdout["tail"] else [])])
        validation = splits[other.settings.name]["val"].store
        if any(np.isin(hashes, whole).any() for hashes in large.columns("hash")):
            clash = "trains on the text that it holds out instead"
        elif validation and any(np.isin(hashes, trained).any() for hashes in validation.columns("hash")):
            clash = "holds out text that it trains on"
        else:
            continue
        raise ConfigError(
            f"Stage '{one.settings.name}' is too small for `val_fraction` to split, and stage "
            f"'{other.settings.name}' {clash}. Change `val_fraction` for both, or give both a `val_source`."
        )


def _sharing_pairs(corpora: Sequence[CorpusSupplies]) -> list[tuple[CorpusSupplies, CorpusSupplies]]:
    if len(corpora) == 1:
        return []
    contents = {}
    for corpus in corpora:
        with naming_stage(corpus.settings.name):
            contents[corpus] = corpus.given["train"].contents()
    return [(one, other) for one, other in permutations(corpora, 2) if contents[one] & contents[other]]
