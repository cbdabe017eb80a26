"""What a run has seen and scored so far. It rides in checkpoints, and `report` reads it from a file."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from lm_datamodules.decisions import LATEST_FORMAT, Decision, log_text, read_log
from lm_datamodules.errors import LMDataError
from lm_datamodules.files.writing import atomic_write

HISTORY_FILE = "curriculum.json"
_POINT_BITS = 8
_OPTIONAL = ("decisions", "sets", "training")


@dataclass
class Validation:
    """One validation pass, after `step` optimizer steps on `tokens` tokens, during or ending `stage`.

    `sets` maps each validation set to its loss, perplexity, bpb and, once it has a baseline, forgetting.
    """

    step: int
    tokens: int
    stage: str
    stage_end: bool
    sets: dict[str, dict[str, float]]


@dataclass
class StageRecord:
    """A stage that has begun: each corpus's mean share as configured, and the tokens served from each.

    A stage with a ramp also has those tokens in `slices`, which are equal parts of the stage in order.
    Once a decision has changed its mix, the slices end where the mix changes.
    """

    name: str
    mix: dict[str, float]
    tokens: dict[str, int] = field(default_factory=dict)
    slices: list[dict[str, int]] = field(default_factory=list)


class TrainingPoint(NamedTuple):
    """Optimizer step `step`'s loss and first learning rate. Without `step_loss`, rank 0's last batch's."""

    step: int
    tokens: int
    loss: float
    rate: float


def keeps_point(step: int, logged_every: int) -> bool:
    """It follows from the step's number alone, so that a resume keeps the same ones."""
    number, rest = divmod(step, logged_every or 50)
    return not rest and not number % (1 << max(0, number.bit_length() - _POINT_BITS))


@dataclass
class History:
    """The stages begun, the validations done and the decisions made, in order.

    Attributes:
        sets: For each validation set, a hash of its `text` and one of its `rows`.
        training: Some of the steps that the Trainer logs: at most 128 each time their number doubles.
    """

    stages: list[StageRecord] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    finished: bool = False
    decisions: list[Decision] = field(default_factory=list)
    sets: dict[str, dict[str, str]] = field(default_factory=dict)
    training: list[TrainingPoint] = field(default_factory=list, compare=False)

    @property
    def tokens(self) -> int:
        return sum(sum(stage.tokens.values()) for stage in self.stages)

    def add(self, validation: Validation) -> None:
        # The same weights are scored again after a resume, or before the next step has accumulated.
        if self.validations and self.validations[-1].step == validation.step:
            if not self.validations[-1].stage_end:
                self.validations.pop()
            # A stage may end before its first step, and so with the one before it.
            elif not validation.stage_end or validation.stage == self.validations[-1].stage:
                return
        self.validations.append(validation)

    def stage_ends(self) -> list[Validation]:
        return [validation for validation in self.validations if validation.stage_end]

    def stage_end_losses(self) -> dict[str, float]:
        """Each ended stage's loss on its own validation set, as it ended."""
        return {end.stage: end.sets[end.stage]["loss"] for end in self.stage_ends() if end.stage in end.sets}

    def lowest_losses(self, before_step: int) -> dict[str, float]:
        """Each set's lowest loss at an earlier stage's end, or at step 0."""
        lowest: dict[str, float] = {}
        for each in self.validations:
            if (each.stage_end or each.step == 0) and each.step < before_step:
                for name, scores in each.sets.items():
                    if scores["loss"] < lowest.get(name, math.inf):
                        lowest[name] = scores["loss"]
        return lowest

    def to_dict(self) -> dict[str, Any]:
        saved = {"format": LATEST_FORMAT, **asdict(replace(self, training=[]))}
        saved["training"] = list(map(list, self.training))
        return {key: value for key, value in saved.items() if value or key not in _OPTIONAL}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "History":
        if saved["format"] > LATEST_FORMAT:
            raise LMDataError(
                f"This run's history has format {saved['format']}, and this release reads up to format "
                f"{LATEST_FORMAT}. Upgrade lm-datamodules."
            )
        validations = saved["validations"]  # In a checkpoint they are JSON text, which is quick to save.
        validations = json.loads(validations) if isinstance(validations, str) else validations
        return cls(
            [StageRecord(**stage) for stage in saved["stages"]],
            [Validation(**validation) for validation in validations],
            saved["finished"],
            read_log(saved.get("decisions", [])),
            saved.get("sets", {}),
            [TrainingPoint(*point) for point in saved.get("training", ())],
        )

    def save(self, folder: Path) -> None:
        HistoryWriter(self).save(folder)


class HistoryWriter:
    """Turns each validation into JSON once, so that a long run's saves cost about as little as its first.

    The standard library's json keeps a diverged run's NaN and Infinity.
    """

    def __init__(self, history: History) -> None:
        self._history, self._settled, self._count = history, bytearray(), 0

    def for_checkpoint(self) -> dict[str, Any]:
        """Without the decisions, which a checkpoint holds with its position."""
        return self._head() | {"validations": b"".join(self._validations()).decode()}

    def save(self, folder: Path) -> None:
        with atomic_write(folder / HISTORY_FILE) as file:
            file.write(json.dumps(self._head()).encode()[:-1] + b', "validations": ')
            file.writelines(self._validations())
            if self._history.decisions:
                file.write(f', "decisions": {log_text(self._history.decisions)}'.encode())
            file.write(b"}")

    def _head(self) -> dict[str, Any]:
        head = replace(self._history, validations=[], decisions=[]).to_dict()
        del head["validations"]
        return head

    def _validations(self) -> list[bytes | bytearray]:
        """The latest may still be replaced, so it is converted each time."""
        texts = [json.dumps(vars(each)).encode() for each in self._history.validations[self._count :]]
        for text in texts[:-1]:
            self._settled += text + b",\n"
            self._count += 1
        return [b"[\n", self._settled, *texts[-1:], b"]"]
