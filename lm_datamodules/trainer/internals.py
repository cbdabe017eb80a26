"""Every use of Lightning's private loop state, in one place. tests/trainer/test_resume.py guards all of it.

Lightning's own resume depends on which hook saved the checkpoint, and loses or repeats batches for several.
We overwrite its counters instead, so that every checkpoint looks as if saved between two batches.
"""

import atexit
import csv
import math
import signal
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, Protocol

import fsspec
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.distributed import _destroy_dist_connection
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lm_datamodules.trainer.ranks import Poll, decided_differently

_PHASES = ("ready", "started", "processed", "completed")
_SECOND_CTRL_C_SECONDS = 1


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


def trainer_would_validate(trainer: Trainer, epoch_steps: int, by_steps: bool) -> bool:
    """Whether the Trainer's own settings call for a validation after the present batch.

    Lightning counts batches, so the same steps would be validated only under the same accumulation. Here
    every step counts as a whole one, and a fraction of an epoch is a number of steps. With `by_steps`, the
    count across epochs follows the steps too, and not the batches from before a resume.
    """
    loop = trainer.fit_loop.epoch_loop
    timed = trainer._val_check_time_interval is not None  # type: ignore[attr-defined]
    if timed or trainer.should_stop or not loop._should_check_val_epoch():
        assert trainer.fit_loop._data_fetcher is not None
        return type(loop)._should_check_val_fx(loop, trainer.fit_loop._data_fetcher)
    accumulation = trainer.accumulate_grad_batches
    interval: Any = trainer.val_check_interval
    if isinstance(interval, float):
        interval = max(1, int(epoch_steps * interval)) * accumulation
    batches = batches_begun(trainer)
    has_stepped = not loop._should_accumulate()
    lacking = -batches % accumulation if has_stepped else 0
    if trainer.check_val_every_n_epoch is not None:
        counted = batches + lacking
    elif by_steps:
        counted = trainer.global_step * accumulation + (0 if has_stepped else batches % accumulation)
    else:
        counted = total_batches(trainer)
        lacking = 0
    return bool(counted % interval <= lacking)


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


def replace_default_io(strategy: Strategy, io: CheckpointIO) -> None:
    """Also inside the plugin that saves in the background."""
    holder = strategy.checkpoint_io if isinstance(strategy.checkpoint_io, AsyncCheckpointIO) else strategy
    if type(holder.checkpoint_io) is TorchCheckpointIO:
        holder._checkpoint_io = io


def saves_shards(strategy: Strategy) -> bool:
    """Under FSDPStrategy or ModelParallelStrategy."""
    is_sharded = getattr(strategy, "_state_dict_type", None) == "sharded"
    return is_sharded or getattr(strategy, "_save_distributed_checkpoint", False)


def has_saved_this_step(trainer: Trainer, saver: ModelCheckpoint) -> bool:
    return saver._last_global_step_saved == trainer.global_step


def save_last(trainer: Trainer, saver: ModelCheckpoint) -> None:
    """Bring its `last.ckpt` up to this step, whether or not it has `save_last`."""
    wrote_last = saver.save_last or saver._last_checkpoint_saved == saver.last_model_path
    if wrote_last and has_saved_this_step(trainer, saver):
        return
    setting, saver.save_last = saver.save_last, True
    try:
        saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
    finally:
        saver.save_last = setting


def counts_versions(saver: ModelCheckpoint) -> bool:
    return saver._enable_version_counter


def count_versions(saver: ModelCheckpoint) -> None:
    saver._enable_version_counter = True


def is_open(logger: CSVLogger | TensorBoardLogger) -> bool:
    return logger._experiment is not None


def nest_version(logger: CSVLogger | TensorBoardLogger, inner: str) -> None:
    outer = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    logger._version = f"{outer}/{inner}"


def append_to_metrics(logger: CSVLogger) -> None:
    """Open it so that it adds to the file in its folder, which it would delete."""
    files, path = fsspec.url_to_fs(f"{logger.log_dir}/metrics.csv")
    if not files.isfile(path):
        return
    aside = f"{path}.earlier"
    files.mv(path, aside)
    with warnings.catch_warnings(action="ignore"):  # It says that the files there will be deleted.
        writer = logger.experiment
    files.mv(aside, path)
    with files.open(path, "r", newline="") as file:
        writer.metrics_keys = next(csv.reader(file), [])


