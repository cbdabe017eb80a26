"""The order of the data: the shuffle, the mix, the cut into batches, and best-fit packing."""

import itertools
import tracemalloc
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lm_datamodules.sampling.batching import EvaluationBatching, TrainingBatching
from lm_datamodules.sampling.mixing import Segments, apportion
from lm_datamodules.sampling.packing import best_fit
from lm_datamodules.sampling.permutation import shuffle_key, shuffled

quick = settings(max_examples=60)
AROUND_POWERS_OF_TWO = sorted({2**bits + step for bits in range(1, 18) for step in (-1, 0, 1)})


def order(size, key, number=0):
    return shuffled(np.arange(size) + number * size, size, key).tolist()


class TestShuffle:
    @pytest.mark.parametrize("sizes", [range(1, 70), AROUND_POWERS_OF_TWO], ids=["small", "powers"])
    def test_it_is_a_bijection(self, sizes):
        for size in sizes:
            assert sorted(order(size, shuffle_key(size))) == list(range(size))

    @quick
    @given(st.integers(1, 5000), st.integers(0, 2**64 - 1), st.integers(0, 10**9))
    def test_it_is_a_bijection_for_any_key_and_pass(self, size, key, number):
        assert sorted(order(size, key, number)) == list(range(size))

    def test_a_trillion_windows_need_no_table(self):
        indexes = shuffled(np.arange(10_000) + 10**12 - 10_000, 10**12, key=1)
        assert len(set(indexes.tolist())) == 10_000
        assert np.bincount(indexes // 10**11).min() > 900

    def test_all_orders_of_five_are_equally_likely(self):
        passes = 24_000
        orders = Counter(map(tuple, shuffled(np.arange(5 * passes), 5, key=3).reshape(-1, 5).tolist()))
        assert len(orders) == 120
        chi_squared = sum((count - 200) ** 2 / 200 for count in orders.values())
        assert 70 < chi_squared < 180  # 119 degrees of freedom: about four deviations each way.

    @pytest.mark.parametrize("size", [63, 64, 65, 257])
    def test_places_and_neighbours_are_uniform(self, size):
        orders = shuffled(np.arange(size * 4000), size, key=size).reshape(-1, size)
        places = np.bincount((orders * size + np.arange(size)).ravel(), minlength=size**2)
        gaps = np.bincount((np.diff(orders) % size).ravel(), minlength=size)[1:]  # A linear map has one gap.
        for counts in (places, gaps):
            chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
            assert abs(chi_squared - len(counts)) < 5 * (2 * len(counts)) ** 0.5

    def test_seeds_and_passes_do_not_trade_off(self):
        orders = {
            tuple(order(50, shuffle_key(seed, "a"), number)) for seed in range(6) for number in range(6)
        }
        assert len(orders) == 36


class TestMixing:
    def test_a_literal_mix(self):
        streams, ranks = Segments([7, 2, 1]).locate(np.arange(10))
        assert streams.tolist() == [0, 1, 0, 0, 0, 2, 0, 0, 1, 0]
        assert ranks.tolist() == [0, 0, 1, 2, 3, 0, 4, 5, 1, 6]

    @quick
    @given(st.lists(st.integers(1, 300), min_size=1, max_size=12))
    def test_shares_hold_in_every_run_of_rows(self, counts):
        total = sum(counts)
        streams, ranks = Segments(counts).locate(np.arange(total))
        for stream, count in enumerate(counts):
            assert ranks[streams == stream].tolist() == list(range(count))
            lead = np.cumsum(streams == stream) - np.arange(1, total + 1) * count / total
            assert lead.max() - lead.min() <= 4
        assert (
            Segments(counts).counts_before(total // 3)
            == np.bincount(streams[: total // 3], minlength=len(counts)).tolist()
        )

    def test_huge_epochs_do_not_overflow(self):
        counts = [8 * 10**11 + 1, 10**11 + 3, 10**11]
        first = sum(counts) - 1000
        streams, ranks = Segments(counts).locate(np.arange(first, first + 1000))
        for stream, (before, count) in enumerate(
            zip(Segments(counts).counts_before(first), counts, strict=True)
        ):
            assert ranks[streams == stream].tolist() == list(range(before, count))

    def test_spare_rows_go_to_the_largest_remainders(self):
        assert apportion(10, [Fraction(46, 100), Fraction(37, 100), Fraction(17, 100)]) == [4, 4, 2]


def served(batching):
    """The rows of each rank in each batch."""
    batches = np.arange(batching.start, batching.stop)
    spans = [zip(*batching.spans(batches, rank), strict=True) for rank in range(batching.processes)]
    return [[list(range(*span)) for span in ranks] for ranks in zip(*spans, strict=True)]


def flat(batches):
    return [row for ranks in batches for rows in ranks for row in rows]


class TestBatching:
    @quick
    @given(
        st.integers(1, 200), st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.booleans(), st.data()
    )
    def test_training_serves_consecutive_rows_from_any_start(self, rows, size, ranks, accumulate, drop, data):
        first = data.draw(st.integers(0, rows))
        batching = TrainingBatching(rows, size, ranks, accumulate, drop, first_row=first)
        dropped = (rows - first) % (size * ranks * accumulate) if drop else 0
        assert flat(served(batching)) == list(range(first, rows - dropped))
        assert batching.start % accumulate == 0 or batching.start == batching.stop

    @quick
    @given(st.integers(1, 100), st.integers(1, 6), st.integers(1, 5))
    def test_evaluation_scores_each_row_once_and_starves_no_rank(self, rows, size, ranks):
        batches = served(EvaluationBatching(rows, size, ranks))
        assert flat(batches) == list(range(rows))
        sizes = [len(cell) for cells in batches for cell in cells]
        assert max(sizes) <= size
        assert sizes.count(0) == max(0, len(sizes) - rows)

    def test_a_last_partial_batch_is_spread_over_the_ranks(self):
        assert served(TrainingBatching(15, 4, 3, drop_last=False))[-1] == [[12], [13], [14]]


def packed(lengths, seq_len):
    """(row, start, stop) for each span."""
    spans, counts = best_fit(np.cumsum([0, *lengths]), seq_len)
    return np.column_stack([np.arange(len(counts)).repeat(counts), spans]).tolist()


def packed_one_by_one(lengths, seq_len):
    spans, rests, start = [], [], 0
    for stop in itertools.accumulate(lengths):
        while stop - start > seq_len:
            spans.append([len(spans), start, start + seq_len + 1])
            start += seq_len
        rests += [(start, stop)] * (stop - start > 1)
        start = stop
    first, rooms = len(spans), {}  # In the order in which the rows were last added to.
    for start, stop in sorted(rests, key=lambda rest: rest[0] - rest[1]):
        fitting = [row for row in reversed(rooms) if rooms[row] >= stop - start]
        row = min(fitting, key=rooms.get, default=first + len(rooms))
        rooms[row] = rooms.pop(row, seq_len) - (stop - start)
        spans.append([row, start, stop])
    return sorted(spans)


class TestBestFit:
    @settings(max_examples=300)
    @given(st.lists(st.integers(0, 6) | st.integers(0, 70), max_size=80), st.integers(1, 32))
    def test_the_rows_are_those_of_placing_one_document_at_a_time(self, lengths, seq_len):
        assert packed(lengths, seq_len) == packed_one_by_one(lengths, seq_len)

    def test_three_million_tiny_documents_take_little_memory(self):
        bounds = np.cumsum(np.random.default_rng(0).integers(2, 9, 3_000_000))
        tracemalloc.start()
        try:
            spans, _ = best_fit(bounds, 512)
            assert len(spans) == len(bounds) - 1 and tracemalloc.get_traced_memory()[1] < 130e6
        finally:
            tracemalloc.stop()

    @quick
    @given(st.lists(st.integers(1, 40), min_size=1, max_size=60), st.integers(2, 16))
    def test_documents_that_fit_stay_whole_and_no_target_is_lost(self, lengths, seq_len):
        stops = np.cumsum(lengths)
        starts = stops - lengths
        spans = packed(lengths, seq_len)
        targets = sorted(at for _, start, stop in spans for at in range(start + 1, stop))
        assert targets == sorted(set(range(stops[-1])) - set(starts.tolist()))
        whole = {(start, stop) for _, start, stop in spans}
        assert all((a, b) in whole for a, b in zip(starts, stops, strict=True) if 1 < b - a <= seq_len)
        for _, row in itertools.groupby(spans, key=lambda span: span[0]):
            sizes = [stop - start for _, start, stop in row]
            assert sum(sizes) <= seq_len or sizes == [seq_len + 1]

    def test_each_document_takes_the_tightest_row(self):
        assert packed([3, 6, 4, 7], 10) == [
            [0, 0, 3],
            [0, 13, 20],
            [1, 3, 9],
            [1, 9, 13],
        ]
