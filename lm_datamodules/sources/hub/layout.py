"""Which files make up a Hub data set's splits. `datasets` decides, from the card or the file names."""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

from lm_datamodules.errors import SourceError, import_extra, printable
from lm_datamodules.files.names import redact
from lm_datamodules.sources.hub.client import check_access, explaining_failures

# Settings of a `datasets` config that change no row's text.
_NOT_OPTIONS = frozenset(
    {"name", "version", "description", "data_dir", "data_files", "features", "batch_size", "chunksize"}
)


class HubLayout(TypedDict):
    """One config at one commit, as JSON.

    Attributes:
        format: The name of the `datasets` reader, such as "parquet" or "json".
        options: What the card tells that reader. Values that aren't strings are shown by `repr`.
        splits: Each split's files, in order, as (path, size).
    """

    format: str
    options: dict[str, str]
    splits: dict[str, list[tuple[str, int]]]


@contextmanager
def opened_builder(repo: str, commit: str, config: str | None, **options: Any) -> Iterator[Any]:
    """The `datasets` builder for a commit. It downloads no data, and runs no code from the repository."""
    datasets = import_extra("datasets", "hub", "HubSource")
    check_access(repo, commit)
    # After a network error `datasets` falls back on any version in its cache, so it gets an empty one.
    with tempfile.TemporaryDirectory() as empty, explaining_failures(repo, commit):
        try:
            # Without the prefix, a local folder of the same name would be read instead.
            builder = datasets.load_dataset_builder(
                f"hf://datasets/{repo}", config, revision=commit, cache_dir=empty, **options
            )
        except RuntimeError as error:
            if "scripts are no longer supported" not in str(error):
                raise
            raise SourceError(
                f"The Hub data set {repo} needs a loading script, and remote code is never run. "
                "Use a copy of it that holds data files, such as Parquet."
            ) from None
        except ValueError as error:
            if not str(error).startswith(("BuilderConfig", "Config name is missing")):
                raise
            listed = str(error).partition("Example of usage")[0]
            raise SourceError(
                printable(
                    f"Set config to one that {repo} has at {commit[:8]}. {' '.join(listed.split()):.1000}"
                )
            ) from None
        yield builder


def find_layout(repo: str, commit: str, config: str | None, data_files: str | None) -> HubLayout:
    from huggingface_hub import HfFileSystem

    with opened_builder(repo, commit, config, data_files=data_files) as builder:
        # This is the instance that `datasets` has just filled with listings.
        hub = HfFileSystem(token=None)
        root = f"hf://datasets/{repo}@{commit}/"

        def entry(url: str) -> tuple[str, int]:
            if not url.startswith(root):
                raise SourceError(
                    printable(f"The card of {repo} names {redact(url)}, which is outside the repository, ")
                    + "so a commit doesn't pin it. Read it with FileSource."
                )
            return url.removeprefix(root), hub.size(url)

        options = {
            field.name: value if isinstance(value, str) else repr(value)
            for field in dataclasses.fields(builder.config)
            if field.name not in _NOT_OPTIONS
            and (value := getattr(builder.config, field.name)) is not None
            and repr(value) != repr(field.default)
        }
        splits = {str(name): list(map(entry, urls)) for name, urls in builder.config.data_files.items()}
        return {"format": builder.name, "options": options, "splits": splits}