class Steered(Protocol):
    """What `LoopControl` asks of a run."""

    digest: int  # Of the decisions so far.

    def is_validation_due(self) -> bool: ...

    def trainer_would_validate(self) -> bool: ...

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
        self._stop_signal, self._interrupted_at, self._requeued = signal.SIGTERM, math.inf, False
        self._chore: Callable[[], object] | None = None
        self._chore_seconds = self._chore_due = math.inf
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

    def every(self, seconds: float, chore: Callable[[], object]) -> None:
        """Have all ranks do `chore` before the same batch, whenever one's clock says so."""
        self._chore, self._chore_seconds = chore, seconds
        self._chore_due = time.monotonic() + seconds

    def stop_on_ctrl_c(self) -> None:
        """As on SIGTERM, between two batches. Lightning puts the earlier handler back when the fit ends."""
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._trainer._signal_connector._register_signal(signal.SIGINT, self._note_ctrl_c)

    @property
    def exit_code(self) -> int:
        """For a run that a signal has stopped."""
        trainer = self._trainer
        environment = trainer._accelerator_connector.cluster_environment
        # If a rank that Lightning has started as a script fails, Lightning kills the one that started it.
        is_child = (
            trainer.local_rank > 0 and type(environment) is LightningEnvironment and not self._is_spawned
        )
        return 0 if self._requeued or is_child else 128 + self._stop_signal

    def note_validation(self) -> None:
        self._validated_at = time.monotonic()
        self._poll.withdraw("validate")

    def _should_validate(self, data_fetcher: object) -> bool:
        return self._trainer.enable_validation and (
            self._validation_due() or (self.training_began and self._run.trainer_would_validate())
        )

    def _note_stop(self, number: int, frame: object) -> None:
        self._stop_wanted = True

    def _note_ctrl_c(self, number: int, frame: object) -> None:
        # A launcher may pass on a signal that the terminal has already sent to everyone.
        if time.monotonic() - self._interrupted_at > _SECOND_CTRL_C_SECONDS:
            raise KeyboardInterrupt
        self._interrupted_at = min(self._interrupted_at, time.monotonic())
        self._stop_signal, self._stop_wanted = signal.SIGINT, True
        if self._trainer.world_size == 1:  # This also ends a validation.
            self._trainer._signal_connector.received_sigterm = True

    def _note_requeue(self, number: int, frame: object) -> None:
        self._requeue_wanted = True

    def _advance(self, data_fetcher: Any) -> None:
        trainer: Any = self._trainer
        interval = trainer._val_check_time_interval
        time_is_up = interval is not None and time.monotonic() - self._validated_at >= interval
        wishes = {"stop": self._stop_wanted, "requeue": self._requeue_wanted, "validate": time_is_up}
        wanted = self._poll.ask(self._run.digest, chore=time.monotonic() >= self._chore_due, **wishes)
        if not self._poll.digests_agree:
            raise decided_differently(f"step {trainer.global_step}")
        if interval is not None:  # Lightning also restarts its own clock with every epoch's loader.
            trainer._last_val_time = -math.inf if "validate" in wanted else math.inf
        if "requeue" in wanted:
            self._requeue()
        if "stop" in wanted:
            self._stop()
        if "chore" in wanted and self._chore is not None:
            self._chore()
            self._chore_due = time.monotonic() + self._chore_seconds
            self._poll.withdraw("chore")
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

    def _requeue(self) -> None:
        """Lightning's handler saves and calls `scontrol` on rank 0, but doesn't tell how that went."""
        trainer: Any = self._trainer
        module: Any = signal_connector
        signals, run_command = trainer._signal_connector, module.call
        self._requeued = not trainer.is_global_zero

        def note_status(*arguments: Any, **options: Any) -> int:
            status: int = run_command(*arguments, **options)
            self._requeued = status == 0
            return status

        module.call = note_status
        try:
            number = trainer._accelerator_connector.cluster_environment.requeue_signal
            type(signals)._slurm_sigusr_handler_fn(signals, number, None)
        finally:
            module.call = run_command
        self._requeue_wanted = False
        self._poll.withdraw("requeue")

    @property
    def _is_spawned(self) -> bool:
        return isinstance(self._trainer.strategy.launcher, _MultiProcessingLauncher)

    def _stop(self) -> None:
        self.stopped_together = self._trainer._signal_connector.received_sigterm = True
        if not self._is_spawned:
            raise SIGTERMException
        # Lightning calls no exception hook in spawned ranks, so none would save.
        call._interrupt(self._trainer, SIGTERMException())
        # The parent would wait for ever for the results of ranks that exit with 0.
        raise SIGTERMException(128 + self._stop_signal)


def _nothing(*args: object, **kwargs: object) -> None:
    pass
