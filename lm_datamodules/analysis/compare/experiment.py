"""An experiment in its folder: plan the arms, train what is missing, check the pairs, give the verdict."""

import logging
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lm_datamodules.analysis.compare.arms import Arm, ArmSpec, arm_with_file, base_name, varied_arms
from lm_datamodules.analysis.compare.fairness import (
    changed_its_length,
    padding_shares,
    recorded_differences,
)
from lm_datamodules.analysis.compare.training import train_trials
from lm_datamodules.analysis.compare.trials import TrialFolder, folder_name
from lm_datamodules.analysis.compare.verdict import CONTROLS, MEAN, Contrast, Control, Verdict
from lm_datamodules.analysis.report.page import chosen_panels, write_report
from lm_datamodules.analysis.report.runs import Group, comparison_of
from lm_datamodules.config.layers import Layer, PathLike, layers_of
from lm_datamodules.errors import ConfigError, LMDataWarning, list_some, prefixing
from lm_datamodules.files.names import is_url
from lm_datamodules.files.writing import atomic_write
from lm_datamodules.history import History
from lm_datamodules.terminal import one_line
from lm_datamodules.values import check_choice, check_count

VERDICT_FILE = "verdict.json"
REPORT_FILE = "report.html"


def compare(
    config: PathLike | Sequence[PathLike],
    *,
    controls: Sequence[Control] | None = None,
    vary: Mapping[str, Sequence[object]] | None = None,
    arms: Mapping[str, PathLike | Mapping[str, object]] | None = None,
    overrides: Mapping[str, object] | None = None,
    seeds: int = 3,
    output: PathLike = "runs/compare",
    jobs: int = 1,
    train: bool = True,
    panels: Sequence[str] | None = None,
) -> Verdict:
    """Train what `output` lacks, each run in a process of its own, and compare the arms.

    A run that fails raises nothing: see the result's `failed`.

    Args:
        config: A YAML file or a shipped config's name, or several that are laid over each other.
        controls: `mixed`, `reversed` or both. Unset, `mixed`, unless there are other arms.
        vary: An arm for each value of each key, as in {"model.learning_rate": [1e-3, 3e-3]}.
        arms: More arms by name: a config in place of the first, or overrides.
        overrides: For all arms, as in {"trainer.devices": 2}.
        seeds: Each arm runs with the seeds from 0 up to this.
        output: The folder for the runs, the verdict and the report.
        jobs: How many runs train at once.
        train: If false, only write the runs' configs and collect the finished ones.
        panels: Some of `report`'s panels and `verdict`, for the figure. Unset, all.
    """
    layers = layers_of(config, overrides)
    others = [arm for keys, values in (vary or {}).items() for arm in varied_arms(layers, keys, values)]
    for name, change in (arms or {}).items():
        if isinstance(change, Mapping):
            others.append(ArmSpec(name, layers_of(layers, change)))
        else:
            others.append(arm_with_file(layers, name, change))
    return Experiment(layers, controls, others, seeds, Path(output)).run(jobs if train else None, panels)


