"""Finds, reads and labels the runs that a report compares."""

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from lm_datamodules.analysis.compare.verdict import Verdict
from lm_datamodules.analysis.report.sets import corpus_of, disambiguate_sets
from lm_datamodules.decisions import Decision
from lm_datamodules.errors import ConfigError, LMDataError
from lm_datamodules.history import HISTORY_FILE, History, Validation
from lm_datamodules.terminal import one_line

_VERSION = re.compile(r"version_(\d+)")


class Band(NamedTuple):
    """A stage's place on the token axis."""

    stage: str
    start: int
    end: int


@dataclass(frozen=True)
class RecordedRun:
    file: Path
    history: History

    @property
    def bands(self) -> list[Band]:
        stages = self.history.stages
        edges = [0, *accumulate(sum(stage.tokens.values()) for stage in stages)]
        return [Band(stage.name, edges[i], edges[i + 1]) for i, stage in enumerate(stages)]

    @property
    def last(self) -> Validation | None:
        return self.history.validations[-1] if self.history.validations else None

    def leads_to(self, other: "RecordedRun") -> bool:
        """Whether `other` has this run's stages at the same places, as far as this run has come."""
        mine = self.bands
        theirs = other.bands
        # Padding and dropped rows move a boundary a little from seed to seed.
        slack = other.history.tokens / 200
        if len(mine) > len(theirs) or (self.history.finished and len(mine) < len(theirs)):
            return False
        for band, match in zip(mine, theirs, strict=False):
            growing = band is mine[-1] and not self.history.finished
            if band.stage != match.stage or band.end > match.end + slack:
                return False
            if band.end < match.end - slack and not growing:
                return False
        return True


@dataclass(frozen=True)
class Group:
    """The runs that share a label: seeds of one experiment."""

    label: str
    runs: list[RecordedRun]
    # Made from one config by `compare`, so only steering sets their mixes or lengths apart.
    known_seeds: bool = False

    @property
    def finished(self) -> bool:
        return any(run.history.finished for run in self.runs)

    @property
    def decisions(self) -> list[Decision]:
        return [decision for run in self.runs for decision in run.history.decisions]

    @property
    def final_runs(self) -> list[RecordedRun]:
        """The runs whose last scores are averaged: a half-trained seed would skew the finished ones."""
        return [run for run in self.runs if run.history.finished == self.finished]


@dataclass(frozen=True)
class Comparison:
    """The labelled runs, and what the reader has to be told about them."""

    groups: list[Group]
    notes: list[str]
    verdict: Verdict | None = None

    @property
    def runs(self) -> list[RecordedRun]:
        return [run for group in self.groups for run in group.runs]

    @property
    def validations(self) -> list[Validation]:
        return [validation for run in self.runs for validation in run.history.validations]

    @property
    def sets(self) -> list[str]:
        names = unique(name for validation in self.validations for name in validation.sets)
        corpora = unique(map(corpus_of, names))
        return sorted(names, key=lambda name: corpora.index(corpus_of(name)))

    @property
    def forgettable_sets(self) -> list[str]:
        """The sets scored after their stage's end. At the end itself, forgetting is 0 by definition."""
        later = {
            name
            for validation in self.validations
            for name, scores in validation.sets.items()
            if "forgetting" in scores and corpus_of(name) != validation.stage
        }
        return [name for name in self.sets if name in later]


def unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def schedules(runs: Iterable[RecordedRun]) -> list[RecordedRun]:
    """One run, the furthest along, for each different placing of the stages."""
    found: list[RecordedRun] = []
    for run in sorted(runs, key=lambda run: (-len(run.bands), -run.history.tokens)):
        if not any(run.leads_to(other) for other in found):
            found.append(run)
    return found


