"""One arm at one seed: a folder with the config that `fit` takes, and whatever that run has left there."""

import json
import math
import re
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jsonargparse import get_loader

from lm_datamodules.analysis.compare.arms import Arm
from lm_datamodules.analysis.compare.verdict import State, Trial
from lm_datamodules.analysis.report.runs import RecordedRun, furthest_run
from lm_datamodules.config.parser import dump_yaml
from lm_datamodules.config.secrets import without_secrets
from lm_datamodules.errors import ConfigError, LMDataError
from lm_datamodules.files.writing import atomic_write
from lm_datamodules.trainer.trial import WEIGHTS_FILE, TrialMarker, is_running

CONFIG_FILE = "config.yaml"
LOG_FILE = "log.txt"
_CONTENTS_FILE = "corpora.json"
# Settings of loggers and callbacks that would make all runs write into one folder.
_FOLDERS = ("save_dir", "dirpath")
_SAVING = ("checkpoint_minutes", "stage_checkpoints")
# These may change between two calls, as the machine does.
_MACHINE_SETTINGS = {"trainer": ("accelerator", "enable_progress_bar"), "data": ("num_workers", "cache_dir")}


def folder_name(arm: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", arm).strip("._")[:100]


@dataclass
class TrialFolder:
    """`is_waiting` while it is a control of a steered run that has yet to finish."""

    arm: Arm
    seed: int
    path: Path
    is_waiting: bool = False
    problem: str | None = None
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # The variables in its config's URLs.

    def write_config(self) -> None:
        config, self.secrets = without_secrets(self._config())
        file = self.path / CONFIG_FILE
        if file.exists() and (self.recorded() or (self.path / WEIGHTS_FILE).exists()):
            changed = _first_change(without_secrets(get_loader("yaml")(file.read_text()))[0], config)
            if changed := f"another `{changed}`" if changed else self._changed_contents():
                raise ConfigError(
                    f"{self.path} holds a run with {changed}. Undo the change, give another "
                    "--output, or delete that folder."
                )
        try:
            with atomic_write(file) as written:
                written.write(dump_yaml(config).encode())
            with atomic_write(self.path / _CONTENTS_FILE) as written:
                written.write(json.dumps(self.arm.contents).encode())
        except OSError as error:
            raise LMDataError(f"Can't write {file}: {error.strerror}. Choose another --output.") from error

    def recorded(self) -> RecordedRun | None:
        return furthest_run(self.path)

    @property
    def initial_weights(self) -> str | None:
        file = self.path / WEIGHTS_FILE
        return file.read_text() if file.exists() else None

    @property
    def state(self) -> State:
        if self.is_waiting or self.problem:
            return "failed" if self.problem else "waiting"
        run = self.recorded()
        last = run.last if run and run.last and run.last.tokens == run.history.tokens else None
        if run and last and (run.history.finished or last.step == self.arm.run.last_step):
            return "finished"
        if is_running(self.path):
            return "running"
        return "unfinished" if run or self.initial_weights else "not started"

    def outcome(self) -> Trial:
        state = self.state
        run = self.recorded()
        sets = run.last.sets if state == "finished" and run and run.last else {}
        scores = {name: score.get("bpb", math.nan) for name, score in sets.items()}
        return Trial(self.arm.name, self.seed, str(self.path), state, scores, self.problem)

    def _changed_contents(self) -> str | None:
        file = self.path / _CONTENTS_FILE
        before = json.loads(file.read_text()) if file.exists() else {}
        changed = (name for name, now in self.arm.contents.items() if before.get(name, now) != now)
        return next((f"other text or tokens in '{name}', or another scorer" for name in changed), None)

    def _config(self) -> dict[str, Any]:
        config = deepcopy(self.arm.config)
        config |= {"seed_everything": self.seed, "ckpt_path": "last"}
        config["data"]["init_args"]["seed"] = self.seed
        trainer = config["trainer"]
        trainer["default_root_dir"] = str(self.path)
        marker = {"class_path": f"{TrialMarker.__module__}.{TrialMarker.__name__}"}
        trainer["callbacks"] = [*_listed(trainer.get("callbacks")), marker]
        for entry in (*trainer["callbacks"], *_listed(trainer.get("logger"))):
            settings = entry.get("init_args") or {}
            for key in (key for key in _FOLDERS if key in settings and (settings[key] or key == "save_dir")):
                settings[key] = str(self.path if key == "save_dir" else self.path / Path(settings[key]).name)
        return config


def _listed(entries: Any) -> list[dict[str, Any]]:
    return entries if isinstance(entries, list) else [entries] if isinstance(entries, dict) else []


def _first_change(before: Any, now: Any, keys: tuple[str, ...] = ()) -> str | None:
    """A setting that only one side has comes from another release, whose default keeps the behaviour."""
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before = dict(enumerate(before))
        now = dict(enumerate(now))
    if not (isinstance(before, dict) and isinstance(now, dict)):
        may_change = keys[-1] in (
            *_MACHINE_SETTINGS.get(keys[0], ()),
            "default_root_dir",
            *_FOLDERS,
            *_SAVING,
        )
        return None if before == now or may_change else ".".join(key for key in keys if key != "init_args")
    names = (
        [key for key in now if key in before] if keys[-1:] in (("init_args",), ("trainer",)) else now | before
    )
    changes = (_first_change(before.get(key), now.get(key), (*keys, str(key))) for key in names)
    return next(filter(None, changes), None)
