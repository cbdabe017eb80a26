"""A curriculum with its stores open: everything that turns settings into loaders, with no Trainer in it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from lm_datamodules.batches.dataset import Batches
from lm_datamodules.batches.order_table import OrderTable
from lm_datamodules.batches.row_table import RowTable
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.batches.windows import Windows
from lm_datamodules.decisions import Decision
from lm_datamodules.errors import ConfigError, naming
from lm_datamodules.files.memo import digest
from lm_datamodules.ragged import Ints
from lm_datamodules.sampling.batching import EvaluationBatching, TrainingBatching
from lm_datamodules.sampling.epoch import Epoch
from lm_datamodules.sampling.order import LATEST_VERSION, Order
from lm_datamodules.sampling.passes import Extent, Stream
from lm_datamodules.sampling.schedule import Schedule
from lm_datamodules.settings import SharedSettings, StageSettings
from lm_datamodules.store.corpus import CorpusSupplies
from lm_datamodules.store.folders import Cache
from lm_datamodules.store.sharing import check_tiny_holdouts
from lm_datamodules.store.supply import Split, SplitName
from lm_datamodules.tokenization.base import Tokenizer
from lm_datamodules.values import exact


class Scoring(NamedTuple):
    """How a corpus's validation and test sets are cut, and the stage whose batch size they take."""

    seq_len: int
    stage: StageSettings


