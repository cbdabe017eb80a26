"""Find the newest fit's furthest checkpoint, by what the files hold and not by their times."""

import glob
import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import fsspec
import torch

from lm_datamodules.errors import ConfigError, LMDataWarning
from lm_datamodules.files.names import is_url, redact

CHECKPOINT_KEY = "lm_datamodules"

# What a checkpoint is wanted for: its weights in one file, its weights, a resume, or a resume of our data.
Need = Literal["file", "weights", "resume", "position"]

_DAMAGED = "it is cut short or damaged"


@dataclass
class _Found:
    """`started` is when its fit began. Checkpoints of format 1 and of weights alone don't say."""

    path: str
    version: int | None
    step: int | None = None
    started: float | None = None
    fault: str | None = None

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]


def read_checkpoint(path: str, weights_only: bool = True) -> dict[str, Any]:
    """All but the tensors' values. Of a folder of shards, what is kept beside them."""
    files, name = fsspec.url_to_fs(path)
    name = f"{name}/meta.pt" if files.isdir(name) else name
    with files.open(name, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ConfigError(_DAMAGED)
        file.seek(0)
        try:
            source, mapped = (file, False) if is_url(path) else (name, True)
            content = torch.load(source, "meta", weights_only=weights_only, mmap=mapped)
        except pickle.UnpicklingError as error:
            raise ConfigError("it holds objects that only `--weights_only false` loads") from error
        except (RuntimeError, EOFError) as error:
            raise ConfigError(_DAMAGED) from error
    if not isinstance(content, dict) or "global_step" not in content:
        raise ConfigError("it isn't one of Lightning's checkpoints")
    return content


def checkpoints_in(location: str, pattern: str = "**/*.ckpt") -> list[str]:
    """Those in a folder, or `location` itself if that is a checkpoint."""
    files, root = fsspec.url_to_fs(location)
    if files.isfile(root) or (root.endswith(".ckpt") and files.exists(root)):
        return [location]
    matches = files.glob(f"{glob.escape(root)}/{pattern}")
    return list(map(files.unstrip_protocol, matches) if is_url(location) else matches)


def furthest(paths: Iterable[str], need: Need, weights_only: bool = True, quiet: bool = False) -> str | None:
    """None if there is no whole checkpoint. It warns of each unusable one that may be further."""
    found = [_look_at(path, need, weights_only) for path in sorted(set(paths))]
    _fill_in(found)
    usable = [each for each in found if each.fault is None]
    best = max(usable, key=lambda each: (*_rank(each), _modified(each.path)), default=None)
    ahead = [each for each in found if each.fault and (best is None or _rank(each) > _rank(best))]
    if best is None and (whole := [each for each in ahead if each.fault != _DAMAGED]):
        last = max(whole, key=_rank)
        raise ConfigError(
            f"No checkpoint here can be used. The last is {redact(last.path)}, and {last.fault}. Give "
            "another file, or start a new run in another folder."
        )
    for each in () if quiet else ahead:
        warnings.warn(f"Passed over {redact(each.path)}: {each.fault}.", LMDataWarning, stacklevel=1)
    return best.path if best else None


def _look_at(path: str, need: Need, weights_only: bool) -> _Found:
    versions = re.findall(r"/version_(\d+)/", f"/{path}")
    found = _Found(path, int(versions[-1]) if versions else None)
    files, name = fsspec.url_to_fs(path)
    if need == "file" and files.isdir(name):
        found.fault = "it is in shards, which Lightning's `consolidate_checkpoint` can join"
    if files.exists(f"{name}/latest"):  # DeepSpeed's folders can't be read without it.
        found.step = -1
        return found
    try:
        content = read_checkpoint(path, weights_only)
    except (ConfigError, FileNotFoundError) as error:
        found.fault = str(error) if isinstance(error, ConfigError) else _DAMAGED
        return found
    found.step, found.started = content["global_step"], (content.get(CHECKPOINT_KEY) or {}).get("started")
    if need in ("resume", "position") and "lr_schedulers" not in content:
        found.fault = "it holds only weights"
    elif need == "position" and CHECKPOINT_KEY not in content:
        found.fault = "it holds no data position"
    return found


def _fill_in(found: list[_Found]) -> None:
    """Place each file among the fits by its neighbours, where it doesn't say or has no version folder."""
    by_folder = {(each.folder, each.version): 0.0 for each in found}
    for each in found:
        by_folder[each.folder, each.version] = max(by_folder[each.folder, each.version], each.started or 0)
    by_version = [(version, started) for (_, version), started in by_folder.items() if version is not None]
    for each in (each for each in found if each.started is None):
        own = -1 if each.version is None else each.version
        earlier = [started for version, started in by_version if version <= own]
        nothing_known = each.version is None and each.step is None
        each.started = math.inf if nothing_known else max([by_folder[each.folder, each.version], *earlier])
    for each in (each for each in found if each.version is None):
        each.version = max(
            (version for version, started in by_version if started <= (each.started or 0)), default=0
        )


def _rank(found: _Found) -> tuple[float, int, float]:
    """A file that can't be read may be its fit's furthest."""
    return found.started or 0, found.version or 0, math.inf if found.step is None else found.step


def _modified(path: str) -> float:
    files, name = fsspec.url_to_fs(path)
    return float(files.modified(files.find(name)[0]).timestamp())  # Object storage has no time for a folder.


def commits_in(path: str) -> dict[str, str]:
    """The commit at which a checkpoint's run read each branch of the Hub."""
    try:
        return dict(read_checkpoint(path)[CHECKPOINT_KEY]["commits"])
    except (ConfigError, OSError, KeyError):  # Loading it will say what is wrong, or name the other commit.
        return {}