class Experiment:
    """`trials` maps each arm to its runs, by seed: the config first, then its controls, then the rest."""

    def __init__(
        self,
        layers: Sequence[Layer],
        controls: Sequence[Control] | None,
        others: Sequence[ArmSpec],
        seeds: int,
        output: Path,
    ) -> None:
        check_count("seeds", seeds)
        if controls is None:
            controls = [] if others else ["mixed"]
        given: Any = [controls] if isinstance(controls, str) else controls
        self.controls: list[Control] = list(dict.fromkeys(given))
        for control in self.controls:
            check_choice("controls", control, CONTROLS)
        if is_url(str(output).replace(":/", "://", 1)):
            raise ConfigError("--output must be a local folder, since the runs write their histories there.")
        self._seeds = seeds
        self._output = output.expanduser()
        self._notes: list[str] = []
        with _logging_once():
            self._base = base = Arm.load(base_name(layers), layers)
            arms = [base, *(base.control(control, base.served) for control in self.controls)]
            for name, its_layers in others:
                with prefixing(f"Arm '{name}'"):
                    arm = Arm.load(name, its_layers)
                if same := next((earlier for earlier in arms if earlier.config == arm.config), None):
                    self._notes.append(f"'{name}' is the same as '{same.name}', and is run once.")
                elif folder_name(name) in ("", *(folder_name(earlier.name) for earlier in arms)):
                    raise ConfigError(f"Arm '{name}' needs a name of its own. Give it as --arm NAME=...")
                else:
                    arms.append(arm)
                    self._warn_of_samples(arm)
        if len(arms) < 2:
            raise ConfigError("There is nothing to compare with. Give --controls, --vary or --arm.")
        self.trials = {arm.name: [self._trial(arm, seed) for seed in range(seeds)] for arm in arms}
        self._matched: set[int] = set()  # The seeds whose controls have followed the config's finished run.

    def run(self, jobs: int | None, panels: Sequence[str] | None = None) -> Verdict:
        """With no `jobs`, nothing is trained."""
        panels = chosen_panels(panels)
        if jobs is not None:
            check_count("jobs", jobs)
        for name in self.trials.keys() - set(self.controls):
            for trial in self.trials[name]:
                trial.write_config()
        self._match_controls(writing=True)
        by_seed = [trial for seed in zip(*self.trials.values(), strict=True) for trial in seed]
        if jobs is not None:
            train_trials(by_seed, jobs, self._match_controls)
        contrasts = list(self._contrasts())
        runs = [trial.outcome() for trial in by_seed]
        verdict = Verdict(
            self._seeds,
            contrasts,
            runs,
            list(dict.fromkeys([*self._notes, *self._order_notes(), *self._padding_notes()])),
        )
        verdict = self._with_report(verdict, panels)
        with atomic_write(self._output / VERDICT_FILE) as file:
            file.write(verdict.to_json().encode())
        return verdict

    def _warn_of_samples(self, arm: Arm) -> None:
        """Before the training that would end without a verdict."""
        if sampled := arm.other_samples(self._base):
            self._notes.append(
                f"'{arm.name}' and '{self._base.name}' score different parts of {list_some(sampled)}, which "
                "gives no verdict. Score all of it, with `val_tokens` null and no `limit_val_batches`."
            )
            warnings.warn(one_line(self._notes[-1]), LMDataWarning, stacklevel=1)

    def _trial(self, arm: Arm, seed: int) -> TrialFolder:
        return TrialFolder(arm, seed, self._output / folder_name(arm.name) / f"seed-{seed}")

    def _match_controls(self, writing: bool = False) -> None:
        """A steered run's controls get the tokens that it was served, so they wait for its end."""
        base = self._base
        for seed in set(range(self._seeds)) - self._matched:
            own = self.trials[base.name][seed]
            run = own.recorded()
            is_steered = bool(run and run.history.decisions)
            if own.state == "finished":
                self._matched.add(seed)
            for control in self.controls:
                trial = self.trials[control][seed]
                was_waiting = trial.is_waiting
                trial.is_waiting = seed not in self._matched and (is_steered or base.steers_itself)
                if run and is_steered and not trial.is_waiting:
                    with _logging_once():
                        trial.arm = base.control(control, base.served.as_steered(run.history))
                    self._notes.append(_steered_note(base.name, run.history))
                if not trial.is_waiting and (writing or was_waiting or is_steered):
                    trial.write_config()

    def _contrasts(self) -> Iterator[Contrast]:
        """Every arm against the first control, and those that are no controls against the others."""
        references: list[str] = [*self.controls] or [self._base.name]
        for reference in references:
            for name in self.trials:
                if name != reference and (reference == references[0] or name not in references):
                    yield from self._against(name, reference)

    def _against(self, name: str, reference: str) -> Iterator[Contrast]:
        pairs = list(zip(self.trials[name], self.trials[reference], strict=True))
        states = [trial.state for pair in pairs for trial in pair]
        if missing := len(states) - states.count("finished"):
            reason = (
                f"{states.count('failed')} run(s) failed" if "failed" in states else f"{missing} run(s) to go"
            )
            yield Contrast(name, reference, MEAN, "no verdict", reason=reason)
            return
        histories = [(_history(mine), _history(theirs)) for mine, theirs in pairs]
        differences: dict[str, str] = {}  # One example of each kind.
        for (mine, theirs), both in zip(pairs, histories, strict=True):
            found = list(recorded_differences(*both, 2 * theirs.arm.served.slack))
            if mine.initial_weights != theirs.initial_weights:
                found.append("initial weights")
            differences |= {difference.partition(" (")[0]: difference for difference in found}
        if differences:
            self._notes.append(f"'{name}' and '{reference}' differ in {', '.join(differences.values())}.")
            if name in (self._base.name, *self.controls) and reference in self.controls:
                yield Contrast(name, reference, MEAN, "no verdict", reason="the control isn't matched")
                return
        every = [history for both in histories for history in both]
        scores = [[history.validations[-1].sets for history in both] for both in histories]
        final_scores = [by_set for both in scores for by_set in both]
        sets = list(dict.fromkeys(set_name for by_set in final_scores for set_name in by_set))
        sampled = self.trials[name][0].arm.other_samples(self.trials[reference][0].arm)
        common = []
        for set_name in sets:
            texts = {history.sets.get(set_name, {}).get("text") for history in every}
            is_scored = all(set_name in by_set for by_set in final_scores)
            if len(texts) == 1 and is_scored and set_name not in sampled:
                common.append([(mine[set_name]["bpb"], theirs[set_name]["bpb"]) for mine, theirs in scores])
                yield Contrast.of(name, reference, set_name, common[-1])
            else:
                yield Contrast(name, reference, set_name, "no verdict", reason="not the same set")
        if len(common) < len(sets):
            yield Contrast(name, reference, MEAN, "no verdict", reason="not the same sets")
        elif len(sets) > 1:
            means = [
                tuple(map(statistics.fmean, zip(*seed, strict=True))) for seed in zip(*common, strict=True)
            ]
            yield Contrast.of(name, reference, MEAN, [(mine, theirs) for mine, theirs in means])

    def _order_notes(self) -> Iterator[str]:
        run = self._base.run
        is_cut_short = run.last_step != run.total_steps or run.settings.limit_train_batches != 1.0
        for name in self._base.served.by_corpus if self.controls and is_cut_short else ():
            if name in run.corpora.order_tables:
                yield (
                    f"The Trainer's limits cut the curriculum short, so '{name}' may not get to its last "
                    "bins. To compare the order alone, set the stages' `tokens_per_epoch` instead."
                )

    def _padding_notes(self) -> Iterator[str]:
        own = padding_shares(self._base.run)
        for control in self.controls:
            for name, share in padding_shares(self.trials[control][0].arm.run).items():
                if abs(share - own.get(name, share)) > 0.01:
                    yield (
                        f"The rows of '{name}' are {own[name]:.0%} padding in '{self._base.name}' and "
                        f"{share:.0%} in '{control}', so equal steps train on unequal amounts of its text."
                    )

    def _with_report(self, verdict: Verdict, panels: Sequence[str]) -> Verdict:
        recorded = {name: [trial.recorded() for trial in trials] for name, trials in self.trials.items()}
        groups = [
            Group(name, list(filter(None, runs)), known_seeds=True)
            for name, runs in recorded.items()
            if any(runs)
        ]
        if not groups:
            return verdict
        if find_spec("matplotlib") is None:
            return replace(
                verdict, notes=[*verdict.notes, "For a page and a figure, install the `report` extra."]
            )
        comparison = replace(comparison_of(groups), verdict=verdict)
        page, *_ = write_report(comparison, self._output / REPORT_FILE, panels)
        return replace(verdict, page=str(page))


def _history(trial: TrialFolder) -> History:
    run = trial.recorded()
    assert run is not None
    return run.history


def _steered_note(name: str, history: History) -> str:
    note = f"'{name}' steered itself, so each seed's controls got the tokens that its run was served."
    if changed_its_length(history):
        note += " They have its final length, and lay their learning rates over that from the start."
    return note


@contextmanager
def _logging_once() -> Iterator[None]:
    """Drop repeated log messages: arms share most of their data, and would each say the same of it."""
    logger = logging.getLogger("lm_datamodules")
    said = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in said
        said.add(record.getMessage())
        return not known

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