def load_runs(arguments: Sequence[str | os.PathLike[str]]) -> Comparison:
    """Read every run that the arguments name, and group the runs by label."""
    if isinstance(arguments, str | os.PathLike):
        arguments = [arguments]
    if not arguments:
        raise ConfigError(f"A report needs at least one run: a {HISTORY_FILE}, or a folder that holds one.")
    notes: list[str] = []
    # A file that is named twice must not count as two seeds.
    found: dict[tuple[str | None, Path], RecordedRun] = {}
    homes: dict[Path, Path] = {}
    for argument in arguments:
        label, paths = _split_label(argument)
        for home, versions in _find_runs(paths):
            run = _read(versions[-1])
            if found.setdefault((label, run.file.resolve()), run) is run and label is None:
                homes[run.file] = home
            if len(versions) > 1:
                notes.append(_versions_note(run, versions[:-1]))

    names = _folder_labels(homes)
    by_label: dict[str, dict[Path, RecordedRun]] = defaultdict(dict)
    for (label, resolved), run in found.items():
        by_label[label or names[run.file]][resolved] = run
    groups = [Group(label, list(runs.values())) for label, runs in by_label.items()]
    return comparison_of(groups, notes)


def comparison_of(groups: list[Group], notes: Sequence[str] = ()) -> Comparison:
    of_sets = disambiguate_sets([(group.label, run.history) for group in groups for run in group.runs])
    return Comparison(
        groups, unique([*of_sets, *notes, *(note for each in groups for note in _group_notes(each))])
    )


def furthest_run(folder: Path) -> RecordedRun | None:
    """In a folder that holds one run, with a version for each time that it was started."""
    files = list(_history_files(folder)) if folder.is_dir() else []
    runs = [(_read(file), file.stat().st_mtime) for file in files]
    return max(runs, key=lambda each: (each[0].history.tokens, each[1]))[0] if runs else None


def _split_label(argument: str | os.PathLike[str]) -> tuple[str | None, list[Path]]:
    """Labels and paths may both hold '=', so take the first reading whose path exists."""
    text = os.fspath(argument)
    readings = [("", text)]
    if isinstance(argument, str):
        readings += [(text[:at], text[at + 1 :]) for at, char in enumerate(text) if char == "="]
    for label, location in readings:
        location = os.path.expanduser(location)
        matches = [location] if os.path.exists(location) else sorted(glob.glob(location))
        if matches:
            return label or None, [Path(match) for match in matches]
    raise ConfigError(
        f"No run at '{one_line(text)}': there is no such file or folder. "
        f"Give PATH or LABEL=PATH, where PATH is a {HISTORY_FILE} or a folder that holds one."
    )


def _find_runs(paths: list[Path]) -> list[tuple[Path, list[Path]]]:
    """Each run's folder, and its history files from the oldest version to the newest."""
    runs = []
    for path in paths:
        versions: dict[Path, list[tuple[int, Path]]] = defaultdict(list)
        for file in sorted(_history_files(path)) if path.is_dir() else [path]:
            if version := _VERSION.fullmatch(file.parent.name):
                versions[file.parent.parent].append((int(version[1]), file))
            else:  # Later runs in the same folder have gone to versions inside it.
                versions[file.parent].append((-1, file))
        if not versions:
            raise ConfigError(
                f"{one_line(path)} holds no {HISTORY_FILE}. Training writes it into the Trainer's log "
                "folder after each validation: give that folder, or one above it."
            )
        for folder, files in versions.items():
            home = path if path.is_dir() and len(versions) == 1 else folder
            runs.append((home, [file for _, file in sorted(files)]))
    return runs


def _history_files(root: Path) -> Iterable[Path]:
    def refuse(error: OSError) -> None:
        raise ConfigError(f"Can't look for runs in {one_line(error.filename)}: {error.strerror}.") from error

    # Runs are often linked in from a larger disk, and a link may lead in a circle.
    seen: set[str] = set()
    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        subfolders.sort(key=lambda name: (os.path.islink(os.path.join(folder, name)), name))
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
        elif HISTORY_FILE in files:
            yield Path(folder, HISTORY_FILE)
        seen.add(real)


