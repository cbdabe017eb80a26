"""Keeps a report from ranking runs by scores on different text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from lm_datamodules.errors import list_some
from lm_datamodules.history import History


def disambiguate_sets(runs: Sequence[tuple[str, History]]) -> Iterator[str]:
    """Rename, in place, the sets that share a name but hold different text. Yields a note on each."""
    texts: dict[str, dict[str, list[tuple[str, History]]]] = defaultdict(lambda: defaultdict(list))
    for label, history in runs:
        for name, identity in history.sets.items():
            texts[name][identity["text"]].append((label, history))
    for name, kinds in texts.items():
        if len(kinds) == 1:
            [alike] = kinds.values()
            if len({history.sets[name]["rows"] for _, history in alike}) > 1:
                yield (
                    f"'{name}' is the same text in these runs, but is cut into other rows: by its order, the "
                    "tokenizer, the length or `val_tokens`. That alone moves its scores a little."
                )
            continue
        shown = []
        for number, alike in enumerate(kinds.values()):
            own = f"{name} [{ascii_uppercase[number] if len(kinds) <= 26 else number + 1}]"
            shown.append(f"'{own}' for {list_some(dict.fromkeys(label for label, _ in alike), 4)}")
            for validation in (recorded for _, history in alike for recorded in history.validations):
                validation.sets = {
                    own if key == name else key: scores for key, scores in validation.sets.items()
                }
        yield (
            f"The validation sets called '{name}' hold different documents, so the runs are not ranked on "
            f"them: they are shown apart, as {' and '.join(shown[:4])}. Give the runs one `val_source`."
        )
    unknown = [label for label, history in runs if history.validations and not history.sets]
    if unknown and len(runs) > 1:
        yield (
            f"An earlier release recorded {list_some(dict.fromkeys(unknown), 4)}, without saying what the "
            "validation sets hold. Sets of one name are taken to be the same."
        )


def corpus_of(set_name: str) -> str:
    """The name without the suffix from `disambiguate_sets`. A corpus's name has no space."""
    return set_name.partition(" [")[0]
