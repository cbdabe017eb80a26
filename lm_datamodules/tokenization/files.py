"""Finds a Hugging Face tokenizer's files, in a folder or on the Hub."""

import logging
from pathlib import Path

from lm_datamodules.errors import TokenizerError
from lm_datamodules.files.names import redact

DEFINITION = "tokenizer.json"
COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "chat_template.jinja")
KINDS = "a Hub id, a tokenizer.json or its folder, a loaded tokenizer, 'bytes', 'chars' or 'tiktoken:NAME'"


def local_files(path: Path) -> dict[str, Path]:
    """The files of the tokenizer at `path`, by their standard names."""
    definition = path / DEFINITION if path.is_dir() else path
    if not definition.is_file():
        raise TokenizerError(f"There is no tokenizer file {definition}. `tokenizer` takes {KINDS}.")
    beside = {name: definition.parent / name for name in COMPANIONS}
    return {DEFINITION: definition} | {name: file for name, file in beside.items() if file.is_file()}


def hub_files(repo: str) -> dict[str, Path]:
    """The files of one commit of `repo`: the cached one if there is one, with no request once it is whole."""
    # The client's download code takes half a second to import, so its documented cache is read directly.
    from huggingface_hub import constants

    folder = "models--" + repo.replace("/", "--")
    cache = Path(constants.HF_HUB_CACHE, folder)
    ref = cache / "refs" / "main"
    definition = cache / "snapshots" / (ref.read_text().strip() if ref.is_file() else "main") / DEFINITION
    if not definition.is_file():
        downloaded = _download(repo, DEFINITION, None)
        if downloaded is None:
            raise TokenizerError(
                f"'{repo}' is neither a local path nor a Hub repository with a {DEFINITION}. "
                f"`tokenizer` takes {KINDS}."
            )
        definition = downloaded
    commit = definition.parent.name
    # The client remembers a missing file only when the server says so in a header, which mirrors leave out.
    absent = Path(constants.HF_ASSETS_CACHE, "lm-datamodules", "absent", folder, commit)
    files = {DEFINITION: definition}
    for name in COMPANIONS:
        if (definition.parent / name).is_file():
            files[name] = definition.parent / name
        elif not (cache / ".no_exist" / commit / name).exists() and not (absent / name).exists():
            if file := _download(repo, name, definition.parent):
                files[name] = file
            else:
                _remember(absent / name)
    return files


def _download(repo: str, name: str, snapshot: Path | None) -> Path | None:
    """None only when the server answers that there is no such file."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, name, revision=snapshot.name if snapshot else None))
    except Exception as error:  # The client's errors share no base class.
        # LocalEntryNotFoundError stands for a bare 404 and for a lost connection alike; its cause tells.
        cause = error if hasattr(error, "response") else error.__cause__ or error
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None)
        if status == 404 and getattr(response, "headers", {}).get("X-Error-Code") != "RevisionNotFound":
            return None
        if status in (401, 403):
            remedy = "Check the name. If it is private or gated, get access and run `hf auth login`"
        else:
            remedy = "Check the connection and HF_HUB_OFFLINE"
        if snapshot:
            remedy += f", or set `tokenizer` to {snapshot} to go on with only the files that are cached"
        else:
            remedy += ", or set `tokenizer` to an existing local path"
        reason = redact(str(cause)).strip().partition("\n")[0] or type(cause).__name__
        raise TokenizerError(
            f"Can't get {name} of tokenizer '{repo}' from the Hub ({reason}). {remedy}."
        ) from None


def _remember(marker: Path) -> None:
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:
        logging.getLogger("lm_datamodules").info("The Hub will be asked again next time: %s", error)
