"""Give a curriculum the stores, the decisions and the order of a saved run, if the config still fits it."""

import logging
import warnings
from copy import copy
from typing import Any

from lm_datamodules.batches.identity import (
    Identity,
    adjustable,
    check_resumable,
    identity_of,
    order_of,
    outdated_stores,
    stores_to_keep,
)
from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.batches.run import Run, RunPlace
from lm_datamodules.batches.run_settings import RunSettings
from lm_datamodules.batches.steering import Steering, cut_short_warning, length_at, with_resizing
from lm_datamodules.decisions import Decision, read_log
from lm_datamodules.errors import LMDataWarning, ResumeError, list_some
from lm_datamodules.sampling.order import Order

logger = logging.getLogger("lm_datamodules")


def reopen_stores(curriculum: OpenCurriculum, saved: Identity) -> None:
    """For a position that arrives after `setup`, which has opened the stores of a new run."""
    if (kept := stores_to_keep(saved)) != set(outdated_stores(curriculum)):
        curriculum.keep(kept)


def resume(
    curriculum: OpenCurriculum,
    saved: Identity,
    place: RunPlace | None = None,
    settings: RunSettings | None = None,
    **about: Any,
) -> RunPlace | None:
    """It changes nothing unless `saved` fits.

    Given the saved run's `place`, it follows `accept_changes`. If that accepts any, it returns where the run
    then stands. `about` are that decision's step and tokens.
    """
    shared, order, settings = curriculum.shared, order_of(saved), settings or RunSettings()
    before = _check_config(curriculum, saved, shared.accept_changes and place is not None)
    then = copy(curriculum)
    if before is not None:
        name = saved["begun"][-1]
        then.stages = then.stages | {name: then.stages[name].as_before(before)}
        then.endless = before["epochs"] is None
    if before is not None or then.decisions or "decisions" in saved:
        _follow(then, read_log(saved.get("decisions", [])), order)
    check_resumable(saved, identity_of(then), shared.order_version)
    if order["version"] != curriculum.order.version:
        logger.info("Going on with `order_version` %d, with which this run began", order["version"])
    then.order = Order(then.schedule, shared.seed, **order)
    accepted = None
    if before is not None and place is not None:
        then, accepted = _accept(curriculum, Run(then, settings, quiet=True), saved, place, about)
    curriculum.decisions, curriculum.schedule, curriculum.order = then.decisions, then.schedule, then.order
    for name in curriculum.order.cut_short:
        warnings.warn(cut_short_warning(curriculum.corpora[name].label), LMDataWarning, stacklevel=1)
    return accepted


def _check_config(curriculum: OpenCurriculum, saved: Identity, accepts: bool) -> dict[str, Any] | None:
    """Check all but what follows from the decisions. Returns the old settings, if new ones are accepted."""
    now, before = identity_of(curriculum), None
    stages = {
        name: {key: each[key] for key in each if key != "rows"} for name, each in saved["stages"].items()
    }
    for name in saved["begun"][-1:] if accepts else ():
        if name in now["begun"] and adjustable(saved, name) != adjustable(now, name):
            before = adjustable(saved, name)
            stages[name] |= adjustable(now, name)
    check_resumable(saved | {"stages": stages}, now, curriculum.shared.order_version)
    if gone := [
        name for name in stages if name not in curriculum.stages and name not in curriculum.same_data
    ]:
        raise ResumeError(
            f"Can't resume, because the run has trained on {list_some(gone)}, which the config no longer "
            "has. Declare it again: no stage has to mix it in."
        )
    return before


def _follow(curriculum: OpenCurriculum, decisions: list[Decision], order: dict[str, Any]) -> None:
    curriculum.decisions = decisions
    vars(curriculum).pop("schedule", None)
    curriculum.order = Order(curriculum.schedule, curriculum.shared.seed, **order)


def _accept(
    curriculum: OpenCurriculum, then: Run, saved: Identity, place: RunPlace, about: dict[str, Any]
) -> tuple[OpenCurriculum, RunPlace]:
    """A copy of `curriculum` that runs as `then` up to `place`, and by its own settings from there."""
    name, log = saved["begun"][-1], list(then.curriculum.decisions)
    before, stage = adjustable(saved, name), curriculum.stages[name]
    first = then.schedule.by_stage[name][0].index
    at = Steering(then, speaks=False).latest(place)
    # Between two epochs, the stage may have to end there, or go on beyond its end.
    between = at.row == 0 and at.epoch > first and not (log and log[-1].epoch == at.epoch)
    if between:
        at = RunPlace(at.epoch - 1, then.schedule[at.epoch - 1].rows, True)
    if (later := first + len(stage.seq_lens) - 1 - at.epoch) < 0 and not curriculum.endless:
        raise ResumeError(
            f"{stage.label}: `epochs` is {len(stage.seq_lens)}, but {at.epoch + 1 - first} have begun. Raise "
            "it. To end the stage here, lower its `tokens_per_epoch`."
        )
    goes_on = not (later or curriculum.endless) and stage.tokens_per_epoch != before["tokens_per_epoch"]
    if goes_on and between:  # The rows that the epoch dropped stay behind it, so that steps stay whole.
        batching = then.batching(at.epoch)
        if dropped := at.row - (served := batching.row_at(batching.stop)):
            reason = "the epoch had dropped them"
            log.append(Decision("skip", name, at.epoch, served, rows=dropped, reason=reason, **about))
            at = at._replace(row=served)
    elif at.epoch_done and not goes_on:
        at = at._replace(row=then.schedule[at.epoch].rows)
    changed = [
        key for key, value in adjustable(identity_of(curriculum), name).items() if value != before[key]
    ]
    reason = "`accept_changes`: " + ", ".join(f"`{key}` was {before[key]}" for key in changed)
    decision = Decision("accept_changes", name, at.epoch, at.row, before=before, reason=reason, **about)
    now = copy(curriculum)
    _follow(now, [*log, decision], then.curriculum.order.record(at.epoch + 1))
    run = Run(now, then.settings, quiet=True)
    now.decisions[-1] = with_resizing(decision, length_at(then, at), run)
    Steering(run, speaks=not run.settings.rank).say(str(decision))
    if goes_on and at.row < run.schedule[at.epoch].rows:
        return now, at._replace(epoch_done=False)
    if not between:
        return now, place
    if run.schedule[at.epoch].ends_stage and not then.schedule[at.epoch].ends_stage:
        return now, at
    return now, RunPlace(at.epoch + 1, 0, False)
