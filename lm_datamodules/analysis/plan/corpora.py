"""What a run takes from each corpus, and how much of that is text that it has had before."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from lm_datamodules.analysis.plan.order import planned_order
from lm_datamodules.analysis.plan.overlap import documents_in_use
from lm_datamodules.analysis.plan.result import PlannedCorpus, PlannedEpochs, PlannedWindows
from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.batches.run import Run
from lm_datamodules.errors import list_some
from lm_datamodules.files.memo import digest
from lm_datamodules.sampling.epoch import Draw

# Up to about this many passes, repeated text is commonly found to be nearly as good as new.
MANY_PASSES = 4


def planned_corpora(run: Run, epochs: list[PlannedEpochs]) -> list[PlannedCorpus]:
    curriculum = run.curriculum
    ends = all(each.count is not None for each in epochs)
    by_stage: dict[str, Counter[str]] = defaultdict(Counter)
    passes: dict[str, float] = defaultdict(float)
    for each in epochs:
        for part in each.mix:
            name = curriculum.same_data[part.stage][0]
            by_stage[name][each.stage] += (each.count or 1) * part.tokens
            passes[name] += (each.count or 0) * part.passes
    coverage, windows, corpora = _coverage(run, epochs) if ends else {}, planned_windows(run), []
    for name, splits in curriculum.splits.items():
        names = curriculum.same_data.get(name, [name])
        if name != names[0]:
            continue
        train, drawn = splits.get("train"), sum(by_stage[name].values())
        unique, estimated = _unique(coverage[name], drawn) if name in coverage else (0, False)
        caps = filter(None, (curriculum.corpora[each].max_passes for each in names))
        corpora.append(
            PlannedCorpus(
                name=name,
                also_named=names[1:],
                source=next(iter(splits.values())).description,
                documents=documents_in_use(train) if train else None,
                source_tokens=train.stream.tokens if train else 0,
                val_tokens=splits["val"].stream.tokens if "val" in splits else 0,
                test_tokens=splits["test"].stream.tokens if "test" in splits else 0,
                tokens_by_stage=dict(by_stage[name]),
                drawn_tokens=drawn if ends else None,
                passes=passes[name] if ends else None,
                max_passes=min(caps, default=None),
                unique_tokens=unique if ends else None,
                repeated_tokens=drawn - unique if ends else None,
                estimated=estimated,
                windows=[cut for each in names for cut in windows[each]],
                order=planned_order(run, name),
            )
        )
    return corpora


def planned_windows(run: Run) -> dict[str, list[PlannedWindows]]:
    """Each name's text at every length at which it is drawn."""
    found = defaultdict(list)
    for stream in dict.fromkeys(draw.stream for epoch in run.schedule.epochs for draw in epoch.draws):
        windows = run.curriculum.windows(stream)
        if windows.packed is not None:
            tail, padding = 0, windows.packed.padding()
        else:
            _, start, stop = (
                int(each[0]) for each in windows.cuts(np.array([(windows.count - 1) * windows.step]))
            )
            tail, padding = windows.tokens - stop, max(0, windows.seq_len - (stop - start))
        found[stream.corpus].append(
            PlannedWindows(stream.seq_len, stream.mixed_in, windows.count, tail, padding)
        )
    return found


