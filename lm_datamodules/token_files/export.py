"""Writing tokens in the formats of nanoGPT, llm.c, Megatron and datatrove.

Each run of tokens is read twice, a block at a time: first to learn whether the format can hold it, so that
a refusal comes before anything is written, then to write it.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lm_datamodules.errors import ConfigError, StoreError, naming_stage
from lm_datamodules.files.writing import temporary_path
from lm_datamodules.terminal import format_size
from lm_datamodules.token_files.formats import WRITTEN
from lm_datamodules.token_files.stream import TokenStream
from lm_datamodules.token_files.survey import Surveyed, Vocabulary, survey

FORMATS = tuple(WRITTEN)


class Exported(NamedTuple):
    """One split as written. `path`, a file, folder or glob within the output folder, reads it back."""

    stage: str
    split: str
    tokens: int
    dtype: str
    path: str


def export(
    stages: Mapping[str, Mapping[str, TokenStream]],
    output: Path,
    *,
    format: str,
    vocabulary: Vocabulary,
    drop_loss_mask: bool = False,
    drop_borders: bool = False,
) -> list[Exported]:
    """Write each stage's streams, named by split, into `output/<stage>`. All appears at once, or nothing."""
    if format not in FORMATS:
        raise ConfigError(f"format must be one of {', '.join(FORMATS)}, not {format!r}.")
    check_output(output)
    splits = []
    for stage, streams in stages.items():
        with naming_stage(stage):
            if stage in ("", ".", "..") or Path(stage).name != stage:
                raise ConfigError("Its name can't be the name of a folder. Rename the stage.")
            for name, stream in streams.items():
                if stream.tokens:
                    split = survey(stream, name, vocabulary)
                    if drop_loss_mask:
                        split = replace(split, masked=0)
                    if drop_borders:
                        split = replace(split, unmarked=0)
                    _check_fit(split, format)
                    splits.append((stage, split))
    written = []
    dtype = np.dtype(WRITTEN[format].dtype_for(vocabulary.size))
    with new_folder(output) as folder:
        needed = sum(split.stream.tokens * dtype.itemsize for _, split in splits)
        if needed > (free := shutil.disk_usage(folder).free):
            raise StoreError(
                f"The export needs at least {format_size(needed)} in {output}, which has "
                f"{format_size(free)} free. Free some space, or choose another folder."
            )
        for stage, split in splits:
            (folder / stage).mkdir(exist_ok=True)
            path, tokens = WRITTEN[format].write(split, folder / stage, dtype)
            written.append(Exported(stage, split.name, tokens, dtype.name, f"{stage}/{path}"))
    return written


def check_output(output: Path) -> None:
    """Refuse a place where an export would replace something, or mix with it."""
    with _writing(output):
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise ConfigError(
                f"{output} already exists and is not an empty folder, and an export replaces nothing. "
                "Remove it, or choose another folder."
            )


def _check_fit(split: Surveyed, format: str) -> None:
    limit = int(np.iinfo(WRITTEN[format].dtype_for(split.vocabulary.size)).max)
    if split.largest > limit:
        raise ConfigError(
            f"Its {split.name} tokens reach the id {split.largest:,}, and the {format} format ends at "
            f"{limit:,}. Choose another format."
        )
    if split.masked and format != "datatrove":
        raise ConfigError(
            f"{split.masked:,} of its {split.name} tokens are left out of the loss, and the {format} format "
            "has no loss mask. Choose datatrove, or pass --drop-loss-mask to make every token a target."
        )
    if split.unmarked and format in ("nanogpt", "llmc"):
        raise ConfigError(
            f"{split.unmarked:,} border(s) between its {split.name} documents have no EOS token, and the "
            f"{format} format has no other way to mark them. Choose megatron or datatrove, or pass "
            "--drop-borders to run those documents together."
        )


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Can't write {output}: {error.strerror or error}. Choose a new, writable folder with free space."
        ) from error


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """A hidden folder whose content ends up in `output` unless something fails."""
    with _writing(output):
        # An existing folder may be a mount point or someone's working directory, so it isn't replaced.
        exists = output.is_dir()
        folder = temporary_path(output if exists else output.absolute().parent)
        folder.mkdir(parents=True)
        try:
            yield folder
            if exists:
                for stage in sorted(folder.iterdir()):
                    stage.rename(output / stage.name)
            else:
                folder.rename(output)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
