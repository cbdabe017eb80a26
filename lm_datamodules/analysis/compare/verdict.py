"""Each arm against a control: the mean of the seeds' paired differences, and Student's 95% interval."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any, Literal, get_args

from lm_datamodules.terminal import format_table, one_line

MEAN = "(mean)"  # No corpus can have this name.
Control = Literal["mixed", "reversed"]
CONTROLS: tuple[Control, ...] = get_args(Control)
Outcome = Literal["better", "worse", "not distinguishable", "no verdict"]
State = Literal["finished", "failed", "unfinished", "running", "waiting", "not started"]


@dataclass(frozen=True)
class Trial:
    """One arm at one seed. `bpb` holds each set's final bits per byte, and `problem` says why it failed."""

    arm: str
    seed: int
    folder: str
    state: State
    bpb: dict[str, float] = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True)
class Contrast:
    """`arm` minus `control` on one set, in bits per byte, so that below 0 is better.

    `scores` are the two arms' means. Where there is no verdict, `reason` says why.
    """

    arm: str
    control: str
    set: str
    outcome: Outcome
    scores: tuple[float, float] | None = None
    difference: float | None = None
    interval: tuple[float, float] | None = None
    reason: str | None = None

    @classmethod
    def of(cls, arm: str, control: str, name: str, pairs: Sequence[tuple[float, float]]) -> "Contrast":
        if not all(map(math.isfinite, (score for pair in pairs for score in pair))):
            return cls(arm, control, name, "no verdict", reason="a run diverged")
        mine, theirs = zip(*pairs, strict=True)
        differences = [one - other for one, other in pairs]
        scores = (statistics.fmean(mine), statistics.fmean(theirs))
        mean = statistics.fmean(differences)
        if len(pairs) < 2:
            return cls(arm, control, name, "no verdict", scores, mean, reason="one seed")
        margin = t_quantile(len(pairs) - 1) * statistics.stdev(differences) / math.sqrt(len(pairs))
        outcome: Outcome = "better" if mean < -margin else "worse" if mean > margin else "not distinguishable"
        return cls(arm, control, name, outcome, scores, mean, (mean - margin, mean + margin))

    @property
    def cells(self) -> list[str]:
        """Under `Verdict.COLUMNS`."""
        return [
            self.arm,
            self.set,
            *(f"{score:.3f}" if self.scores else "-" for score in self.scores or (0, 0)),
            "-" if self.difference is None else f"{self.difference:+z.3f}",
            "{:+z.3f} to {:+z.3f}".format(*self.interval) if self.interval else "-",
            self.outcome + (f": {self.reason}" if self.reason else ""),
        ]


@dataclass(frozen=True)
class Verdict:
    """What `compare` found. Print it, or call `to_json()`. `page` is the report, if one was drawn."""

    COLUMNS = ("arm", "set", "its score", "control's", "difference", "95% interval", "verdict")

    seeds: int
    contrasts: list[Contrast]
    runs: list[Trial]
    notes: list[str]
    page: str | None = None

    @property
    def failed(self) -> list[Trial]:
        return [run for run in self.runs if run.state == "failed"]

    @property
    def by_control(self) -> dict[str, list[Contrast]]:
        return {control: list(each) for control, each in groupby(self.contrasts, lambda each: each.control)}

    def to_json(self) -> str:
        """A diverged run's scores are null."""
        plain: dict[str, Any] = {"metric": "bpb", **asdict(self)}
        for run in plain["runs"]:
            run["bpb"] = {name: score if math.isfinite(score) else None for name, score in run["bpb"].items()}
        return json.dumps(plain, indent=2)

    def __str__(self) -> str:
        lines = []
        for control, contrasts in self.by_control.items():
            seeds = f"{self.seeds} seed{'s' * (self.seeds != 1)}"
            lines += [f"Against '{one_line(control)}': final bits per byte over {seeds}. Lower is better."]
            lines += [format_table([self.COLUMNS, *(each.cells for each in contrasts)]), ""]
        for run in (run for run in self.runs if run.state != "finished"):
            problem = f": {run.problem}" if run.problem else ""
            lines.append(one_line(f"{run.folder}: {run.state}{problem}"))
        return "\n".join([*lines, *(f"Note: {one_line(note)}" for note in self.notes)]).rstrip()


def t_quantile(degrees: int) -> float:
    """The t within which 95% of Student's distribution lies, found by halving on its angle."""
    low = 0.0
    high = math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_within(middle, degrees) < 0.95 else (low, middle)
    return math.sqrt(degrees) * math.tan(low)


def _t_within(angle: float, degrees: int) -> float:
    """P(|T| < sqrt(degrees) * tan(angle)), which is a finite series in the angle's cosine."""
    odd = degrees % 2
    cosine = math.cos(angle)
    term = cosine**odd
    series = 0.0
    for power in range(odd, degrees - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * series) if odd else math.sin(angle) * series
