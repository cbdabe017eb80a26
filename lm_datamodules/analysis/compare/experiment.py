"""An experiment in its folder: plan the arms, train what is missing, check the pairs, give the verdict."""

import logging
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lm_datamodules.analysis.compare.arms import Arm, Asked, first_config
from lm_datamodules.analysis.compare.fairness import (
    changed_its_length,
    padding_shares,
    recorded_differences,
)
from lm_datamodules.analysis.compare.training import train
from lm_datamodules.analysis.compare.trials import TrialFolder, folder_name
from lm_datamodules.analysis.compare.verdict import CONTROLS, MEAN, Contrast, Control, Verdict
from lm_datamodules.analysis.report.page import chosen_panels, write_report
from lm_datamodules.analysis.report.runs import Group, comparison_of
from lm_datamodules.errors import ConfigError, LMDataWarning, list_some, prefixing
from lm_datamodules.files.names import is_url
from lm_datamodules.files.writing import atomic_write
from lm_datamodules.history import History
from lm_datamodules.terminal import one_line
from lm_datamodules.values import check_choice, check_count

VERDICT_FILE, REPORT_FILE = "verdict.json", "report.html"


class Experiment:
    """`trials` holds each arm's, by seed: first the config's, then its controls', then the other arms'."""

    def __init__(
        self,
        args: list[str],
        controls: Sequence[Control] | None,
        others: list[Asked],
        seeds: int,
        output: Path,
    ) -> None:
        check_count("seeds", seeds)
        given: Any = [controls] if isinstance(controls, str) else controls
        self.controls: list[Control] = list(
            dict.fromkeys(["mixed"] * (not others) if given is None else given)
        )
        for control in self.controls:
            check_choice("controls", control, CONTROLS)
        if is_url(str(output).replace(":/", "://", 1)):
            raise ConfigError("--output must be a local folder, since the runs write their histories there.")
        self._seeds, self._output, self._notes = seeds, output.expanduser(), list[str]()
        name = first_config(args)[1]
        with _saying_things_once():
            self._base = base = Arm.of("config" if name in CONTROLS else name, args)
            self._devices = [
                "--devices",
                str(base.run.settings.processes // base.config["trainer"]["num_nodes"]),
            ]
            arms = [base, *(base.control(each, base.served, self._devices) for each in self.controls)]
            for name, own in others:
                with prefixing(f"Arm '{name}'"):
                    arm = Arm.of(name, own)
                if same := next((each for each in arms if each.config == arm.config), None):
                    self._notes.append(f"'{name}' is the same as '{same.name}', and is run once.")
                elif folder_name(name) in ("", *(folder_name(each.name) for each in arms)):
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
            train(by_seed, jobs, self._match_controls)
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
            self._matched |= {seed} if own.state == "finished" else set()
            for control in self.controls:
                trial = self.trials[control][seed]
                was_waiting = trial.is_waiting
                trial.is_waiting = seed not in self._matched and (is_steered or base.steers_itself)
                if run and is_steered and not trial.is_waiting:
                    with _saying_things_once():
                        trial.arm = base.control(control, base.served.as_steered(run.history), self._devices)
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
            found += ["initial weights"] * (mine.initial_weights != theirs.initial_weights)
            differences |= {each.partition(" (")[0]: each for each in found}
        if differences:
            self._notes.append(f"'{name}' and '{reference}' differ in {', '.join(differences.values())}.")
            if name in (self._base.name, *self.controls) and reference in self.controls:
                yield Contrast(name, reference, MEAN, "no verdict", reason="the control isn't matched")
                return
        every = [history for both in histories for history in both]
        scores = [[history.validations[-1].sets for history in both] for both in histories]
        sets, common = list(dict.fromkeys(each for both in scores for one in both for each in one)), []
        sampled = pairs[0][0].arm.other_samples(pairs[0][1].arm)
        for each in sets:
            texts = {history.sets.get(each, {}).get("text") for history in every}
            if (
                len(texts) == 1
                and each not in sampled
                and all(each in one for both in scores for one in both)
            ):
                common.append([(mine[each]["bpb"], theirs[each]["bpb"]) for mine, theirs in scores])
                yield Contrast.of(name, reference, each, common[-1])
            else:
                yield Contrast(name, reference, each, "no verdict", reason="not the same set")
        if len(common) < len(sets):
            yield Contrast(name, reference, MEAN, "no verdict", reason="not the same sets")
        elif len(sets) > 1:
            means = [
                tuple(map(statistics.fmean, zip(*seed, strict=True))) for seed in zip(*common, strict=True)
            ]
            yield Contrast.of(name, reference, MEAN, [(mine, theirs) for mine, theirs in means])

    def _order_notes(self) -> Iterator[str]:
        opened = self._base.run.curriculum
        for name, tokens in self._base.served.by_corpus.items() if self.controls else ():
            passes = tokens / opened.splits[name]["train"].stream.tokens
            if getattr(opened.corpora[name], "order_by", None) and abs(passes - max(1, round(passes))) > 0.05:
                yield (
                    f"'{name}' is read for {passes:.2f} passes, so each order also trains on other "
                    "documents. To compare the order alone, train on whole passes."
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
        recorded = {name: [trial.recorded() for trial in each] for name, each in self.trials.items()}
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
def _saying_things_once() -> Iterator[None]:
    """Arms share most of their data, and so most of what there is to say about it."""
    logger, said = logging.getLogger("lm_datamodules"), set()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in said
        said.add(record.getMessage())
        return not known

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