class OpenCurriculum:
    """`corpora` and `splits` hold the declared corpora, and then the stages that have a source.

    `schedule` and `order` are those after `decisions`.
    """

    def __init__(
        self,
        supplies: Sequence[CorpusSupplies],
        stages: Sequence[StageSettings],
        shared: SharedSettings,
        tokenizer: Tokenizer,
        cache: Cache,
        endless: bool,
    ) -> None:
        self.stages = {stage.name: stage for stage in stages}
        self.corpora = {corpus.settings.name: corpus.settings for corpus in supplies}
        self.shared, self.tokenizer, self.endless, self._cache = shared, tokenizer, endless, cache
        self.decisions: list[Decision] = []
        self._supplies = supplies
        self._open()
        scored_by_position = {name for name, each in self.scoring.items() if each.stage.position_ids}
        for name in self.needing_ends(self.stages) | scored_by_position:
            if any(split.stream.needs_eos for split in self.splits[name].values()):
                with naming(self.corpora[name]):
                    tokenizer.eos_id  # noqa: B018 (raises if there is none)
        check_tiny_holdouts(supplies, self.splits)
        self.commits = {branch: supply.pin() for each in supplies for branch, supply in each.on_branches}

    def _open(self) -> None:
        self.splits: dict[str, Mapping[SplitName, Split]] = {}
        self.order_tables: dict[str, OrderTable] = {}
        self._windows: dict[Stream, Windows] = {}
        self._extents: dict[Stream, Extent] = {}
        for corpus in self._supplies:
            with naming(corpus.settings):
                self.splits[corpus.settings.name] = corpus.open()
        for name, each in self.corpora.items():
            if each.order_by:
                self.order_tables[name] = OrderTable(self.splits[name]["train"], each, self._cache)

    def keep(self, kept: frozenset[str]) -> None:
        """Open the stores again, for a saved run that needs those of `kept` as they are."""
        for corpus in self._supplies:
            corpus.kept = kept
            with naming(corpus.settings):
                corpus.prepare()
        self._open()
        self.build_tables()
        for name in ("schedule", "order", "same_data", "_caps"):
            vars(self).pop(name, None)

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(list(self.stages.values()), self.extent, self.endless, self.decisions)

    @cached_property
    def order(self) -> Order:
        """A resume replaces it with the checkpoint's."""
        return Order(self.schedule, self.shared.seed, self.shared.order_version or LATEST_VERSION)

    @cached_property
    def first_drawn_in(self) -> dict[str, StageSettings]:
        """The corpora that are trained on, each with the first stage that does so."""
        stages = [stage for stage in self.stages.values() if stage.seq_lens]
        return {name: stage for stage in reversed(stages) for name in stage.drawn}

    @cached_property
    def scoring(self) -> dict[str, Scoring]:
        first = min(self.stages.values(), key=lambda stage: not stage.seq_lens)
        stages = {
            name: self.stages.get(name) or self.first_drawn_in.get(name, first) for name in self.corpora
        }
        return {
            name: Scoring(self.corpora[name].val_seq_len or stage.lengths[-1], stage)
            for name, stage in stages.items()
        }

    @cached_property
    def same_data(self) -> dict[str, list[str]]:
        """For each corpus with a source: all the names that have its data and data settings, in order."""
        groups: dict[str, list[str]] = defaultdict(list)
        found = {}
        for name, corpus in self.corpora.items():
            if train := self.splits[name].get("train"):
                found[name] = groups[
                    digest([train.identity, corpus.packing, corpus.shuffle, corpus.ordering])
                ]
                found[name].append(name)
        return found

    def build_tables(self) -> None:
        """Write into the cache the orders and the packings that it lacks."""
        for corpus in self._supplies:
            if (table := self.order_tables.get(name := corpus.settings.name)) is not None:
                train = self.splits[name]["train"]
                with naming(corpus.settings):
                    table.build(train, partial(corpus.training_scores, train), name)
        for packing in self.row_tables():
            packing.build()

    def row_tables(self) -> Iterator[RowTable]:
        """The packing tables that training and evaluation will need."""
        needed = [
            self.windows(Stream(name, name != stage.name, length))
            for stage in self.stages.values()
            for length in set(stage.seq_lens)
            for name in stage.drawn
        ]
        needed += [
            self.evaluation_windows(name, of)
            for name, splits in self.splits.items()
            for of in splits
            if of != "train"
        ]
        return (windows.packed for windows in needed if windows.packed is not None)

    def windows(self, stream: Stream) -> Windows:
        if stream not in self._windows:
            stride = None if stream.mixed_in else self.stages[stream.corpus].stride
            pad_last = not self.corpora[stream.corpus].drop_last
            self._windows[stream] = self._cut(stream.corpus, "train", stream.seq_len, stride, pad_last)
        return self._windows[stream]

    def evaluation_windows(self, name: str, split: SplitName) -> Windows:
        return self._cut(name, split, self.scoring[name].seq_len, None, pad_last=True)

    def batching(self, epoch: Epoch, run: RunSettings, first_row: int = 0) -> TrainingBatching:
        stage = epoch.stage
        size = stage.rows_per_process(epoch.seq_len, run.processes)
        accumulation = run.accumulation_in(epoch.index)
        limit = run.limit_train_batches
        batching = TrainingBatching(
            epoch.rows, size, run.processes, accumulation, stage.drop_last, limit, first_row, epoch.full_rows
        )
        if batching.uncut.length == 0:
            own = self.splits.get(stage.name)
            origin = f"{own['train'].stream.tokens:,} training tokens" if own else "`tokens_per_epoch`"
            raise ConfigError(
                f"an epoch has {epoch.full_rows:,} row(s) of {epoch.seq_len} tokens, "
                f"from {origin}, but one step takes {batching.step_rows:,} ({size} per process x "
                f"{run.processes} process(es) x {accumulation} accumulated). Lower `batch_size` or "
                "`seq_len`, add data, or set `drop_last` to false."
            ).about(stage)
        return batching

    def training_batches(self, epoch: Epoch, run: RunSettings, first_row: int = 0) -> Batches:
        return self.batches_of(epoch, self.batching(epoch, run, first_row), run.rank)

    def batches_of(self, epoch: Epoch, batching: TrainingBatching, rank: int) -> Batches:
        return Batches(
            [self.windows(draw.stream) for draw in epoch.draws],
            self.order[epoch.index],
            batching,
            rank,
            self.shared.batch_format or "dict",
            epoch.stage.position_ids,
            epoch.row_length if epoch.row_length(0) < epoch.seq_len else None,
            self._corpus_ids(epoch.drawn),
        )

    def evaluation_batches(self, name: str, split: SplitName, run: RunSettings) -> Batches:
        corpus, stage, windows = (
            self.corpora[name],
            self.scoring[name].stage,
            self.evaluation_windows(name, split),
        )
        rows = windows.count
        if split == "val" and corpus.val_tokens is not None:
            rows = min(rows, max(1, corpus.val_tokens // windows.seq_len))
        size = corpus.val_batch_size or stage.rows_per_process(stage.lengths[-1], run.processes)
        if corpus.val_batch_size is None and stage.tokens_per_batch is not None:
            size = max(1, size * stage.lengths[-1] // windows.seq_len)
        batching = EvaluationBatching(rows, size, run.processes)
        locate = partial(_spread_evenly, rows, windows.count, windows.step)
        batch_format, ids = self.shared.batch_format or "dict", self._corpus_ids([name])
        return Batches([windows], locate, batching, run.rank, batch_format, stage.position_ids, None, ids)

    def drawn_in(self, stage: str) -> list[str]:
        """The corpora that a stage mixes, as configured or by a decision."""
        epochs = self.schedule.by_stage.get(stage, ()) if self.decisions else ()
        return list(
            dict.fromkeys([*self.stages[stage].drawn, *(name for each in epochs for name in each.drawn)])
        )

    def having(self, split: SplitName) -> list[str]:
        """The corpora that have this split."""
        return [name for name, splits in self.splits.items() if split in splits]

    def needing_ends(self, stages: Iterable[str]) -> set[str]:
        """The corpora whose rows, in these stages, depend on where their documents end."""
        packed = {
            name for name, corpus in self.corpora.items() if corpus.packing != "concat" or corpus.order_by
        }
        return packed | {
            name for each in stages if self.stages[each].position_ids for name in self.drawn_in(each)
        }

    def extent(self, stream: Stream) -> Extent:
        if stream not in self._extents:
            self._extents[stream] = self._extent(stream)
        return self._extents[stream]

    def _corpus_ids(self, names: list[str]) -> Ints | None:
        return (
            np.array(list(map(list(self.corpora).index, names)), np.int64) if self.shared.corpus_ids else None
        )

    def _cut(self, name: str, of: SplitName, seq_len: int, stride: int | None, pad_last: bool) -> Windows:
        split, packing = self.splits[name][of], self.corpora[name].packing
        ordered, whole = self.order_tables.get(name) if of == "train" else None, packing == "whole"
        packed = None if packing == "concat" else RowTable(split, seq_len, self._cache, whole, ordered)
        return Windows(split.stream, seq_len, stride or seq_len, pad_last, packed, ordered)

    def _extent(self, stream: Stream) -> Extent:
        windows, names = self.windows(stream), self.same_data[stream.corpus]
        stages = (each for each in self.stages.values() if stream.seq_len in each.seq_lens)
        if windows.packed is not None and not any(stream.corpus in each.drawn for each in stages):
            windows.packed.build()  # A decision mixes it in, which `prepare_data` couldn't know.
        if windows.count == 0:
            whose = f"'{stream.corpus}', which it mixes in," if stream.mixed_in else "it"
            if self.corpora[stream.corpus].packing == "whole":
                raise ConfigError(
                    f"{whose} has no document of up to {stream.seq_len:,} tokens, and packing='whole' "
                    "leaves out the longer ones. Raise `seq_len`, or use packing='best_fit'."
                )
            raise ConfigError(
                f"{whose} has {windows.tokens:,} training tokens, and a window takes "
                f"{stream.seq_len + 1:,}. Lower `seq_len`, add data, or set `drop_last` to false "
                f"on '{stream.corpus}'."
            )
        if windows.count <= len(windows.bins):
            raise ConfigError(
                f"'{stream.corpus}' has {windows.count:,} row(s) of {stream.seq_len:,} tokens, too few for "
                f"its {len(windows.bins) + 1:,} `order_bins`. Lower those or `seq_len`, or add data."
            )
        # Only windows that tile the text can be cut anew at another length.
        tiles = windows.packed is None and windows.stride == windows.seq_len
        return Extent(
            corpus=names[0],
            position=names[0] if tiles else (names[0], windows.seq_len, windows.stride),
            windows=windows.count,
            step=windows.step,
            size=windows.tokens - 1 if tiles else windows.count * windows.step,
            shuffle=self.corpora[stream.corpus].shuffle,
            max_passes=self._caps.get(names[0]),
            bins=windows.bins,
        )

    @cached_property
    def _caps(self) -> dict[str, Fraction]:
        """The lowest `max_passes` of each corpus's names."""
        caps = [
            (exact(each.max_passes), self.same_data[name][0])
            for name, each in self.corpora.items()
            if each.max_passes
        ]
        return {name: cap for cap, name in sorted(caps, reverse=True)}


def _spread_evenly(chosen: int, count: int, step: int, rows: Ints) -> tuple[Ints, Ints]:
    """Row i is the middle window of the i-th of `chosen` equal parts."""
    whole, rest = divmod(count, 2 * chosen)
    return np.zeros_like(rows), ((2 * rows + 1) * whole + (2 * rows + 1) * rest // (2 * chosen)) * step
