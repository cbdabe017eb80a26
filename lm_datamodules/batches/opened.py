"""A curriculum with its stores open: everything that turns settings into loaders, with no Trainer in it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import orjson

from lm_datamodules.batches.dataset import Batches
from lm_datamodules.batches.identity import Identity
from lm_datamodules.batches.row_table import RowTable
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.batches.windows import Windows
from lm_datamodules.errors import ConfigError, naming_stage
from lm_datamodules.ragged import Ints
from lm_datamodules.sampling.batching import EvaluationBatching, TrainingBatching
from lm_datamodules.sampling.schedule import Epoch, Schedule, Stream
from lm_datamodules.settings import SharedSettings, StageSettings
from lm_datamodules.store.corpus import CorpusSupplies
from lm_datamodules.store.folders import Cache
from lm_datamodules.store.sharing import check_tiny_holdouts
from lm_datamodules.store.supply import Split, SplitName
from lm_datamodules.tokenization import Tokenizer


class OpenCurriculum:
    def __init__(
        self,
        corpora: Sequence[CorpusSupplies],
        shared: SharedSettings,
        tokenizer: Tokenizer,
        cache: Cache,
        endless: bool,
    ) -> None:
        self.stages = {corpus.settings.name: corpus.settings for corpus in corpora}
        self.shared, self.tokenizer, self._cache, self._endless = shared, tokenizer, cache, endless
        self.splits: dict[str, Mapping[SplitName, Split]] = {}
        for corpus in corpora:
            with naming_stage(corpus.settings.name):
                self.splits[corpus.settings.name] = corpus.open()
        for name in self._needing_ends(self.stages):
            if any(split.stream.needs_eos for split in self.splits[name].values()):
                with naming_stage(name):
                    tokenizer.eos_id  # noqa: B018 (raises if there is none)
        check_tiny_holdouts(corpora, self.splits)

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(list(self.stages.values()), self._count_windows, self.shared.seed, self._endless)

    def row_tables(self) -> Iterator[RowTable]:
        """The packing tables that training and evaluation will need."""
        for name, stage in self.stages.items():
            streams = [Stream(each, each != name, n) for n in set(stage.seq_lens) for each in stage.shares]
            needed = [self.windows(stream) for stream in streams]
            needed += [
                self.evaluation_windows(name, split) for split in self.splits[name] if split != "train"
            ]
            yield from (windows.packed for windows in needed if windows.packed is not None)

    def windows(self, stream: Stream) -> Windows:
        stage = self.stages[stream.stage]
        stride = stream.seq_len if stream.mixed_in else stage.stride or stream.seq_len
        return self._windows(stage, "train", stream.seq_len, stride, pad_last=not stage.drop_last)

    def evaluation_windows(self, name: str, split: SplitName) -> Windows:
        stage = self.stages[name]
        return self._windows(stage, split, stage.lengths[-1], stage.lengths[-1], pad_last=True)

    def batching(self, epoch: Epoch, run: RunSettings, first_row: int = 0) -> TrainingBatching:
        stage = epoch.stage
        size = stage.rows_per_process(epoch.seq_len, run.processes)
        accumulation = run.accumulation_in(epoch.index)
        batching = TrainingBatching(
            epoch.rows, size, run.processes, accumulation, stage.drop_last, run.limit_train_batches, first_row
        )
        if batching.length == 0:
            raise ConfigError(
                f"Stage '{stage.name}': an epoch has {epoch.rows:,} row(s) of {epoch.seq_len} tokens, from "
                f"{self.splits[stage.name]['train'].stream.tokens:,} training tokens, but one step takes "
                f"{batching.step_rows:,} ({size} per process x {run.processes} process(es) x "
                f"{accumulation} accumulated). Lower `batch_size` or `seq_len`, add data, or set "
                "`drop_last` to false."
            )
        return batching

    def training_batches(self, epoch: Epoch, run: RunSettings, first_row: int = 0) -> Batches:
        windows = [self.windows(draw.stream) for draw in epoch.draws]
        batching = self.batching(epoch, run, first_row)
        batch_format = self.shared.batch_format or "dict"
        return Batches(windows, epoch.locate, batching, run.rank, batch_format, epoch.stage.position_ids)

    def evaluation_batches(self, name: str, split: SplitName, run: RunSettings) -> Batches:
        stage, windows = self.stages[name], self.evaluation_windows(name, split)
        rows = windows.count
        if split == "val" and stage.val_tokens is not None:
            rows = min(rows, max(1, stage.val_tokens // windows.seq_len))
        size = stage.val_batch_size or stage.rows_per_process(windows.seq_len, run.processes)
        batching = EvaluationBatching(rows, size, run.processes)
        locate = partial(_spread_evenly, rows, windows.count)
        batch_format = self.shared.batch_format or "dict"
        return Batches([windows], locate, batching, run.rank, batch_format, stage.position_ids)

    def having(self, split: SplitName) -> list[str]:
        """The stages that have this split."""
        return [name for name in self.stages if split in self.splits[name]]

    def identity(self, epochs_begun: int | None = None) -> Identity:
        """What decides the batches of the first so many epochs, or of all. It holds plain values only."""
        begun = list(dict.fromkeys(epoch.stage.name for epoch in self.schedule.epochs[:epochs_begun]))
        stages = {name: self._as_mixed_in(name) for each in begun for name in self.stages[each].shares}
        for name in begun:
            stages[name] |= self._as_trained(name)
        for name in sorted(self._needing_ends(begun) & stages.keys()):
            if (eos_id := self.splits[name]["train"].stream.eos_id) is not None:
                stages[name]["eos_id"] = eos_id
        identity = {
            "tokenizer": self.tokenizer.fingerprint,
            "seed": self.shared.seed,
            "begun": begun,
            "stages": stages,
            "about": {
                "tokenizer": self.tokenizer.name or "a loaded object",
                "sources": {name: ascii(self.splits[name]["train"].description)[1:-1] for name in stages},
            },
        }
        plain: Identity = orjson.loads(orjson.dumps(identity, option=orjson.OPT_SERIALIZE_NUMPY))
        return plain

    def scores_alike(self, name: str, saved: Identity) -> bool:
        """Whether a stage's validation set is cut into the same rows as when `saved` was taken."""
        then, now = saved["stages"][name], self._as_mixed_in(name) | self._as_trained(name)
        same = all(then[key] == now[key] for key in ("val", "val_tokens", "packing", "position_ids"))
        eos_id = self.splits[name]["train"].stream.eos_id
        return (
            same
            and then.get("eos_id", eos_id) == eos_id
            and then["seq_len"][-1] == self.stages[name].lengths[-1]
        )

    def _needing_ends(self, stages: Iterable[str]) -> set[str]:
        """The corpora whose rows, in these stages, depend on where their documents end."""
        packed = {name for name, stage in self.stages.items() if stage.packing == "best_fit"}
        return packed | {
            name for each in stages if self.stages[each].position_ids for name in self.stages[each].shares
        }

    def _as_mixed_in(self, name: str) -> dict[str, Any]:
        stage = self.stages[name]
        return {
            "train": self.splits[name]["train"].identity,
            "packing": stage.packing,
            "shuffle": stage.shuffle,
            "drop_last": stage.drop_last,
        }

    def _as_trained(self, name: str) -> dict[str, Any]:
        stage, validation = self.stages[name], self.splits[name].get("val")
        return {
            "seq_len": list(dict.fromkeys(stage.seq_lens))
            if len(set(stage.seq_lens)) == 1
            else stage.seq_lens,
            "epochs": None if self._endless else len(stage.seq_lens),
            "tokens_per_epoch": stage.tokens_per_epoch,
            "stride": stage.stride,
            "position_ids": stage.position_ids,
            "mix": {other: float(share) for other, share in stage.shares.items() if other != name},
            # Forgetting compares losses from before and after the resume.
            "val": validation.identity if validation else {},
            "val_tokens": stage.val_tokens,
        }

    def _windows(
        self, stage: StageSettings, of: SplitName, seq_len: int, stride: int, pad_last: bool
    ) -> Windows:
        split = self.splits[stage.name][of]
        packed = RowTable(split, seq_len, self._cache) if stage.packing == "best_fit" else None
        return Windows(split.stream, seq_len, stride, pad_last, packed)

    def _count_windows(self, stream: Stream) -> int:
        windows = self.windows(stream)
        if windows.count == 0:
            whose = f"'{stream.stage}', which it mixes in," if stream.mixed_in else "it"
            raise ConfigError(
                f"{whose} has {windows.stream.tokens:,} training tokens, and a window takes "
                f"{stream.seq_len + 1:,}. Lower `seq_len`, add data, or set `drop_last` to false "
                f"on '{stream.stage}'."
            )
        return windows.count


def _spread_evenly(chosen: int, count: int, rows: Ints) -> tuple[Ints, Ints]:
    """Row i is the middle window of the i-th of `chosen` equal parts."""
    whole, rest = divmod(count, 2 * chosen)
    return np.zeros_like(rows), (2 * rows + 1) * whole + (2 * rows + 1) * rest // (2 * chosen)
