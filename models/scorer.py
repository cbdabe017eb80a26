"""A model's loss on each document, as a difficulty for `order_by`.

Each document is scored by itself, in windows of the model's context. Windows of about one length share a
batch, padded on the right, where a causal model doesn't look.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lm_datamodules.documents import IGNORED
from lm_datamodules.errors import ConfigError
from lm_datamodules.files.memo import digest
from lm_datamodules.files.names import redact
from lm_datamodules.scorer import Scorer, TokenizedDocument
from lm_datamodules.values import check_choice, check_count

from .base import LanguageModule
from .saved_model import SavedModel

_VERSION = 1  # Of the way in which a score is worked out.
# Machines differ in a loss's last digits. Rounding hides that for most documents.
_DECIMALS = 3
_BATCHES_SORTED_TOGETHER = 16


class _Window(NamedTuple):
    document: int
    inputs: NDArray[np.int64]
    labels: NDArray[np.int64]


class LossScorer(Scorer):
    """Scores a document by a model's mean loss on its targets, in nats. The model is loaded only to score.

    Args:
        model: One of our checkpoints, a run's folder for its last, or a `transformers` model's Hub id or
            folder. It must have the data's tokenizer.
        context: A longer document is cut into windows of this many tokens. Unset, it is the longest row that
            a checkpoint was trained on, or a `transformers` model's positions, up to 1,024.
        tokens_per_batch: The tokens in one forward pass. Lower it if memory runs out.
        device: Such as `cpu` or `cuda:1`. Unset, it is the GPU if there is one.
        bfloat16: Compute in bfloat16, which is faster on a GPU and less exact.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        context: int | None = None,
        tokens_per_batch: int = 4096,
        device: str | None = None,
        bfloat16: bool = False,
    ) -> None:
        if not (isinstance(model, str | os.PathLike) and os.fspath(model)):
            raise ConfigError(
                f"LossScorer's `model` is the path of a checkpoint or a folder, or a Hub id; got "
                f"{model!r:.60}. Save a loaded model first."
            )
        if context is not None:
            check_count("context", context)
        check_count("tokens_per_batch", tokens_per_batch)
        check_choice("bfloat16", bfloat16, (True, False))
        self._model = SavedModel(os.fspath(model))
        self._context = context
        self._tokens_per_batch = tokens_per_batch
        self._device = device
        self._bfloat16 = bfloat16

    def __repr__(self) -> str:
        return f"{type(self).__name__}(model={redact(self._model.name)!r})"

    def fingerprint(self) -> str:
        return digest([_VERSION, self._model.checksum, self._context, self._bfloat16])[:16]

    def score(self, documents: Iterable[TokenizedDocument], tokenizer: Any) -> Iterator[float]:
        device = self._usable_device()
        module, context, opener = self._model.load(tokenizer, self._context)
        bos = tokenizer.special_tokens.get(tokenizer.bos_token)
        module.to(device)
        try:
            for group in _in_groups(documents, _BATCHES_SORTED_TOGETHER * self._tokens_per_batch):
                windows = [
                    window
                    for number, document in enumerate(group)
                    for window in _windows(number, _opened(document, opener, bos), context)
                ]
                yield from self._mean_losses(module, windows, len(group))
        finally:  # Training is about to need the GPU's memory.
            module.to("meta")
            torch.cuda.empty_cache()

    def _usable_device(self) -> torch.device:
        if self._device is None:
            has_gpu = torch.accelerator.is_available()
            return (torch.accelerator.current_accelerator() if has_gpu else None) or torch.device("cpu")
        try:
            return torch.zeros(1, device=self._device).device
        except (RuntimeError, AssertionError) as error:  # The latter from a build without that backend.
            reason = str(error).partition("\n")[0]
            raise ConfigError(
                f"LossScorer can't use the `device` {self._device!r} ({reason}). Leave it unset."
            ) from error

    def _mean_losses(self, module: LanguageModule, windows: list[_Window], documents: int) -> list[float]:
        nats = np.zeros(documents)
        targets = np.zeros(documents)
        for batch in _in_batches(windows, self._tokens_per_batch):
            inputs = np.zeros((len(batch), len(batch[0].inputs)), np.int64)
            labels = np.full_like(inputs, IGNORED)
            for row, window in enumerate(batch):
                inputs[row, : len(window.inputs)] = window.inputs
                labels[row, : len(window.labels)] = window.labels
            numbers = [window.document for window in batch]
            np.add.at(nats, numbers, self._losses(module, inputs, labels).sum(1, dtype=np.float64))
            np.add.at(targets, numbers, (labels != IGNORED).sum(1))
        if not np.isfinite(nats).all():
            raise ConfigError(
                f"The loss of {redact(self._model.name)} isn't finite. Take a model that hasn't diverged."
            )
        means: list[float] = (nats / np.maximum(1, targets)).round(_DECIMALS).tolist()
        return means

    @torch.no_grad()
    def _losses(
        self, module: LanguageModule, inputs: NDArray[np.int64], labels: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        device = module.device
        try:
            with torch.autocast(device.type, torch.bfloat16, enabled=self._bfloat16):
                losses = module._losses(
                    torch.from_numpy(inputs).to(device), None, torch.from_numpy(labels).to(device)
                )
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"LossScorer ran out of memory on {inputs.size:,} tokens. Lower its `tokens_per_batch` or "
                "`context`, and run again."
            ) from error
        return losses.each.cpu().numpy()


def _in_groups(documents: Iterable[TokenizedDocument], tokens: int) -> Iterator[list[TokenizedDocument]]:
    """Each ends with the document that takes it to so many tokens."""
    group = []
    size = 0
    for document in documents:
        group.append(document)
        size += len(document.ids)
        if size >= tokens:
            yield group
            group = []
            size = 0
    if group:
        yield group


def _opened(document: TokenizedDocument, opener: int | None, bos: int | None) -> TokenizedDocument:
    """After the token that the model has seen before a text, in place of any that it is stored with."""
    if opener is None:
        return document
    first = int(document.ids[0] in (opener, bos))
    return TokenizedDocument(
        np.append(opener, document.ids[first:]), np.append(False, document.is_target[first:])
    )


def _windows(number: int, document: TokenizedDocument, context: int) -> Iterator[_Window]:
    """Each target after the first token is in one of them."""
    ids, is_target = document
    if not is_target[1:].any():  # Such as a chat that `max_tokens` has cut before its answer.
        is_target = np.ones_like(is_target)
    inputs = ids[:-1]
    labels = np.where(is_target, ids, IGNORED)[1:]
    for start in range(0, len(inputs), context):
        window = _Window(number, inputs[start : start + context], labels[start : start + context])
        if (window.labels != IGNORED).any():
            yield window


def _in_batches(windows: list[_Window], tokens: int) -> Iterator[list[_Window]]:
    """The longest first, with up to so many tokens in each once it is padded."""
    windows = sorted(windows, key=lambda window: -len(window.inputs))
    start = 0
    while start < len(windows):
        rows = max(1, tokens // len(windows[start].inputs))
        yield windows[start : start + rows]
        start += rows
