"""Every use of Lightning's private loop state, in one place. tests/test_resume.py guards all of it.

Lightning's own resume depends on which hook saved the checkpoint, and loses or repeats batches for several.
We overwrite its counters instead, so that every checkpoint looks as if saved between two batches.
"""

import signal
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities.exceptions import SIGTERMException

_PHASES = ("ready", "started", "processed", "completed")


def rewind(
    loops: dict[str, Any],
    *,
    epoch: int,
    batch: int,
    epoch_batches: int,
    total_batches: int,
    logged_steps: int,
    validation_due: bool,
) -> None:
    """Make a fit loop's state say that `batch` batches of `epoch` are done."""
    begun = epoch + (batch > 0)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    loops["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    loops["epoch_loop.batch_progress"] = {
        "total": dict.fromkeys(_PHASES, total_batches),
        "current": dict.fromkeys(_PHASES, batch),
        "is_last_batch": batch > 0 and batch >= epoch_batches,
    }
    # A validation batch that started and never ended is what makes Lightning validate before training on.
    unfinished = {
        "ready": int(validation_due),
        "started": int(validation_due),
        "processed": 0,
        "completed": 0,
    }
    loops["epoch_loop.val_loop.batch_progress"] = {
        "total": unfinished,
        "current": dict.fromkeys(_PHASES, 0),
        "is_last_batch": False,
    }
    # Lightning counts a step for the loggers after that validation.
    loops["epoch_loop.state_dict"] = {"_batches_that_stepped": logged_steps - validation_due}
    loops["state_dict"] = {}  # Drops the loader's own state: the cursor is the one truth.


def rewind_live(trainer: Trainer, rewrite: Callable[[dict[str, Any]], None]) -> None:
    """Apply `rewrite` to a Trainer that is fitting a second time."""
    loop = trainer.fit_loop
    state = loop.state_dict()
    rewrite(state)
    loop.load_state_dict(state)


def forget_loaders(trainer: Trainer) -> None:
    loop = trainer.fit_loop
    loop._combined_loader = loop.epoch_loop.val_loop._combined_loader = None
    loop.epoch_loop.val_loop._has_run = False


def limit_epochs(trainer: Trainer, epochs: int) -> None:
    trainer.fit_loop.max_epochs = epochs


class EpochLimit:
    """Lowers the Trainer's `max_epochs` to the curriculum's, and remembers the user's for a later fit."""

    def __init__(self) -> None:
        self._given = -1
        self._set: int | None = None

    def given(self, trainer: Trainer) -> int:
        if self._set is None or trainer.max_epochs != self._set:
            self._given = -1 if trainer.max_epochs is None else trainer.max_epochs
        return self._given

    def lower(self, trainer: Trainer, epochs: int | None) -> None:
        self._set = min(
            (each for each in (epochs, self._given) if each is not None and each >= 0), default=-1
        )
        limit_epochs(trainer, self._set)


def total_batches(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready


def batches_begun(trainer: Trainer) -> int:
    """In this epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def logged_steps(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def trainer_would_validate(trainer: Trainer) -> bool:
    """Whether the Trainer's own settings call for a validation after the present batch."""
    loop = trainer.fit_loop
    assert loop._data_fetcher is not None
    return type(loop.epoch_loop)._should_check_val_fx(loop.epoch_loop, loop._data_fetcher)


class LoopControl:
    """Takes over two of Lightning's decisions for the length of a fit: when to validate, and when to stop.

    Validation runs when the Trainer's settings or `validation_due` call for it. Between a resume and the
    first batch only `validation_due` counts, since Lightning would repeat a validation that was done.

    On SIGTERM, Lightning's ranks broadcast from inside their signal handlers, each at its own point of a
    step, and then wait for each other for ever. Here the handler only takes note, and the ranks compare
    notes before each batch, where Lightning has a collective for this purpose anyway.
    """

    def __init__(self, trainer: Trainer, validation_due: Callable[[], bool]) -> None:
        self._trainer, self._validation_due = trainer, validation_due
        self.training_began = self.stopped_together = self._signalled = False
        self._replaced: list[tuple[object, str, object]] = [
            (trainer.fit_loop.epoch_loop, "_should_check_val_fx", self._should_validate)
        ]
        if trainer.world_size > 1:
            self._replaced += [
                (trainer._signal_connector, "_sigterm_notifier_fn", self._note_signal),
                (trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", self._stop_if_signalled),
            ]
        for owner, name, replacement in self._replaced:
            setattr(owner, name, replacement)

    def release(self) -> None:
        while self._replaced:
            delattr(*self._replaced.pop()[:2])

    def _should_validate(self, data_fetcher: object) -> bool:
        return self._trainer.enable_validation and (
            self._validation_due() or (self.training_began and trainer_would_validate(self._trainer))
        )

    def _note_signal(self, number: object, frame: object) -> None:
        self._signalled = True

    def _stop_if_signalled(self) -> None:
        if self._trainer.strategy.reduce_boolean_decision(self._signalled, all=False):
            self.stopped_together = self._trainer._signal_connector.received_sigterm = True
            if isinstance(self._trainer.strategy.launcher, _MultiProcessingLauncher):
                # The parent would wait for ever for the results of ranks that exit with 0.
                raise SIGTERMException(128 + signal.SIGTERM)
            raise SIGTERMException
