"""Every use of Lightning's private loop state, in one place. tests/test_resume.py guards all of it.

Lightning's own resume depends on which hook saved the checkpoint, and loses or repeats batches for several.
We overwrite its counters instead, so that every checkpoint looks as if saved between two batches.
"""

import atexit
import math
import signal
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, Protocol

from lightning.fabric.utilities.distributed import _destroy_dist_connection
from lightning.pytorch import Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lm_datamodules.trainer.ranks import Poll, decided_differently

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


def report_checkpoint(trainer: Trainer, listener: Callable[[str | None], None]) -> None:
    """Tell `listener` which checkpoint this call will load. Lightning says so only after `prepare_data`."""
    vars(trainer._checkpoint_connector)["_select_ckpt_path"] = partial(_select_and_report, trainer, listener)


def _select_and_report(
    trainer: Trainer, listener: Callable[[str | None], None], *args: Any, **kwargs: Any
) -> Any:
    del trainer._checkpoint_connector._select_ckpt_path
    path = trainer._checkpoint_connector._select_ckpt_path(*args, **kwargs)
    listener(None if path is None else str(path))
    return path


def start_afresh(trainer: Trainer) -> None:
    """Given no checkpoint, Lightning would look for one of its own, such as SLURM's."""
    vars(trainer._checkpoint_connector)["_parse_ckpt_path"] = _nothing


def complete_timed_validation(trainer: Trainer) -> None:
    """A time as `val_check_interval` leaves the Trainer without that attribute, which EarlyStopping reads."""
    vars(trainer).setdefault("val_check_interval", 0.0)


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


def validates_this_epoch(trainer: Trainer) -> bool:
    """Whether the Trainer counts towards its validations within each epoch, and this one has some."""
    timed = trainer._val_check_time_interval is not None  # type: ignore[attr-defined]
    by_batches = trainer.check_val_every_n_epoch is not None and not timed
    return by_batches and trainer.fit_loop.epoch_loop._should_check_val_epoch()


def would_log(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()


def stop_logging(trainer: Trainer, name: str) -> None:
    """Lightning would give the loggers a figure of `training_step` again and again until the epoch ends."""
    trainer.fit_loop.epoch_loop._results.pop(f"training_step.{name}", None)


def validate_now(trainer: Trainer) -> None:
    """Between two steps. The loggers get it at the step before, as they would a validation that was due."""
    loop, first_iteration = trainer.fit_loop.epoch_loop, trainer._logger_connector._first_loop_iter
    logged = loop._batches_that_stepped
    trainer.validating, loop.val_loop.restarting, loop._batches_that_stepped = True, False, max(0, logged - 1)
    loop.val_loop.run()
    trainer.training, loop._batches_that_stepped = True, logged
    trainer._logger_connector._first_loop_iter = first_iteration


def step_epoch_schedulers(trainer: Trainer) -> None:
    """Lightning does so in an epoch's last batch, if it knows by then that it is the last."""
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)


def only_updates_statistics(trainer: Trainer) -> bool:
    """Whether this is the extra epoch in which StochasticWeightAveraging renews batch norms' statistics."""
    return bool(trainer.fit_loop._skip_backward)


def abandon_other_ranks(trainer: Trainer) -> None:
    """Let this rank exit while the others are in a collective, and end those that it started.

    NCCL doesn't notice that a rank has gone, and Lightning's closing of its group would wait for them.
    """
    atexit.unregister(_destroy_dist_connection)
    if isinstance(launcher := trainer.strategy.launcher, _SubprocessScriptLauncher):
        atexit.register(launcher.kill, signal.SIGKILL)


class Steered(Protocol):
    """What `LoopControl` asks of a run."""

    digest: int  # Of the decisions so far.

    def is_validation_due(self) -> bool: ...

    def epoch_batches(self) -> int | None:
        """The batches that the present epoch has after those, if it is one of the curriculum's."""

    def next_epoch(self) -> int:
        """Called after an epoch's last hook."""

    def settle(self) -> None:
        """Called on every rank before an epoch's first batch, and after its last."""

    def batch_refused(self) -> None: ...


