"""Queues steering calls until the optimizer step ends, and then hands them to the run's state.

A decision changes this rank's plan at once, so that a checkpoint has it. The loop acts on it only once the
ranks have compared their `digest`s, since ranks that went separate ways would wait for each other for ever.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from zlib import crc32

from lightning.pytorch import Trainer

from lm_datamodules.batches.position import Progress
from lm_datamodules.learning_rate.rates import cool_down_steps
from lm_datamodules.trainer import rules
from lm_datamodules.trainer.cursor import Cursor
from lm_datamodules.trainer.internals import loop
from lm_datamodules.trainer.recorder import HistoryRecorder
from lm_datamodules.trainer.settings import rates_of
from lm_datamodules.values import Share


class DecisionQueue:
    """The callback tells it where the loop stands.

    Attributes:
        just_saved: Whether a checkpoint was saved within the present hook, which a resume doesn't run again.
        stage_just_ended: In the `on_train_epoch_end` of a stage's last epoch, its name.
        digest: Of this fit's decisions.
    """

    def __init__(self, trainer: Trainer, cursor: Cursor, recorder: HistoryRecorder) -> None:
        self.just_saved = False
        self.stage_just_ended: str | None = None
        self.digest = 0
        self._trainer = trainer
        self._cursor = cursor
        self._state = cursor.state
        self._recorder = recorder
        self._is_restoring = True  # Calls also wait until the checkpoint is in place.
        self._in_step = False
        self._waiting: list[Callable[..., None]] = []
        self._answered = -1  # The step of the last validation that a stage's rules have acted on.

    def set_mix(self, mix: Mapping[str, Share], **about: Any) -> None:
        if self._is_too_late():
            return
        if self._in_step:
            mix = self._state.checked_mix(mix)  # So that a mistake is raised where it was made.
        self._request(partial(self._state.set_mix, dict(mix) if isinstance(mix, Mapping) else mix, **about))

    def end_stage(self, **about: Any) -> None:
        if not self._is_too_late():
            self._request(partial(self._state.end_stage, **about))

    def end_epoch(self, **about: Any) -> None:
        self._request(partial(self._state.end_epoch, **about))

    def skip(self, steps: int, **about: Any) -> None:
        self._request(partial(self._state.skip, steps, **about))

    def hold(self) -> None:
        """Calls wait from now on, since a step's rows must not change under it."""
        self._in_step = True

    def release(self, schedulers_know: bool = False) -> None:
        """Make the decisions that have waited. `schedulers_know` if Lightning has ended the epoch."""
        self._is_restoring = self._in_step = False
        while self._waiting:
            at = self._state.position
            was_done = at.epoch_done
            self._make(self._waiting.pop(0))
            if at.epoch_done and at.row and not (was_done or schedulers_know):
                loop.step_epoch_schedulers(self._trainer)

    def follow_rules(self) -> None:
        """After a validation: what `end_on_plateau` and `max_forgetting` make of it."""
        state = self._state
        history = self._recorder.history
        step = self._trainer.global_step
        progress = self._cursor.progress()
        stage = state.plan.stages[progress.stage]
        if not stage.steers_itself or not rules.has_scores(history, step, stage):
            return
        if progress.stage_ended:
            for warning in rules.over_budget(stage, history.validations[-1]):
                state.warn(warning)
            return
        answers = (each.answers for each in reversed(state.plan.decisions) if each.answers is not None)
        if step <= max(self._answered, next(answers, -1)):  # Scored again, within a step.
            return
        self._answered = step
        is_cooling_down = state.plan.schedule.stages[stage.name].ended
        if not is_cooling_down and (reason := rules.plateau(stage, history)):
            if steps := self._cool_down_steps(progress):
                self._request(partial(state.cool_down, steps, reason=reason, answers=step))
            else:
                self.end_stage(reason=reason, answers=step)
        elif stage.max_forgetting is not None:
            self._request(partial(rules.hold_budget, state, history, progress, answers=step))

    def _request(self, call: Callable[..., None]) -> None:
        self._waiting.append(call)
        if not (self._is_restoring or self._in_step):
            self.release()

    def _make(self, call: Callable[..., None]) -> None:
        state = self._state
        self._recorder.catch_up(self._cursor)
        count = len(state.plan.decisions)
        call(step=state.position.step, tokens=self._recorder.history.tokens)
        made = state.plan.decisions[count:]
        if not made:
            return
        for decision in made:
            self.digest = crc32(decision.effect.encode(), self.digest)
            self._recorder.note(decision, state.plan)
        if self.just_saved:
            state.warn(
                "A decision was made just after a checkpoint was saved, so a resume from that one would "
                "miss it. Decide in a callback: Lightning runs those before ModelCheckpoint, and the "
                "module's `on_train_batch_end` and `on_validation_end` after it."
            )
        self._cursor.refresh()
        self._recorder.close_stage(self._cursor)

    def _cool_down_steps(self, at: Progress) -> int:
        """What the learning rate needs to reach its floor, if no later stage goes on with its schedule."""
        plan = self._state.plan
        left = math.inf if at.stage_steps is None else at.stage_steps - at.stage_step
        if self._trainer.lr_scheduler_configs:  # The module's own, which may follow `paced_step`.
            is_last = at.stage == plan.schedule.epochs[-1].stage.name
            return cool_down_steps(at.step, left) if is_last else 0
        rates = rates_of(self._trainer, plan, at.step)
        if rates is None or not rates.needs_cool_down(at.stage, at.step):
            return 0
        return cool_down_steps(rates.steps_done(at.stage, at.step), left)

    def _is_too_late(self) -> bool:
        """A call that is meant for the stage that has just ended would reach the next."""
        if self.stage_just_ended is not None:
            self._state.say(f"Stage '{self.stage_just_ended}' has ended, so the call changes nothing")
        return self.stage_just_ended is not None
