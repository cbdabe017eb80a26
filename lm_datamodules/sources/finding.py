"""Which files of a path, a folder, a glob or a URL are read as text, and in what order."""

import glob
import os
import re
import warnings

from lm_datamodules.errors import LMDataWarning, SourceError, did_you_mean, list_some, printable
from lm_datamodules.files.listing import match, walk
from lm_datamodules.files.memo import Memo
from lm_datamodules.files.names import EXTENSIONS, SPLITS, format_by_name, nearest_file, shown, split_words
from lm_datamodules.files.remote import RemoteFile, known_by_bytes, remote_files

_NOTES = ("readme", "license", "licence", "dataset_info", "dataset_infos", "state", "_success", "_metadata")
# What `map` and its kin leave beside a saved data set: altered copies of its rows.
_DATASETS_CACHE = re.compile(r"cache-\w+\.arrow")
# In a corpus of code, train.py and eval.py are programs, not splits.
_SOURCE_CODE = re.compile(
    r"\.(pyi?|ipynb|sh|bash|bat|[ch](pp|c)?|cu|cs|go|rs|java|kt|scala|[jt]sx?|lua|jl|r|rb|php|pl|swift|ya?ml"
    r"|toml|cfg|ini)$",
    re.IGNORECASE,
)


def expand(location: str, any_extension: bool) -> list[str]:
    """The files that a path, a folder or a glob stands for, sorted."""
    location = os.path.expanduser(location)
    if os.path.isdir(location):
        return _folder_files(location, any_extension)
    if os.path.lexists(location):
        return [location]
    if not glob.has_magic(location):
        meant = did_you_mean(nearest_file(location))
        raise SourceError(f"{printable(location)} doesn't exist.{meant or f' {_neighbours(location)}'}")
    files, folders = match(location)
    if "**" not in location:
        files += (name for folder in folders for name in _folder_files(folder, any_extension))
    if not files:
        raise SourceError(f"No file matches {printable(location)}. {_neighbours(location)}")
    files = sorted(dict.fromkeys(files))
    warn_of_mixed_splits(files, location)
    return files


def expand_url(url: str, any_extension: bool, memo: Memo) -> list[RemoteFile]:
    def choose(names: list[str], is_folder: bool) -> list[str]:
        if is_folder:
            return data_files(names, shown(url), any_extension)
        warn_of_mixed_splits(names, shown(url))
        return names

    return [known_by_bytes(file, memo) for file in remote_files(url, memo, choose, any_extension)]


def _folder_files(location: str, any_extension: bool) -> list[str]:
    folder = os.path.join(location, "")
    return [folder + name for name in data_files(walk(location), location, any_extension)]


def data_files(names: list[str], folder: str, any_extension: bool) -> list[str]:
    """Which of a folder's files are data, sorted. `names` are relative to it."""
    if "dataset_dict.json" in names:
        splits = sorted({name.partition("/")[0] for name in names if "/" in name})
        raise SourceError(f"{folder} holds several splits ({list_some(splits)}). Name the folder of one.")
    notes: tuple[str, ...] = _NOTES
    if "dataset_info.json" in names:
        names = [name for name in names if not _DATASETS_CACHE.fullmatch(name)]
    else:
        notes = tuple(note for note in _NOTES if note != "state")
    taken = sorted([name for name in names if "/" in name or name.partition(".")[0].lower() not in notes])
    unknown: list[str] = []
    if not any_extension and (unknown := [name for name in taken if not format_by_name(name)]):
        taken = list(filter(format_by_name, taken))
    remedy = "To read other files, name them with a glob or set format."
    if not taken:
        raise SourceError(
            f"{folder} has no data files ({', '.join('.' + extension for extension in EXTENSIONS)}). "
            f"It holds {list_some(sorted(names))}. {remedy}"
        )
    if unknown:
        warnings.warn(
            f"In {folder}, files of no known format are left out: {list_some(unknown, 5)}. {remedy}",
            LMDataWarning,
            stacklevel=2,
        )
    warn_of_mixed_splits(taken, folder)
    return taken


def warn_of_mixed_splits(names: list[str], location: str) -> None:
    """A downloaded data set often has all its splits in one folder, and all would be trained on."""
    names = [name for name in names if not _SOURCE_CODE.search(name)]
    splits = [{SPLITS[word] for word in words} for words in split_words(names)]
    held_out = [name for name, found in zip(names, splits, strict=True) if found and "train" not in found]
    if held_out and any("train" in found for found in splits):
        folder = os.path.commonpath(names)  # Whole paths would be cut short in the message.
        held_out = [os.path.relpath(name, folder or ".") for name in held_out]
        warnings.warn(
            f"{printable(location)} seems to hold several splits, and all are read as one: beside its "
            f"training files, {list_some(held_out, 5)}. Give those as val_source or test_source, and name "
            "the training files alone. To read them all without this warning, give a list.",
            LMDataWarning,
            stacklevel=2,
        )


def _neighbours(location: str) -> str:
    folder = os.path.dirname(location)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    folder = os.path.abspath(folder)
    try:
        return f"{printable(folder)} holds {list_some(sorted(os.listdir(folder)))}."
    except OSError as error:
        return f"{printable(folder)} can't be listed: {error.strerror}."
