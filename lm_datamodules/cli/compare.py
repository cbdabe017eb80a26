"""`compare`: run a config against its controls over several seeds, and say whether it helped.

arms        the configs to run, and their plans
trials      one arm at one seed: its folder, its config file, what it has done
training    the processes, and their progress
experiment  all of it, up to the verdict
"""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from lm_datamodules.analysis.compare.arms import as_option, compare_parser, named_arm, varied
from lm_datamodules.analysis.compare.experiment import Experiment
from lm_datamodules.analysis.compare.verdict import Control, Verdict
from lm_datamodules.cli.config import parse
from lm_datamodules.cli.plan import show
from lm_datamodules.errors import LMDataError

PathLike = str | os.PathLike[str]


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
    files = [config] if isinstance(config, str | os.PathLike) else config
    args = [part for file in files for part in ("--config", os.fspath(file))] + _options(overrides or {})
    others = [
        arm
        for key, values in (vary or {}).items()
        for arm in varied(args, key, [as_option(value) for value in values])
    ]
    others += [
        (name, [*args, *_options(each)]) if isinstance(each, Mapping) else named_arm(args, f"{name}={each}")
        for name, each in (arms or {}).items()
    ]
    return Experiment(args, controls, others, seeds, Path(output)).run(jobs if train else None, panels)


def main(args: list[str]) -> None:
    options = parse(compare_parser(), args)
    with redirect_stdout(sys.stderr):  # A user's source may print.
        others = [arm for each in options.vary or () for arm in varied(args, *each.partition("=")[::2])]
        others += [named_arm(args, each) for each in options.arm or ()]
        experiment = Experiment(args, options.controls, others, options.seeds, Path(options.output))
        verdict = experiment.run(options.jobs if options.train else None, options.panels)
    show(verdict.to_json() if options.json else str(verdict))
    if verdict.page and not options.json:
        show(f"Wrote {verdict.page}")
    if verdict.failed:
        raise LMDataError(f"{len(verdict.failed)} run(s) failed. Mend the cause, and run the command again.")


def _options(overrides: Mapping[str, object]) -> list[str]:
    return [part for key, value in overrides.items() for part in (f"--{key}", as_option(value))]
