"""Corpora that share a source must hold out the same text, or one trains on the other's validation set."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from lm_datamodules.errors import ConfigError, naming
from lm_datamodules.sources.base import BaseSource, Source
from lm_datamodules.store.corpus import CorpusSources
from lm_datamodules.store.split import SplitName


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
            if (
                one.val_fraction
                and isinstance(_source(one), Source)
                and one.settings.holdout != other.settings.holdout
            ):
                raise ConfigError(f"{names} but hold out other parts of it. Give both the same `holdout`.")
            if one.val_fraction and (clash := _holdout_clash(_source(one), _source(other))):
                raise ConfigError(f"{names} {clash}")


def check_evaluation_files(corpora: Sequence[CorpusSources], trained: Collection[str]) -> None:
    """For `decontaminate: exact`: a file that is both trained on and scored must give equal documents."""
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
        source = _source(corpus, split)
        found = {holder for content in source.contents() for holder in holders.get(content, ())}
        for other in sorted(found, key=training.index):
            if not isinstance(source, Source) or _cut_differently(source, _source(other)):
                raise ConfigError(
                    f"The `{split}_source` of {corpus.settings.noun} '{corpus.settings.name}' is also in the "
                    f"`source` of {other.settings.noun} '{other.settings.name}', as ready-made tokens or cut "
                    "into other documents. Take it out of the `source`, or set `decontaminate` to 'near'."
                )


def _source(corpus: CorpusSources, split: SplitName = "train") -> BaseSource:
    return corpus.builders[split].source


def _is_used_whole(source: BaseSource) -> bool:
    return not isinstance(source, Source) or (not source.filters and source.fraction_range is None)


def _cut_differently(one: BaseSource, other: BaseSource) -> bool:
    first, second = one.identity(), other.identity()
    cutting = ("split", "separator", "regrouped", "transform")
    return any(first.get(setting) != second.get(setting) for setting in cutting)


def _holdout_clash(one: BaseSource, other: BaseSource) -> str | None:
    """Why two sources that share some data would hold out different text, if they would."""
    if isinstance(one, Source):
        if _cut_differently(one, other):
            return (
                "but cut it into different documents, so one would train on the other's validation text. "
                "Give both the same `split`, `separator` and `transform`, or a `val_source`."
            )
    elif one.identity() != other.identity():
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