def _read(file: Path) -> RecordedRun:
    try:
        history = History.from_dict(json.loads(file.read_bytes()))
        _check(history)
    except LMDataError as error:
        raise LMDataError(f"{one_line(file)}: {error}") from error
    except OSError as error:
        raise LMDataError(f"Can't read {one_line(file)}: {error.strerror}.") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LMDataError(
            f"{one_line(file)} is not a run's history ({type(error).__name__}: {one_line(error)}). "
            f"Give the {HISTORY_FILE} that training wrote."
        ) from error
    history.validations.sort(key=lambda validation: validation.tokens)
    return RecordedRun(file, history)


def _check(history: History) -> None:
    fields: list[tuple[object, type | tuple[type, ...]]] = [(history.finished, bool)]
    for stage in history.stages:
        fields += [(stage.name, str), *((count, int) for count in stage.tokens.values())]
        fields += [(count, int) for part in stage.slices for count in part.values()]
        fields += [(share, (int, float)) for share in stage.mix.values()]
    for validation in history.validations:
        fields += [(validation.stage, str), (validation.tokens, int)]
        fields += [(score, (int, float)) for scores in validation.sets.values() for score in scores.values()]
    for decision in history.decisions:
        fields += [
            (decision.tokens, int),
            (decision.step, int),
            (decision.action, str),
            (decision.reason, str),
        ]
    fields += [(identity[key], str) for identity in history.sets.values() for key in ("text", "rows")]
    fields += [(value, (int, float)) for point in history.training for value in point]
    for value, kind in fields:
        if not isinstance(value, kind):
            raise TypeError(f"unexpected value {value!r}")


def _versions_note(newest: RecordedRun, older: list[Path]) -> str:
    # Lightning numbers a resumed run and an unrelated one alike. Only a resumed run repeats earlier scores.
    def opening(run: RecordedRun) -> str:
        return repr(run.history.validations[:1])

    def describe(file: Path) -> str:
        try:
            run = _read(file)
        except LMDataError:
            return "unreadable"
        return "same start" if opening(run) in (opening(newest), "[]") else "a different run"

    folder = newest.file.parent
    left_out = ", ".join(f"{file.parent.name} ({describe(file)})" for file in older)
    return (
        f"{folder.parent}: took the newest version, {folder.name}, and left out {left_out}. "
        "To compare versions, name their folders."
    )


def _folder_labels(homes: dict[Path, Path]) -> dict[Path, str]:
    """Name each run by its folder, with as much of the path as tells it from the others."""

    def choices(file: Path) -> list[str]:
        folders = Path(os.path.abspath(homes[file])).parts[1:]
        parts = [part for part in folders if part != "lightning_logs" and not _VERSION.fullmatch(part)]
        tail = [file.parent.name] if _VERSION.fullmatch(file.parent.name) else []
        tail += [] if file.name == HISTORY_FILE else [file.name]
        depths = range(1, len(parts) + 1)
        return [*("/".join(parts[-n:] + end) for end in ([], tail) for n in depths), str(file.resolve())]

    options = {file: choices(file) for file in homes}
    return {
        file: next(
            (name for name in names if all(name not in options[other] for other in options if other != file)),
            names[-1],
        )
        for file, names in options.items()
    }


def _group_notes(group: Group) -> Iterable[str]:
    for run in group.runs:
        if not run.history.finished:
            where = f", in stage '{run.bands[-1].stage}'" if run.bands else ""
            effect = "It is left out of the final scores" if group.finished else "Its latest scores are shown"
            yield f"{run.file} is unfinished at {run.history.tokens:,} tokens{where}. {effect}."
        if run.last is None:
            yield f"{run.file} has no validation."
    mixes: dict[str, dict[str, float]] = {}
    stages = [stage for run in group.runs for stage in run.history.stages]
    same_mix = all(mixes.setdefault(stage.name, stage.mix) == stage.mix for stage in stages)
    if not group.known_seeds and (not same_mix or len(schedules(group.runs)) > 1):
        yield (
            f"The runs labelled '{group.label}' are averaged as seeds, but their stages, lengths or mixes "
            "differ. To compare them, give each its own label."
        )
