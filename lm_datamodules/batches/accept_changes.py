"""`accept_changes`: at a resume, the stage that has begun takes new shares or another length from there on.

It is logged as a decision that holds the stage's settings until then. So any later plan can run the stage
with those up to that row, and with the config's after it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lm_datamodules.batches.position import RunPlace
from lm_datamodules.decisions import Decision
from lm_datamodules.errors import ResumeError
from lm_datamodules.sampling.allocation import Allocations
from lm_datamodules.sampling.stage_schedule import StageSchedule
from lm_datamodules.settings import StageSettings
from lm_datamodules.values import as_written, values_of

if TYPE_CHECKING:
    from lm_datamodules.batches.plan import RunPlan

_ADJUSTABLE = ("mix", "tokens_per_epoch", "epochs")


def adjustable(identity: dict[str, Any], stage: str) -> dict[str, Any]:
    """The settings of a begun stage that may change."""
    return {setting: identity["stages"][stage][setting] for setting in _ADJUSTABLE}


def changed_settings(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, Any] | None:
    """Those that the saved run's latest stage had, if the config now has others."""
    for name in saved["begun"][-1:]:
        if name in now["begun"] and adjustable(saved, name) != adjustable(now, name):
            return adjustable(saved, name)
    return None


def settings_before(stage: StageSettings, before: dict[str, Any]) -> tuple[StageSettings, bool]:
    """The stage with the settings that a checkpoint has recorded, and whether it then repeated."""
    mix = {name: list(map(as_written, values_of(share))) for name, share in before["mix"].items()}
    seq_len = stage.seq_len if len(set(stage.lengths)) > 1 else stage.lengths[0]
    lengths = {setting: before[setting] for setting in ("tokens_per_epoch", "epochs")}
    return stage.with_mix(mix, seq_len=seq_len, **lengths), before["epochs"] is None


def settings_over_time(
    stage: StageSettings, repeats: bool, decisions: Sequence[Decision]
) -> Iterator[tuple[StageSettings, bool]]:
    """Those that the stage began with, and those after each of its accepted changes."""
    for decision in decisions:
        if decision.before is not None:
            yield settings_before(stage, decision.before)
    yield stage, repeats


def accept(
    then: "RunPlan", place: RunPlace, before: dict[str, Any], now: dict[str, Any], **about: Any
) -> tuple["RunPlan", RunPlace]:
    """The plan that runs as `then` up to `place` and by the config from there, and the run's place in it.

    Args:
        then: The saved run's plan, in which the stage has the settings `before`.
        place: Where that run stood.
        before: The stage's adjustable settings then.
        now: The config's.
        about: The decision's step and tokens.
    """
    corpora = then.corpora
    at = then.latest(place)
    last = then.decisions[-1] if then.decisions else None
    # Between two epochs, the stage may have to end there, or go on beyond its end.
    between = at.row == 0 and at.epoch > 0 and not (last and last.epoch == at.epoch)
    if between:
        at = RunPlace(at.epoch - 1, then.schedule.shape(at.epoch - 1).rows, True)
    epoch = then.schedule.shape(at.epoch)
    stage = corpora.stages[epoch.stage.name]
    begun = at.epoch + 1 - then.schedule.stages[stage.name].epochs[0].index
    if len(stage.seq_lens) < begun and not corpora.repeats:
        raise ResumeError(
            f"`epochs` is {len(stage.seq_lens)}, but {begun} have begun. Raise it. To end the stage here, "
            "lower its `tokens_per_epoch`."
        ).about(stage)

    is_last_epoch = len(stage.seq_lens) == begun and not corpora.repeats
    goes_on = is_last_epoch and stage.tokens_per_epoch != before["tokens_per_epoch"]
    log = then.decisions
    if goes_on and between:  # The rows that the epoch dropped stay behind it, so that steps stay whole.
        batching = then.batching(at.epoch)
        served = batching.row_at(batching.stop)
        if served < at.row:
            reason = "the epoch had dropped them"
            log += (
                Decision("skip", stage.name, at.epoch, served, rows=at.row - served, reason=reason, **about),
            )
            at = at._replace(row=served)
    elif at.epoch_done and not goes_on:
        at = at._replace(row=epoch.rows)

    changes = ", ".join(f"`{key}` was {before[key]}" for key in _ADJUSTABLE if now[key] != before[key])
    reason = f"`accept_changes`: {changes}"
    decision = Decision("accept_changes", stage.name, at.epoch, at.row, before=before, reason=reason, **about)
    plan = then.of(corpora, then.settings, (*log, decision), then.order.record(at.epoch + 1))
    plan = plan.looking_ahead(at).noting(decision, replace(then, decisions=log), at)

    resized = plan.schedule.shape(at.epoch)
    if goes_on and at.row < resized.rows:
        return plan, at._replace(epoch_done=False)
    if not between:
        return plan, place
    if resized.ends_stage and not epoch.ends_stage:
        return plan, at
    return plan, RunPlace(at.epoch + 1, 0, False)


def with_new_settings(old: StageSchedule, decision: Decision, new: StageSchedule) -> StageSchedule:
    """`old` up to the decision's row. `new` is the stage as its new settings would run it from its start."""
    at = decision.epoch - old.epochs[0].index
    old = old.repeated_beyond(at).carried_to(at, decision.row)
    new = new.repeated_beyond(at)
    stage = replace(
        old,
        stage=new.stage,
        names=tuple(dict.fromkeys([*old.names, *new.names])),
        shares=new.shares,
        notes=new.notes,
        owed=new.owed,
        repeats=new.repeats and not old.ended,
    )
    kept = [replace(epoch, stage=new.stage) for epoch in old.epochs[: at + 1]]
    if old.ended:  # It stays so, after what is left of a cool-down.
        kept += [replace(epoch, stage=new.stage) for epoch in old.epochs[at + 1 :] if epoch.rows]
        return stage.emptied(kept, new.epochs[len(kept) :])

    if new.stage.weights != old.stage.weights or not old.has_own_mix:
        stage = replace(stage, mixing=new.stage, since=0, has_own_mix=False)
    is_same = (new.stage.weights, new.stage.tokens_per_epoch) == (
        old.stage.weights,
        old.stage.tokens_per_epoch,
    )
    is_over = 0 < decision.row == old.epochs[at].rows and at + 1 < len(new.epochs)
    if not (is_same or is_over):
        size = _new_size(old, new, at, decision.row)
        kept[at] = replace(kept[at], size=size, full_rows=max(size, new.epochs[at].full_rows))
    allocations = old.allocations.first(at + 1) + new.allocations.first(len(new.epochs))[at + 1 :]
    stage = replace(stage, allocations=Allocations(allocations)).with_epochs([*kept, *new.epochs[at + 1 :]])

    is_capped = any(draw.layout.max_passes for draw in new.allocations[0].draws)
    if is_same and not (stage.has_own_mix or is_capped or new.stage.is_ramped):
        return stage  # Only its number of epochs has changed.
    return stage.remixed(at, decision.row)


def _new_size(old: StageSchedule, new: StageSchedule, at: int, row: int) -> int:
    """Of the epoch that the run is in. It keeps the rows behind it."""
    behind = old.epochs[at].size_before(row)
    size = new.epochs[at].size
    if new.stage.tokens_per_epoch is None:  # What is left of its pass over its own text.
        own = new.allocations[at].draws[0].rows
        own_behind = old.allocations[at].segments.counts_before(behind)[0]
        size = behind + round(size * (own - own_behind) / max(1, own))
    return max(behind, size)
