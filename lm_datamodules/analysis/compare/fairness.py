"""Where two runs differ in more than the order of their data."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from lm_datamodules.analysis.compare.served import Served
from lm_datamodules.batches.plan import RunPlan
from lm_datamodules.history import History


def planned_differences(one: Served, other: Served) -> Iterator[str]:
    yield from _token_differences(one.by_corpus, other.by_corpus, one.slack)
    if one.shapes != other.shapes:
        yield "row lengths or batch sizes"


def recorded_differences(one: History, other: History, slack: int) -> Iterator[str]:
    yield from _token_differences(_by_corpus(one), _by_corpus(other), slack)
    steps = one.validations[-1].step, other.validations[-1].step
    if steps[0] != steps[1]:
        yield f"steps ({steps[0]:,} and {steps[1]:,})"
    # Such a run's schedule bends at each decision, which no config can say.
    if not (changed_its_length(one) or changed_its_length(other)):
        rates = {point.step: point.rate for point in other.training}
        if any(
            not math.isclose(rate, rates.get(step, rate), abs_tol=1e-12) for step, *_, rate in one.training
        ):
            yield "learning rates"
    yield from set_differences(one.sets, other.sets)


def set_differences(one: Mapping[str, object], other: Mapping[str, object]) -> Iterator[str]:
    yield from (
        f"the validation set '{name}'" for name in {**one, **other} if one.get(name) != other.get(name)
    )


def padding_shares(run: RunPlan) -> dict[str, float]:
    """For each packed corpus, the expected share of its rows' positions that hold no token."""
    padding = defaultdict[str, float](float)
    positions = Counter[str]()
    for draw in (draw for epoch in run.schedule for draw in epoch.draws if draw.rows):
        if (packed := run.corpora.windows(draw.key).packed) is not None:
            padding[draw.key.corpus] += draw.rows * packed.padding() / len(packed)
            positions[draw.key.corpus] += draw.rows * draw.key.seq_len
    return {name: padding[name] / positions[name] for name in positions}


def changed_its_length(history: History) -> bool:
    return any(decision.kind != "set_mix" for decision in history.decisions)


def _by_corpus(history: History) -> dict[str, int]:
    return sum((Counter(stage.tokens) for stage in history.stages), Counter())


def _token_differences(one: dict[str, int], other: dict[str, int], slack: int) -> Iterator[str]:
    for name in one | other:
        if abs((mine := one.get(name, 0)) - (theirs := other.get(name, 0))) > slack:
            yield f"tokens of '{name}' ({mine:,} and {theirs:,})"