def corpus_notes(curriculum: OpenCurriculum, corpora: list[PlannedCorpus]) -> Iterator[str]:
    readers: dict[str, list[str]] = defaultdict(list)
    for each in corpora:
        label, passes = curriculum.corpora[each.name].label, round(each.passes or 0, 2)
        if passes > MANY_PASSES:
            yield (
                f"{label} is read {passes:,.2f} times over, and text teaches less and less after about "
                f"{MANY_PASSES} passes. Lower its share, add data, or set `max_passes`."
            )
        elif (
            each.repeated_tokens and each.estimated and (each.unique_tokens or 0) < 0.99 * each.source_tokens
        ):
            cause = "Its open pass was laid out for other lengths than those added at the resume."
            if each.name not in curriculum.order.cut_short:
                cause = (
                    "Sliding windows, best-fit rows of different lengths and `order_version` 1 each keep a "
                    "position of their own, and rows that an epoch drops count as read."
                )
            count = f"about {each.repeated_tokens:,} tokens"
            yield f"{label}: {count} are repeated before the rest has come once. {cause}"
        if each.tokens_by_stage:
            readers[digest(curriculum.splits[each.name]["train"].identity["source"])].append(each.name)
    for names in (names for names in readers.values() if len(names) > 1):
        yield (
            f"{list_some(names)} read one source with different data settings, so each keeps a position of "
            "its own, and what they repeat of each other is not counted. Give them the same settings to "
            "share one."
        )


@dataclass
class _Visit:
    """What is served of one pass. `text` is the tokens that all of it covers, `overlap` times each."""

    shuffled: bool
    text: int = 0
    overlap: float = 1
    tokens: int = 0
    fraction: float = 0


def _coverage(run: Run, epochs: list[PlannedEpochs]) -> dict[str, dict[Hashable, _Visit]]:
    """Each corpus's passes."""
    visits: dict[str, dict[Hashable, _Visit]] = defaultdict(dict)

    def visit(draw: Draw, serial: int, rows: int) -> None:
        extent, windows = draw.extent, run.curriculum.windows(draw.stream)
        position = draw.stream if run.curriculum.order.version == 1 else extent.position
        found = visits[extent.corpus].setdefault((position, serial), _Visit(extent.shuffle))
        found.overlap = max(1, windows.seq_len / windows.stride)
        found.text = max(
            found.text, (extent.windows - 1) * min(windows.stride, windows.seq_len) + windows.seq_len
        )
        found.tokens += rows * windows.seq_len
        found.fraction = min(1, found.fraction + rows / extent.windows)

    if run.schedule.endless:
        (draw,), served = run.schedule.epochs[-1].draws, sum(each.rows * (each.count or 0) for each in epochs)
        # The rows that each epoch drops are taken to be spread evenly over the passes.
        reach = max(
            served,
            sum(draw.rows * (each.count or 0) for each in epochs[:-1]) + _reach(epochs[-1:], draw.rows),
        )
        for serial, start in enumerate(range(0, min(reach, 64 * draw.extent.windows), draw.extent.windows)):
            visit(draw, serial, min(draw.extent.windows, reach - start) * served // reach)
        return visits
    for each in epochs:
        for index in range(each.first_epoch, each.first_epoch + (each.count or 0)):
            for route in run.curriculum.order[index].routes:
                draw, left = (
                    run.schedule[index].draws[route.numbers[0]],
                    sum(each.mix[n].rows for n in route.numbers),
                )
                for leg in route.legs:
                    rows, left = min(left, leg.rows), max(0, left - leg.rows)
                    for serial, count in enumerate(
                        [min(rows, leg.extent.windows), rows - leg.extent.windows], leg.serial
                    ):
                        if count > 0:
                            visit(draw, serial, count)
    return visits


def _reach(last: list[PlannedEpochs], rows: int) -> int:
    """How far into an endless stage's text these epochs go, with the rows dropped between them."""
    return sum(((each.count or 1) - 1) * rows + each.rows for each in last)


def _unique(visits: Mapping[Hashable, _Visit], drawn: int) -> tuple[int, bool]:
    """The tokens that come for the first time, and whether that is only an estimate."""
    first, *others = each = list(visits.values())
    if not others and first.overlap == 1:
        return drawn, False
    text, most = max(visit.text for visit in each), max(visit.fraction for visit in each)
    if not first.shuffled or most == 1:
        return min(drawn, max(round(visit.text * visit.fraction) for visit in each)), most < 1
    unread = math.prod((1 - visit.fraction) ** visit.overlap for visit in each)
    return min(drawn, round(text * (1 - unread))), True
