"""Trains the runs that are not finished, each as `lightning fit` in a process of its own."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from lm_datamodules.analysis.compare.trials import CONFIG_FILE, LOG_FILE, TrialFolder
from lm_datamodules.terminal import one_line

_POLL_SECONDS = 1
_UNSCORED = (
    "it ended without a validation at its last step. The model must log through `CurriculumMetrics`, and "
    "nothing but the curriculum may stop it"
)


def train_trials(trials: list[TrialFolder], jobs: int, after_each: Callable[[], None]) -> None:
    """Seed by seed, so that whole pairs come first. `after_each` may end a control's wait."""
    todo = [trial for trial in trials if trial.state not in ("finished", "running")]
    if not todo:
        return
    running: dict[subprocess.Popen[bytes], TrialFolder] = {}
    progress = _Progress(todo)
    try:
        while (ready := next((trial for trial in todo if not trial.is_waiting), None)) or running:
            if ready and len(running) < jobs:
                todo.remove(ready)
                if ready.state not in ("finished", "running"):
                    running[_start(ready, jobs)] = ready
                continue
            with suppress(subprocess.TimeoutExpired):
                next(iter(running)).wait(_POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                trial = running.pop(process)
                if trial.state != "finished":
                    trial.problem = _problem(trial, process.returncode)
                progress.end(trial)
                after_each()
            progress.update(list(running.values()))
    finally:
        for process in running:
            process.terminate()  # It stops before its next step, and saves unless checkpointing is off.
        for process in running:
            process.wait()
        progress.close()


def _start(trial: TrialFolder, jobs: int) -> "subprocess.Popen[bytes]":
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // jobs))} if jobs > 1 else {}
    command = [sys.executable, "-m", "lm_datamodules", "fit", "--config", str(trial.path / CONFIG_FILE)]
    with (trial.path / LOG_FILE).open("ab") as log:
        return subprocess.Popen(
            [*command, "--trainer.enable_progress_bar=false"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=threads | dict(os.environ) | trial.secrets,
        )


def _problem(trial: TrialFolder, status: int) -> str:
    if not status:
        return _UNSCORED
    log = trial.path / LOG_FILE
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2000))
        last = file.read().decode(errors="replace").strip().rpartition("\n")[2][:400]
    return f"signal {-status} ended it (see {log})" if status < 0 else f"{last} (see {log})"


class _Progress:
    """A progress bar in tokens. A run's count moves at each of its validations."""

    def __init__(self, trials: list[TrialFolder]) -> None:
        self._counted = {trial.path: self._trained(trial) for trial in trials}
        self._runs = len(trials)
        self._ended = 0
        self._bar: tqdm[Any] = tqdm(
            total=sum(trial.arm.served.tokens - self._counted[trial.path] for trial in trials),
            bar_format="{desc} {percentage:.0f}%, {elapsed} so far, {remaining} left{postfix}",
            mininterval=0.5 if sys.stderr.isatty() else 60,
            miniters=0,
            smoothing=0,
            desc=f"Training {self._runs} run(s):",
        )

    def update(self, running: list[TrialFolder]) -> None:
        names = "; ".join(f"{trial.arm.name}, seed {trial.seed}" for trial in running)
        self._bar.set_postfix_str(one_line(names), refresh=False)
        for trial in running:
            self._count(trial, self._trained(trial))

    def end(self, trial: TrialFolder) -> None:
        self._ended += 1
        self._count(trial, trial.arm.served.tokens)
        outcome = f"failed: {trial.problem}" if trial.problem else "finished"
        line = f"Run {self._ended} of {self._runs} ({trial.arm.name}, seed {trial.seed}) {outcome}"
        self._bar.write(one_line(line), sys.stderr)

    def close(self) -> None:
        self._bar.close()

    def _count(self, trial: TrialFolder, tokens: int) -> None:
        self._bar.update(tokens - self._counted[trial.path])
        self._counted[trial.path] = tokens

    @staticmethod
    def _trained(trial: TrialFolder) -> int:
        run = trial.recorded()
        return min(run.history.tokens, trial.arm.served.tokens) if run else 0
