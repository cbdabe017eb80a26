"""For each held-out set and each training text: how much has leaked, which documents, and an example."""

from collections.abc import Iterator

import numpy as np

from lm_datamodules.analysis.leaks.result import Leak, LeakedDocument, LeakExample
from lm_datamodules.batches.plan import RunPlan
from lm_datamodules.cleaning.near import HeldOutRuns, RunIndex
from lm_datamodules.cleaning.ngrams import WordReader
from lm_datamodules.files.memo import digest
from lm_datamodules.ragged import Ints
from lm_datamodules.store.split import Split

_EXAMPLE_TOKENS = 160
_EXAMPLE_CHARACTERS = 120


def find_leaks(run: RunPlan) -> list[Leak]:
    """One for each pair of a validation or test set and a corpus that is trained on."""
    reader = WordReader(run.corpora.tokenizer)
    splits = run.corpora.splits
    scored = {(name, of): split for name in splits for of, split in splits[name].items() if of != "train"}
    distinct = {digest(split.identity): split for split in scored.values()}
    sets = {key: HeldOutRuns.read(split, reader) for key, split in distinct.items()}
    if not sets:
        return []
    index = RunIndex(list(sets.values()), reader)
    leaks = []
    numbers = {key: index.numbers_of(held_out) for key, held_out in sets.items()}
    for names in _trained_texts(run):
        trained = splits[names[0]]["train"]
        seen = _first_seen(index, trained, names[0])
        for (name, of), split in scored.items():
            key = digest(split.identity)
            leaks += [_leak(name, of, sets[key], alias, trained, seen[numbers[key]]) for alias in names]
    order: list[tuple[str, str]] = list(scored)
    return sorted(leaks, key=lambda leak: order.index((leak.corpus, leak.split)))


def _first_seen(index: RunIndex, split: Split, name: str) -> Ints:
    """For each hash, the token at which the split first has that run, or -1."""
    seen = np.full(len(index.hashes), -1)
    for hits in index.search(split, name):
        # As unsigned numbers, the least of -1 and a place is the place.
        np.minimum.at(seen.view(np.uint64), hits.numbers, hits.block.tokens(hits.runs).astype(np.uint64))
    return seen


def _trained_texts(run: RunPlan) -> Iterator[list[str]]:
    """The names of each training text that a stage or a decision draws on."""
    drawn = {name for stage in run.schedule.stages.values() for name in stage.names}
    alike: dict[str, list[str]] = {}
    for name in filter(drawn.__contains__, run.corpora.splits):
        alike.setdefault(digest(run.corpora.splits[name]["train"].identity), []).append(name)
    yield from alike.values()


def _leak(name: str, of: str, held_out: HeldOutRuns, trained_in: str, trained: Split, seen: Ints) -> Leak:
    """`seen` has the training token of each of the set's runs, or -1."""
    hits = np.flatnonzero(seen >= 0)
    runs = np.diff(held_out.firsts)
    found = held_out.found_in_each(seen >= 0)
    leaked = []
    for document in np.flatnonzero(2 * found > runs).tolist():
        own = hits[slice(*hits.searchsorted(held_out.firsts[document : document + 2]))]
        # The longest unbroken stretch is the copy. A stock phrase may have been seen elsewhere first.
        breaks = np.flatnonzero(np.diff(own, prepend=-2, append=-2) != 1)
        run = own[breaks[np.diff(breaks).argmax()]]
        places = held_out.split.place(int(held_out.tokens[run])), trained.place(int(seen[run]))
        leaked.append(LeakedDocument(int(runs[document]), int(found[document]), *places))
    return Leak(
        corpus=name,
        split=of,
        trained_in=trained_in,
        documents=len(leaked),
        out_of=len(runs),
        share=len(leaked) / len(runs),
        too_short=int((runs == 0).sum()),
        runs=len(seen),
        runs_found=len(hits),
        example=_example(held_out, leaked) if leaked else None,
        leaked=leaked,
    )


def _example(held_out: HeldOutRuns, leaked: list[LeakedDocument]) -> LeakExample:
    document = max(leaked, key=lambda document: document.runs_found)
    token = document.held_out.token
    stop = int(held_out.bounds[held_out.bounds.searchsorted(token, "right")])
    ids = held_out.split.stream.read(token, min(stop, token + _EXAMPLE_TOKENS))
    text = " ".join(held_out.split.tokenizer.decode(ids).split())
    return LeakExample(**vars(document), text=text[:_EXAMPLE_CHARACTERS])