class LoopControl:
    """Takes over Lightning's decisions on when to validate, stop and requeue, for the length of a fit.

    Validation runs when the Trainer's settings or `validation_due` call for it. Between a resume and the
    first batch only `validation_due` counts, since Lightning would repeat a validation that was done.

    Lightning acts on signals inside their handlers, and on a timed validation by each rank's own clock.
    Ranks then enter collectives at different points of a step, and wait for each other for ever. Here a
    handler only takes note, and the ranks compare notes and clocks before each batch.

    They compare their decisions at the same time. Only then is the loop told where the epoch now ends.
    """

    def __init__(self, trainer: Trainer, run: Steered) -> None:
        self._trainer, self._run, self._validation_due = trainer, run, run.is_validation_due
        self.training_began = self.stopped_together = self._stop_wanted = self._requeue_wanted = False
        self._poll = Poll(trainer.strategy.root_device)
        self._validated_at = time.monotonic()
        loop, signals = trainer.fit_loop.epoch_loop, trainer._signal_connector
        self._replaced: list[tuple[object, str, object]] = [
            (loop, "_should_check_val_fx", self._should_validate),
            (loop, "advance", self._advance),
            (loop, "run", self._run_epoch),
            (trainer.fit_loop, "on_advance_end", self._end_epoch),
            (signals, "_slurm_sigusr_handler_fn", self._note_requeue),
        ]
        if trainer.world_size > 1:
            self._replaced += [
                (signals, "_sigterm_notifier_fn", self._note_stop),
                (loop, "_broadcast_sigterm_tensor", _nothing),
            ]
        for owner, name, replacement in self._replaced:
            setattr(owner, name, replacement)

    def release(self) -> None:
        while self._replaced:
            delattr(*self._replaced.pop()[:2])

    def note_validation(self) -> None:
        self._validated_at = time.monotonic()
        self._poll.withdraw("validate")

    def _should_validate(self, data_fetcher: object) -> bool:
        return self._trainer.enable_validation and (
            self._validation_due() or (self.training_began and trainer_would_validate(self._trainer))
        )

    def _note_stop(self, number: int, frame: object) -> None:
        self._stop_wanted = True

    def _note_requeue(self, number: int, frame: object) -> None:
        self._requeue_wanted = True

    def _advance(self, data_fetcher: Any) -> None:
        trainer: Any = self._trainer
        interval = trainer._val_check_time_interval
        time_is_up = interval is not None and time.monotonic() - self._validated_at >= interval
        wishes = {"stop": self._stop_wanted, "requeue": self._requeue_wanted, "validate": time_is_up}
        wanted = self._poll.ask(self._run.digest, **wishes)
        if not self._poll.digests_agree:
            raise decided_differently(f"step {trainer.global_step}")
        if interval is not None:  # Lightning also restarts its own clock with every epoch's loader.
            trainer._last_val_time = -math.inf if "validate" in wanted else math.inf
        if "requeue" in wanted:
            signals = trainer._signal_connector
            type(signals)._slurm_sigusr_handler_fn(
                signals, trainer._accelerator_connector.cluster_environment.requeue_signal, None
            )
            self._requeue_wanted = False
            self._poll.withdraw("requeue")
        if "stop" in wanted:
            self._stop()
        loop, batches = trainer.fit_loop.epoch_loop, self._run.epoch_batches()
        progress = loop.batch_progress
        if batches is not None and not (loop.restarting and self._should_validate(data_fetcher)):
            if progress.current.ready >= batches:
                progress.is_last_batch = True
                raise StopIteration
            trainer.fit_loop.max_batches = data_fetcher.length = batches
        try:
            type(loop).advance(loop, data_fetcher)
        except StopIteration:
            if progress.current.ready > progress.current.started:
                self._run.batch_refused()
            raise

    def _run_epoch(self, data_fetcher: Any) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        self._run.settle()
        type(loop).run(loop, data_fetcher)
        loop.on_iteration_done()  # Or a resumed epoch with nothing left to do would pass for the next.
        self._run.settle()

    def _end_epoch(self) -> None:
        """Pass over the epochs that decisions have left with no rows."""
        loop = self._trainer.fit_loop
        type(loop).on_advance_end(loop)
        passed = max(0, self._run.next_epoch() - loop.epoch_progress.current.completed)
        for tracker, phase in product((loop.epoch_progress.current, loop.epoch_progress.total), _PHASES):
            setattr(tracker, phase, getattr(tracker, phase) + passed)

    def _stop(self) -> None:
        self.stopped_together = self._trainer._signal_connector.received_sigterm = True
        if isinstance(self._trainer.strategy.launcher, _MultiProcessingLauncher):
            # The parent would wait for ever for the results of ranks that exit with 0.
            raise SIGTERMException(128 + signal.SIGTERM)
        raise SIGTERMException


def _nothing(*args: object, **kwargs: object) -> None:
    pass
