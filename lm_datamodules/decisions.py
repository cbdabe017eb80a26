"""What is decided while a run trains. Batches are a pure function of the config and a list of these."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

# Of checkpoints, loader positions and histories. `migrations` lists the earlier ones.
LATEST_FORMAT = 4

Kind = Literal["set_mix", "end_stage", "cool_down", "end_epoch", "skip", "accept_changes"]


@dataclass(frozen=True)
class Decision:
    """It holds from `row` of `epoch` on, counting the rows served. The fields up to `before` decide batches.

    Attributes:
        mix: Of `set_mix`: the new shares.
        rows: Of `skip`: how many rows are passed over.
        until: Of `cool_down`: the epoch and the row at which the stage now ends.
        before: Of `accept_changes`: the stage's `mix`, `tokens_per_epoch` and `epochs` until then.
        step: The optimizer steps done before it took effect.
        tokens: The tokens that a Trainer was served in those steps.
        answers: Of a stage's own rule: the step of the validation that it acts on.
        resized: If it changes the run's length: the steps done, the stage's first step and its end, the
            run's end, and how far it moves both ends. All are steps of that time's batch size.
    """

    kind: Kind
    stage: str
    epoch: int
    row: int
    mix: dict[str, Any] | None = None
    rows: int = 0
    until: list[int] | None = None
    before: dict[str, Any] | None = None
    step: int = 0
    tokens: int = 0
    reason: str = ""
    answers: int | None = None
    resized: list[int] | None = None

    @cached_property
    def text(self) -> str:
        """As JSON, made once, so that a save only joins a long log's lines."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return json.dumps({each.name: value for each, value in values if value != each.default})

    @property
    def effect(self) -> str:
        """All of it that decides batches, which every rank must agree on."""
        return json.dumps([self.kind, self.epoch, self.row, self.mix, self.rows, self.until], sort_keys=True)

    @property
    def action(self) -> str:
        """What it does, in words."""
        if self.kind == "set_mix":
            shares = ", ".join(f"{name} {_share(value)}" for name, value in (self.mix or {}).items())
            return f"stage '{self.stage}' mixes {shares or 'nothing in'}"
        return {
            "end_stage": f"stage '{self.stage}' ends",
            "cool_down": f"stage '{self.stage}' cools down and ends",
            "end_epoch": f"stage '{self.stage}' ends epoch {self.epoch}",
            "skip": f"stage '{self.stage}' skips {self.rows:,} row(s)",
            "accept_changes": f"stage '{self.stage}' takes new settings",
        }[self.kind]

    def __str__(self) -> str:
        return f"Step {self.step}: {self.action} ({self.reason})"


def log_text(decisions: Iterable[Decision]) -> str:
    return "[" + ",\n".join([each.text for each in decisions]) + "]"


def read_log(saved: str | list[dict[str, Any]]) -> list[Decision]:
    return [Decision(**each) for each in (json.loads(saved) if isinstance(saved, str) else saved)]


def _share(value: float | list[float]) -> str:
    return " -> ".join(f"{each:.3g}" for each in (value if isinstance(value, list) else [value]))
