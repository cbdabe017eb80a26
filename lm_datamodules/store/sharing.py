"""Corpora that share a source must hold out the same text, or one trains on the other's validation set."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import permutations

import numpy as np

from lm_datamodules.errors import ConfigError, LMDataWarning, naming
from lm_datamodules.files.memo import digest
from lm_datamodules.sources.base import BaseSource, Source
from lm_datamodules.store.corpus import CorpusSources
from lm_datamodules.store.split import Split, SplitName


def check_shared_rules(corpora: Sequence[CorpusSources]) -> None:
    """Before anything is tokenized: the same `val_fraction`, of the same documents or token files."""
    for one, *others in _sharing(corpora):
        for other in others:
            nouns = "Stages" if one.settings.noun == other.settings.noun == "stage" else "Corpora"
            names = f"{nouns} '{one.settings.name}' and '{other.settings.name}' share a source"
            if one.val_fraction != other.val_fraction:
                raise ConfigError(
                    f"{names} but hold out {one.val_fraction:g} and {other.val_fraction:g} of it, so one "
                    "would train on the other's validation text. Give both the same `val_fraction`, or a "
                    "`val_source`."
                )
            if one.val_fraction and (clash := _holdout_clash(_source(one), _source(other))):
                raise ConfigError(f"{names} {clash}")


def warn_of_trained_evaluation_files(corpora: Sequence[CorpusSources], trained: Collection[str]) -> None:
    """Compares whole files, which costs nothing. `plan` compares documents."""
    scored = [
        (corpus, split)
        for corpus in corpora
        for split in corpus.builders
        if split != "train" and _is_used_whole(_source(corpus, split))
    ]
    training = [
        corpus for corpus in corpora if corpus.settings.name in trained and _is_used_whole(_source(corpus))
    ]
    holders = _holders(training) if scored else {}
    for corpus, split in scored:
        contents = _source(corpus, split).contents()
        found = {holder for content in contents for holder in holders.get(content, ())}
        for other in sorted(found, key=training.index):
            warnings.warn(
                f"The `{split}_source` of {corpus.settings.noun} '{corpus.settings.name}' is also in the "
                f"`source` of {other.settings.noun} '{other.settings.name}', so it may score training text.",
                LMDataWarning,
                stacklevel=1,
            )


def check_tiny_holdouts(
    corpora: Sequence[CorpusSources], splits: Mapping[str, Mapping[SplitName, Split]]
) -> None:
    """Check corpora that share a source where one is too small for the usual holdout rule.

    That one holds out its lowest-hash text instead, and the larger one may train on that text.
    """
    pairs: list[tuple[CorpusSources, ...]] = []
    for group in _sharing(corpora):
        distinct = {
            digest([split.identity for split in splits[corpus.settings.name].values()]): corpus
            for corpus in reversed(group)
        }
        pairs += permutations(reversed(distinct.values()), 2)
    for one, other in pairs:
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
            f"{one.settings.label} is too small for `val_fraction` to split, and {other.settings.noun} "
            f"'{other.settings.name}' {clash}. Change `val_fraction` for both, or give both a `val_source`."
        )


def _source(corpus: CorpusSources, split: SplitName = "train") -> BaseSource:
    return corpus.builders[split].source


def _is_used_whole(source: BaseSource) -> bool:
    return not isinstance(source, Source) or (not source.filters and source.fraction_range is None)


def _holdout_clash(one: BaseSource, other: BaseSource) -> str | None:
    """Why two sources that share some data would hold out different text, if they would."""
    first, second = one.identity(), other.identity()
    if isinstance(one, Source):
        if any(first.get(setting) != second.get(setting) for setting in ("split", "separator", "regrouped")):
            return (
                "but cut it into different documents, so one would train on the other's validation text. "
                "Give both the same `split` and `separator`, or a `val_source`."
            )
    elif first != second:
        return (
            "in part, and each holds out the end of its own token files, which the other may train on. "
            "Give both the same files, or a `val_source`."
        )
    return None


def _sharing(corpora: Sequence[CorpusSources]) -> list[tuple[CorpusSources, ...]]:
    """The groups of corpora that have some file or other content in common."""
    with_source = [corpus for corpus in corpora if "train" in corpus.builders]
    if len(with_source) < 2:
        return []
    groups = dict.fromkeys(tuple(group) for group in _holders(with_source).values() if len(group) > 1)
    # In the config's order, so that every rank reports the same clash.
    places = {corpus: number for number, corpus in enumerate(with_source)}
    return sorted(groups, key=lambda group: [places[corpus] for corpus in group])


def _holders(corpora: Sequence[CorpusSources]) -> dict[str, list[CorpusSources]]:
    holders = defaultdict(list)
    for corpus in corpora:
        with naming(corpus.settings):
            for content in _source(corpus).contents():
                holders[content].append(corpus)
    return holders
