"""Which files make up a Hub data set's splits. `datasets` decides, from the card or the file names."""

import dataclasses
import glob
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NotRequired, TypedDict

from lm_datamodules.errors import SourceError, list_some, printable
from lm_datamodules.files.names import format_by_name, redact
from lm_datamodules.sources.hub.client import check_access, explaining_failures
from lm_datamodules.sources.hub.subset import HubSubset, patterns_of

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
        guessed: Nobody chose the files, so `datasets` went by their names. Early caches lack this.
    """

    format: str
    options: dict[str, str]
    splits: dict[str, list[tuple[str, int]]]
    guessed: NotRequired[bool]


@contextmanager
def opened_builder(subset: HubSubset, **options: Any) -> Iterator[Any]:
    """The `datasets` builder for a commit. It downloads no data, and runs no code from the repository."""
    check_access(subset.repo, subset.commit)
    # After a network error `datasets` falls back on any version in its cache, so it gets an empty one.
    with tempfile.TemporaryDirectory() as empty, explaining_failures(subset.repo, subset.commit):
        if subset.data_dir or subset.data_files:
            _check_paths(subset)
        builder = _loaded(subset, empty)
        files = builder.config.data_files
        # `datasets` gives every config the reader of the card's first, unless it is shown a file.
        if example := _of_another_format(builder):
            builder = _loaded(subset._replace(data_files=glob.escape(example)), empty, **options)
            builder.config.data_files = files
        elif options:
            builder = _loaded(subset, empty, **options)
        yield builder


def _loaded(subset: HubSubset, cache_dir: str, **options: Any) -> Any:
    import datasets

    repo, commit, config, data_files, data_dir = subset
    try:
        # Without the prefix, a local folder of the same name would be read instead.
        return datasets.load_dataset_builder(
            f"hf://datasets/{repo}", config, data_dir, data_files, cache_dir, revision=commit, **options
        )
    except RuntimeError as error:
        if "scripts are no longer supported" not in str(error):
            raise
        raise SourceError(
            f"The Hub data set {repo} needs a loading script, and remote code is never run. "
            "Use a copy of it that holds data files, such as Parquet."
        ) from None
    except ValueError as error:
        if str(error).startswith(("BuilderConfig", "Config name is missing")):
            listed = " ".join(str(error).partition("Example of usage")[0].split())
            raise SourceError(
                printable(f"Set config to one that {repo} has at {commit[:8]}. {listed:.1000}")
            ) from None
        raise


def _of_another_format(builder: Any) -> str | None:
    """A typical file of the config, if it calls for another reader than the builder's."""
    from datasets.load import infer_module_for_data_files_list as reader_for

    splits = builder.config.data_files
    urls = splits.get("train") or next(iter(splits.values()))
    if (reader := reader_for(urls)[0]) in (None, builder.name):
        return None
    return next((str(url) for url in urls if reader_for([url])[0] == reader), None)


def _check_paths(subset: HubSubset) -> None:
    """Say what is there, if a path matches no file. `datasets` would pass over such a glob in silence."""
    hub = _listings()
    root = f"datasets/{subset.repo}@{subset.commit}/"
    splits = list(subset.data_files) if isinstance(subset.data_files, dict) else ["train"]
    for pattern in (
        pattern for split in splits for pattern in patterns_of(subset.data_files, split) or ["**"]
    ):
        path = posixpath.join(subset.data_dir or "", pattern)
        if any(facts["type"] == "file" for facts in hub.glob(root + path, detail=True).values()):
            continue
        folder = path
        while folder and (glob.has_magic(folder) or not hub.isdir(root + folder)):
            folder = posixpath.dirname(folder)
        there = sorted(name.removeprefix(root) for name in hub.ls(root + folder, detail=False))
        raise SourceError(
            printable(
                f"No file of {subset.repo} matches {path!r} at {subset.commit[:8]}. Check data_dir and "
                f"data_files: {repr(folder) if folder else 'the repository'} holds {list_some(there)}."
            )
        )


def find_layout(subset: HubSubset) -> HubLayout:
    with opened_builder(subset) as builder:
        root = f"hf://datasets/{subset.repo}@{subset.commit}/"
        urls = [url for split in builder.config.data_files.values() for url in split]
        if outside := next((url for url in urls if not url.startswith(root)), None):
            raise SourceError(
                printable(f"The card of {subset.repo} names {redact(outside)}, which is outside the ")
                + "repository, so a commit doesn't pin it. Read it with FileSource."
            )
        # By the folder: asking for one file's size searches the listing of its folder.
        hub = _listings()
        folders = set(map(posixpath.dirname, urls))
        sizes = {f"hf://{facts['name']}": facts["size"] for folder in folders for facts in hub.ls(folder)}
        options = {
            field.name: value if isinstance(value, str) else repr(value)
            for field in dataclasses.fields(builder.config)
            if field.name not in _NOT_OPTIONS
            and (value := getattr(builder.config, field.name)) is not None
            and repr(value) != repr(field.default)
        }
        splits = {
            str(name): [(url.removeprefix(root), sizes[url]) for url in split]
            for name, split in builder.config.data_files.items()
        }
        if subset.data_files:  # Globs may overlap, or catch files that one reader can't read.
            splits = {name: list(dict.fromkeys(files)) for name, files in splits.items()}
            formats = {kind.replace("jsonl", "json") for kind in map(format_by_name, urls) if kind}
            if len(formats) > 1:
                raise SourceError(
                    f"In {subset.repo}, data_files matches several formats: {list_some(sorted(formats))}. "
                    "Give each format a corpus of its own."
                )
        guessed = not (subset.data_files or builder.config.data_dir or _card_names_files(subset, builder))
        return {"format": builder.name, "options": options, "splits": splits, "guessed": guessed}


def _listings() -> Any:
    """The file system that shares its listings with `datasets`."""
    from huggingface_hub import HfFileSystem

    return HfFileSystem(token=None)


def _card_names_files(subset: HubSubset, builder: Any) -> bool:
    from huggingface_hub import DatasetCard, try_to_load_from_cache

    # `datasets` has just fetched the card, if there is one.
    path = try_to_load_from_cache(subset.repo, "README.md", revision=subset.commit, repo_type="dataset")
    configs = DatasetCard.load(path).data.get("configs") if isinstance(path, str) else None
    return any(
        config["config_name"] == builder.config.name and "data_files" in config for config in configs or ()
    )
