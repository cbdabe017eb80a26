"""The report's numbers, as tables that both the page and the terminal show."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lm_datamodules.analysis.report.runs import Comparison, Group, unique
from lm_datamodules.history import Validation
from lm_datamodules.terminal import format_table

MISSING = "-"
PANELS = ("validation", "forgetting", "loss", "lr", "mix", "mean", "verdict")


@dataclass(frozen=True)
class Cell:
    """One quantity over seeds. `runs` is how many of them could have had a value."""

    values: Sequence[float]
    runs: int
    digits: int = 3

    @property
    def mean(self) -> float:
        """A diverged seed makes the mean NaN or infinite: it is never dropped."""
        return sum(self.values) / len(self.values) if self.values else math.nan

    @property
    def text(self) -> str:
        if not self.values:
            return MISSING
        if not math.isfinite(self.mean):
            bad = sum(not math.isfinite(value) for value in self.values)
            return f"{self.mean}" + (f" ({bad} of {len(self.values)})" if len(self.values) > 1 else "")
        text = self._number(self.mean)
        if len(self.values) > 1:
            text += f" ± {self._number(statistics.stdev(self.values))}"
        return text + (f" (n={len(self.values)})" if len(self.values) < self.runs else "")

    def _number(self, value: float) -> str:
        return f"{value:z.{self.digits}f}" if abs(value) < 1e5 else f"{value:.2e}"


class FinalRow(NamedTuple):
    label: str
    runs: str
    tokens: str
    bpb: list[Cell]
    forgetting: list[Cell]


class MatrixRow(NamedTuple):
    stage: str
    ended: bool
    cells: list[Cell]


class MixRow(NamedTuple):
    stage: str
    source: str
    configured: Cell
    achieved: Cell
    tokens: str


def format_tokens(counts: Sequence[int]) -> str:
    """A count in three figures, or the range where seeds differ."""

    def short(count: int) -> str:
        rounded = float(f"{count:.3g}")
        size, unit = token_unit(rounded)
        return f"{rounded / size:g}{unit}"

    return " to ".join(unique(short(count) for count in (min(counts), max(counts)))) if counts else MISSING


def token_unit(count: float) -> tuple[float, str]:
    units = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
    return next(((size, unit) for size, unit in units if count >= size), (1, ""))


def final_rows(comparison: Comparison) -> list[FinalRow]:
    """Each label's scores at its last validation."""
    rows = []
    for group in comparison.groups:
        count = len(group.final_runs)
        last = [run.last for run in group.final_runs if run.last]
        rows.append(
            FinalRow(
                group.label + ("" if group.finished else " (unfinished)"),
                str(count) if count == len(group.runs) else f"{count} of {len(group.runs)}",
                format_tokens([validation.tokens for validation in last]),
                _cells(last, comparison.sets, "bpb", count),
                _cells(last, comparison.forgettable_sets, "forgetting", count),
            )
        )
    return rows


def matrix_rows(group: Group, sets: list[str]) -> list[MatrixRow]:
    """Bits per byte on every set at each stage's end, or at the latest point of a stage no seed has ended."""
    rows = []
    for stage in _stages(group):
        latest = [
            validation
            for run in group.runs
            for validation in [recorded for recorded in run.history.validations if recorded.stage == stage][
                -1:
            ]
        ]
        ends = [
            recorded for run in group.runs for recorded in run.history.stage_ends() if recorded.stage == stage
        ]
        rows.append(MatrixRow(stage, bool(ends), _cells(ends or latest, sets, "bpb", len(group.runs))))
    return rows


def mix_rows(group: Group) -> list[MixRow]:
    """The percentage of each stage's tokens that came from each corpus in its mix."""
    rows = []
    runs = len(group.runs)
    for stage in _stages(group):
        records = [record for run in group.runs for record in run.history.stages if record.name == stage]
        served = [(record.tokens, total) for record in records if (total := sum(record.tokens.values()))]
        for source in unique(name for record in records for name in record.mix | record.tokens):
            configured = list({100 * record.mix.get(source, 0) for record in records})
            achieved = [100 * tokens.get(source, 0) / total for tokens, total in served]
            rows.append(
                MixRow(
                    stage,
                    source,
                    Cell(configured, len(configured), digits=2),
                    Cell(achieved, runs, digits=2),
                    format_tokens([record.tokens.get(source, 0) for record in records]),
                )
            )
    return rows


def summary(comparison: Comparison) -> str:
    """Final bits per byte and forgetting as plain text, safe for a terminal."""
    rows = final_rows(comparison)
    bpb = [[row.label, row.runs, row.tokens, *(cell.text for cell in row.bpb)] for row in rows]
    lines = ["Final bits per byte", format_table([["label", "runs", "tokens", *comparison.sets], *bpb])]
    if sets := comparison.forgettable_sets:
        forgetting = [[row.label, *(cell.text for cell in row.forgetting)] for row in rows]
        lines += ["", "Final forgetting (nats per token)", format_table([["label", *sets], *forgetting])]
    return "\n".join(lines)


def _stages(group: Group) -> list[str]:
    return unique(stage.name for run in group.runs for stage in run.history.stages)


def _cells(validations: list[Validation], sets: list[str], metric: str, runs: int) -> list[Cell]:
    return [
        Cell(
            [
                recorded.sets[name][metric]
                for recorded in validations
                if metric in recorded.sets.get(name, {})
            ],
            runs,
        )
        for name in sets
    ]
