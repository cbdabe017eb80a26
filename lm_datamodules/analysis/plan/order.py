"""The bins of an ordered corpus, and the step at which the run gets to each."""

from bisect import bisect_right
from collections.abc import Iterable

import numpy as np

from lm_datamodules.analysis.plan.result import PlannedBin, PlannedOrder
from lm_datamodules.batches.plan import RunPlan
from lm_datamodules.ragged import Ints
from lm_datamodules.sampling.epoch import Epoch

_NEVER = np.iinfo(np.int64).max


def planned_order(run: RunPlan, name: str) -> PlannedOrder | None:
    """`name` is the first of its corpus's names."""
    if (table := run.corpora.order_tables.get(name)) is None:
        return None
    corpus = run.corpora.settings[name]
    steps = np.full(corpus.order_bins, _NEVER)
    for index in _epochs_to_search(run, name):
        steps = np.minimum(steps, _first_steps(run, run.schedule[index], name, corpus.order_bins))
    stop = _NEVER if run.last_step is None else run.last_step
    bins = [
        PlannedBin(*each, first_step=step if step < stop else None)
        for each, step in zip(table.bins, steps.tolist(), strict=True)
    ]
    return PlannedOrder(corpus.ordering["order_by"], corpus.descending, bins)


def _epochs_to_search(run: RunPlan, name: str) -> Iterable[int]:
    schedule = run.schedule
    if not schedule.endless:
        return [epoch.index for epoch in schedule if any(d.layout.corpus == name for d in epoch.draws)]
    # A bin that starts in an epoch's dropped rows is served in the next.
    (first_pass,) = run.order.endless_slices(0, schedule[0].draws[0].layout.windows)
    starts = first_pass.bin_starts[1] * schedule[0].seq_len
    afters = [
        bisect_right(range(run.most_epochs), start, key=lambda index: schedule.shape(index).tokens_before)
        for start in starts.tolist()
    ]
    return {*afters, *(after - 1 for after in afters)}


def _first_steps(run: RunPlan, epoch: Epoch, name: str, count: int) -> Ints:
    """For each bin, the epoch's first step with a row of it in the corpus's first pass."""
    steps = np.full(count, _NEVER)
    batching = run.batching(epoch.index)
    for read in run.order[epoch.index].reads:
        before = 0
        for piece in read.slices:
            if piece.layout.corpus == name and piece.serial == 0 and piece.listed is None:
                bins, starts = piece.bin_starts
                pass_end = piece.of.rows(piece.layout) - piece.first
                ranks = before + np.append(starts, pass_end).clip(0, piece.rows)
                rows = _served_before(epoch, read.numbers, ranks).clip(max=batching.row_at(batching.stop))
                firsts = run.steps_before(epoch.index) + rows[:-1] // batching.step_rows
                np.minimum.at(steps, bins, np.where(rows[:-1] < rows[1:], firsts, _NEVER))
            before += piece.rows
    return steps


def _served_before(epoch: Epoch, numbers: list[int], ranks: Ints) -> Ints:
    """The rows that the epoch serves before each of these of the draws `numbers`, by bisection."""
    rows = np.zeros_like(ranks)
    for bit in reversed(range(epoch.rows.bit_length())):
        tried = np.minimum(rows + (1 << bit), epoch.rows)
        laid = epoch.skipped.with_skipped(tried - 1) + 1
        taken = sum(epoch.segments.rows_before(laid, np.full_like(laid, number)) for number in numbers)
        rows = np.where(taken <= ranks, tried, rows)
    return rows
