"""What a config will train on, worked out by the code that training uses."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from lm_datamodules.analysis.overlap import documents_in_use, find_overlaps
from lm_datamodules.analysis.plan_result import (
    Plan,
    PlannedEpochs,
    PlannedShare,
    PlannedStage,
    PlannedWindows,
)
from lm_datamodules.analysis.plan_run import open_run
from lm_datamodules.base import BaseDataModule
from lm_datamodules.batches.run import Run
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.errors import LMDataWarning
from lm_datamodules.sampling.schedule import Stream


def plan(
    data: BaseDataModule,
    *,
    devices: int = 1,
    num_nodes: int = 1,
    accumulate_grad_batches: int | Mapping[int, int] = 1,
    limit_train_batches: int | float | None = None,
    max_epochs: int | None = None,
    max_steps: int = -1,
) -> Plan:
    """What a Trainer with these settings will train on. Print the result, or call its `to_json()`.

    It prepares `data` unless that is set up already, and warns of held-out documents that are trained on.

    Args:
        data: A stage or a curriculum.
        devices: Processes on each node. They need not exist here.
        num_nodes: Nodes.
        accumulate_grad_batches: Batches in a step, or a GradientAccumulationScheduler's {epoch: batches}.
        limit_train_batches: The most batches in an epoch, or a fraction of them.
        max_epochs: The Trainer's limit, if it has one.
        max_steps: The Trainer's limit, or -1.
    """
    settings = RunSettings.from_arguments(
        devices, num_nodes, accumulate_grad_batches, limit_train_batches, max_epochs, max_steps
    )
    return make_plan(data, settings)


def make_plan(data: BaseDataModule, settings: RunSettings) -> Plan:
    run = open_run(data, settings)
    epochs = _merged(_epochs(run, settings)) if settings.limit_train_batches else []
    overlaps, unchecked = find_overlaps(run.curriculum)
    for overlap in overlaps:
        warnings.warn(
            f"{overlap} That flatters its scores. Remove them from one side.", LMDataWarning, stacklevel=3
        )
    steps = _total(epochs, "steps")
    whole = None if run.schedule.endless else run.total_steps
    stopped_by = None
    if not settings.limit_train_batches:
        stopped_by = "limit_train_batches"
    elif steps != whole:
        stopped_by = "max_steps" if steps == run.max_steps else "max_epochs"
    return Plan(
        processes=settings.processes,
        total_epochs=None if steps is None else sum(each.count or 0 for each in epochs),
        total_steps=steps,
        total_tokens=_total(epochs, "tokens"),
        dropped_tokens=_total(epochs, "dropped_tokens"),
        stopped_by=stopped_by,
        curriculum_steps=whole,
        epochs=epochs,
        stages=_stages(run, epochs),
        overlaps=overlaps,
        unchecked=unchecked,
    )


def _epochs(run: Run, settings: RunSettings) -> Iterator[PlannedEpochs]:
    """The epochs that the run reaches. An endless stage's come many at a time, so any number is quick."""
    changes = list(settings.accumulation)
    index, last_step = 0, run.last_step
    while last_step is None or run.steps_before(index) < last_step:
        left = None if last_step is None else last_step - run.steps_before(index)
        planned = _epoch(run, index, left)
        if run.schedule.endless:
            counts = [change - index for change in changes if change > index]
            counts += [left // planned.steps] if left is not None and planned.steps else []
            planned = replace(planned, count=min(counts, default=None))
        yield planned
        if planned.count is None:
            return
        index += planned.count


def _epoch(run: Run, index: int, steps_left: int | None) -> PlannedEpochs:
    epoch, batching = run.schedule[index], run.batching(index)
    steps = batching.steps if steps_left is None else min(batching.steps, steps_left)
    batches = min(batching.stop, steps * batching.accumulation)
    rows, cut_short = batching.row_at(batches), steps < batching.steps
    mix = [
        PlannedShare(name, count, count * epoch.seq_len, count / max(1, rows), count / draw.windows)
        for draw, (name, count) in zip(epoch.draws, epoch.rows_by_stage(0, rows).items(), strict=True)
    ]
    return PlannedEpochs(
        stage=epoch.stage.name,
        first_epoch=index,
        count=1,
        first_step=run.steps_before(index),
        seq_len=epoch.seq_len,
        batch_size=batching.batch_size,
        accumulation=batching.accumulation,
        batches=batches,
        steps=steps,
        rows=rows,
        tokens=rows * epoch.seq_len,
        dropped_tokens=0 if cut_short else (epoch.rows - rows) * epoch.seq_len,
        blank_rows=batches * batching.global_batch - rows,
        cut_short=cut_short,
        mix=mix,
    )


def _merged(epochs: Iterator[PlannedEpochs]) -> list[PlannedEpochs]:
    merged: list[PlannedEpochs] = []
    for each in epochs:
        last = merged[-1] if merged else None
        if last and last == replace(
            each, first_epoch=last.first_epoch, first_step=last.first_step, count=last.count
        ):
            merged[-1] = replace(last, count=each.count and each.count + (last.count or 0))
        else:
            merged.append(each)
    return merged


def _total(epochs: list[PlannedEpochs], figure: str) -> int | None:
    if any(each.count is None for each in epochs):
        return None
    return int(sum(getattr(each, figure) * each.count for each in epochs))


def _stages(run: Run, epochs: list[PlannedEpochs]) -> list[PlannedStage]:
    ends = all(each.count is not None for each in epochs)
    streams = dict.fromkeys(draw.stream for epoch in run.schedule.epochs for draw in epoch.draws)
    stages = []
    for name, splits in run.curriculum.splits.items():
        own = [each for each in epochs if each.stage == name]
        drawn = [(each.count or 0, part) for each in epochs for part in each.mix if part.stage == name]
        stages.append(
            PlannedStage(
                name=name,
                source=splits["train"].description,
                documents=documents_in_use(splits["train"]),
                source_tokens=splits["train"].stream.tokens,
                val_tokens=splits["val"].stream.tokens if "val" in splits else 0,
                test_tokens=splits["test"].stream.tokens if "test" in splits else 0,
                steps=_total(own, "steps"),
                tokens=_total(own, "tokens"),
                drawn_tokens=sum(count * part.tokens for count, part in drawn) if ends else None,
                passes=float(sum(count * part.passes for count, part in drawn)) if ends else None,
                windows=[_windows(run, stream) for stream in streams if stream.stage == name],
            )
        )
    return stages


def _windows(run: Run, stream: Stream) -> PlannedWindows:
    windows = run.curriculum.windows(stream)
    if windows.packed is not None:
        tail, padding = 0, windows.packed.padding()
    else:
        _, start, stop = (int(each[0]) for each in windows.spans(np.array([windows.count - 1])))
        tail, padding = windows.stream.tokens - stop, max(0, windows.seq_len - (stop - start))
    return PlannedWindows(stream.seq_len, stream.mixed_in, windows.count, tail, padding)
