"""A curriculum's stores, open, and how each is cut into rows. It knows nothing of a run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import NamedTuple

from lm_datamodules.batches.order_table import OrderTable
from lm_datamodules.batches.row_table import RowTable
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.batches.windows import Windows
from lm_datamodules.errors import ConfigError, naming
from lm_datamodules.files.memo import digest
from lm_datamodules.sampling.batching import EvaluationBatching, TrainingBatching
from lm_datamodules.sampling.epoch import EpochShape
from lm_datamodules.sampling.passes import DrawKey, WindowLayout
from lm_datamodules.settings import MOST_BATCH_TOKENS, CorpusSettings, SharedSettings, StageSettings
from lm_datamodules.store.corpus import CorpusSources
from lm_datamodules.store.folders import Cache
from lm_datamodules.store.sharing import check_tiny_holdouts
from lm_datamodules.store.split import Split, SplitName, store_key
from lm_datamodules.tokenization.base import Tokenizer
from lm_datamodules.values import exact


class Scoring(NamedTuple):
    """How a corpus's validation and test sets are cut, and the stage whose batch size they take."""

    seq_len: int
    stage: StageSettings


class OpenCorpora:
    """The declared corpora, and then the stages that have a source, by name in `settings` and `splits`.

    Attributes:
        repeats: Whether the one stage is set to repeat until it is stopped.
        outdated: The keys of the stores in use that an earlier release read wrongly, and a saved run needs.
    """

    def __init__(
        self,
        sources: Sequence[CorpusSources],
        stages: Sequence[StageSettings],
        shared: SharedSettings,
        tokenizer: Tokenizer,
        cache: Cache,
        repeats: bool,
    ) -> None:
        self.stages = {stage.name: stage for stage in stages}
        self.settings = {corpus.settings.name: corpus.settings for corpus in sources}
        self.shared = shared
        self.tokenizer = tokenizer
        self.repeats = repeats
        self.splits: dict[str, Mapping[SplitName, Split]] = {}
        self.order_tables: dict[str, OrderTable] = {}
        self._sources = sources
        self._cache = cache
        self._windows: dict[DrawKey, Windows] = {}
        self._layouts: dict[DrawKey, WindowLayout] = {}

        for corpus in sources:
            with naming(corpus.settings):
                self.splits[corpus.settings.name] = corpus.open()
        for name, settings in self.settings.items():
            if settings.order_by:
                self.order_tables[name] = OrderTable(self.splits[name]["train"], settings, cache)
        self._check_eos()
        check_tiny_holdouts(sources, self.splits)
        self.commits = {branch: source.pin() for corpus in sources for branch, source in corpus.hub_sources}
        every = (split for splits in self.splits.values() for split in splits.values())
        self.outdated = sorted({store_key(split.identity) for split in every if split.is_outdated})

    def keeping(self, kept: frozenset[str]) -> "OpenCorpora":
        """With the stores of `kept` as an earlier release filled them, for a loader's position."""
        if kept == set(self.outdated) or all(corpus.checkpoint_stores == kept for corpus in self._sources):
            return self
        for corpus in self._sources:
            corpus.checkpoint_stores = kept
            with naming(corpus.settings):
                corpus.prepare()
        stages = list(self.stages.values())
        reopened = OpenCorpora(self._sources, stages, self.shared, self.tokenizer, self._cache, self.repeats)
        reopened.build_tables()
        return reopened

    @cached_property
    def first_drawn_in(self) -> dict[str, StageSettings]:
        """The corpora that are trained on, each with the first stage that does so."""
        stages = [stage for stage in self.stages.values() if stage.seq_lens]
        return {name: stage for stage in reversed(stages) for name in stage.drawn}

    @cached_property
    def scoring(self) -> dict[str, Scoring]:
        first = min(self.stages.values(), key=lambda stage: not stage.seq_lens)
        stages = {
            name: self.stages.get(name) or self.first_drawn_in.get(name, first) for name in self.settings
        }
        return {
            name: Scoring(self.settings[name].val_seq_len or stage.lengths[-1], stage)
            for name, stage in stages.items()
        }

    @cached_property
    def same_data(self) -> dict[str, list[str]]:
        """For each corpus with a source: all the names that have its data and data settings, in order."""
        groups: dict[str, list[str]] = defaultdict(list)
        found = {}
        for name, corpus in self.settings.items():
            if train := self.splits[name].get("train"):
                found[name] = groups[
                    digest([train.identity, corpus.packing, corpus.shuffle, corpus.ordering])
                ]
                found[name].append(name)
        return found

    def build_tables(self) -> None:
        """Write into the cache the orders and the packings that it lacks."""
        for corpus in self._sources:
            if (table := self.order_tables.get(name := corpus.settings.name)) is not None:
                train = self.splits[name]["train"]
                with naming(corpus.settings):
                    table.build(train, partial(corpus.training_scores, train), name)
        for packing in self.row_tables():
            packing.build()

    def row_tables(self) -> Iterator[RowTable]:
        """The packing tables that training and evaluation will need."""
        needed = [
            self.windows(DrawKey(name, name != stage.name, length))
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

    def windows(self, key: DrawKey) -> Windows:
        if key not in self._windows:
            stride = None if key.mixed_in else self.stages[key.corpus].stride
            pad_last = not self.settings[key.corpus].drop_last
            self._windows[key] = self._cut(key.corpus, "train", key.seq_len, stride, pad_last)
        return self._windows[key]

    def evaluation_windows(self, name: str, split: SplitName) -> Windows:
        return self._cut(name, split, self.scoring[name].seq_len, None, pad_last=True)

    def batching(self, epoch: EpochShape, run: RunSettings, first_row: int = 0) -> TrainingBatching:
        stage = epoch.stage
        size = stage.rows_per_process(epoch.seq_len, run.processes)
        _check_batch(size, epoch.seq_len, "batch_size", stage)
        accumulation = run.accumulation_in(epoch.index)
        limit = run.limit_train_batches
        batching = TrainingBatching(
            epoch.rows, size, run.processes, accumulation, stage.drop_last, limit, first_row, epoch.full_rows
        )
        if batching.uncut.length == 0:
            own = self.splits.get(stage.name)
            origin = f"{own['train'].stream.tokens:,} training tokens" if own else "`tokens_per_epoch`"
            raise ConfigError(
                f"an epoch has {epoch.full_rows:,} row(s) of {epoch.seq_len} tokens, from {origin}, but one "
                f"step takes {batching.step_rows:,} ({size} per process x {run.processes} process(es) x "
                f"{accumulation} accumulated). Lower `batch_size` or `seq_len`, add data, or set `drop_last` "
                "to false."
            ).about(stage)
        return batching

    def evaluation_batching(self, name: str, split: SplitName, run: RunSettings) -> EvaluationBatching:
        corpus = self.settings[name]
        seq_len, stage = self.scoring[name]
        rows = self.evaluation_windows(name, split).count
        if split == "val" and corpus.val_tokens is not None:
            rows = min(rows, max(1, corpus.val_tokens // seq_len))
        size = corpus.val_batch_size or stage.rows_per_process(stage.lengths[-1], run.processes)
        if corpus.val_batch_size is None and stage.tokens_per_batch is not None:
            size = max(1, size * stage.lengths[-1] // seq_len)
        _check_batch(size, seq_len, "val_batch_size", corpus)
        return EvaluationBatching(rows, size, run.processes)

    def having(self, split: SplitName) -> list[str]:
        """The corpora that have this split."""
        return [name for name, splits in self.splits.items() if split in splits]

    def needing_ends(self, mixes: Iterable[tuple[StageSettings, Iterable[str]]]) -> set[str]:
        """The corpora whose rows depend on where their documents end, in stages that mix these."""
        packed = {
            name for name, corpus in self.settings.items() if corpus.packing != "concat" or corpus.order_by
        }
        return packed | {name for stage, names in mixes if stage.position_ids for name in names}

    def layout(self, key: DrawKey) -> WindowLayout:
        if key not in self._layouts:
            self._layouts[key] = self._lay_out(key)
        return self._layouts[key]

    def _check_eos(self) -> None:
        """Tokens without an index of documents need an EOS to find their ends by."""
        scored_by_position = {name for name, scoring in self.scoring.items() if scoring.stage.position_ids}
        mixes = ((stage, stage.drawn) for stage in self.stages.values())
        for name in self.needing_ends(mixes) | scored_by_position:
            if any(split.stream.needs_eos for split in self.splits[name].values()):
                with naming(self.settings[name]):
                    self.tokenizer.eos_id  # noqa: B018 (raises if there is none)

    def _cut(self, name: str, of: SplitName, seq_len: int, stride: int | None, pad_last: bool) -> Windows:
        split = self.splits[name][of]
        packing = self.settings[name].packing
        ordered = self.order_tables.get(name) if of == "train" else None
        whole = packing == "whole"
        packed = None if packing == "concat" else RowTable(split, seq_len, self._cache, whole, ordered)
        return Windows(split.stream, seq_len, stride or seq_len, pad_last, packed, ordered)

    def _lay_out(self, key: DrawKey) -> WindowLayout:
        windows = self.windows(key)
        names = self.same_data[key.corpus]
        stages = (each for each in self.stages.values() if key.seq_len in each.seq_lens)
        if windows.packed is not None and not any(key.corpus in each.drawn for each in stages):
            windows.packed.build()  # A decision mixes it in, which `prepare_data` couldn't know.
        if windows.count == 0:
            whose = f"'{key.corpus}', which it mixes in," if key.mixed_in else "it"
            if self.settings[key.corpus].packing == "whole":
                raise ConfigError(
                    f"{whose} has no document of up to {key.seq_len:,} tokens, and packing='whole' "
                    "leaves out the longer ones. Raise `seq_len`, or use packing='best_fit'."
                )
            raise ConfigError(
                f"{whose} has {windows.tokens:,} training tokens, and a window takes "
                f"{key.seq_len + 1:,}. Lower `seq_len`, add data, or set `drop_last` to false "
                f"on '{key.corpus}'."
            )
        if windows.count <= len(windows.bins):
            raise ConfigError(
                f"'{key.corpus}' has {windows.count:,} row(s) of {key.seq_len:,} tokens, too few for "
                f"its {len(windows.bins) + 1:,} `order_bins`. Lower those or `seq_len`, or add data."
            )
        # Only windows that tile the text can be cut anew at another length.
        tiles = windows.packed is None and windows.stride == windows.seq_len
        return WindowLayout(
            corpus=names[0],
            position=names[0] if tiles else (names[0], windows.seq_len, windows.stride),
            windows=windows.count,
            step=windows.step,
            size=windows.tokens - 1 if tiles else windows.count * windows.step,
            shuffle=self.settings[key.corpus].shuffle,
            max_passes=self._caps.get(names[0]),
            bins=windows.bins,
            table=windows.packed,
        )

    @cached_property
    def _caps(self) -> dict[str, Fraction]:
        """The lowest `max_passes` of each corpus's names."""
        caps = [
            (exact(each.max_passes), self.same_data[name][0])
            for name, each in self.settings.items()
            if each.max_passes
        ]
        return {name: cap for cap, name in sorted(caps, reverse=True)}


def _check_batch(rows: int, seq_len: int, setting: str, of: CorpusSettings) -> None:
    if rows * seq_len > MOST_BATCH_TOKENS:
        raise ConfigError(
            f"a batch of {rows:,} rows of {seq_len:,} tokens is over the limit of {MOST_BATCH_TOKENS:,} "
            f"tokens on a process. Lower `{setting}` or `seq_len`."
        ).about(of)
