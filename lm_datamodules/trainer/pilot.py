"""Steer a Trainer's run: hold each request until its step is over, and close a stage that ends early.

A decision changes this rank's schedule at once, so that a checkpoint has it. The loop acts on it only once
the ranks have compared their logs, since ranks that went separate ways would wait for each other for ever.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from zlib import crc32

from lightning.pytorch import LightningModule, Trainer

from lm_datamodules.batches.run import Progress
from lm_datamodules.batches.steering import Steering
from lm_datamodules.learning_rate.rates import cool_down_steps
from lm_datamodules.trainer import internals, rules
from lm_datamodules.trainer.chronicle import Chronicle
from lm_datamodules.trainer.generators import Generators
from lm_datamodules.trainer.position import Cursor
from lm_datamodules.trainer.ranks import check_all_decide, decided_differently, gather
from lm_datamodules.trainer.settings import rates_of
from lm_datamodules.values import Share


class Pilot:
    """In a step, and until `begin`, requests wait for `act`."""

    def __init__(
        self, trainer: Trainer, cursor: Cursor, chronicle: Chronicle, generators: Generators
    ) -> None:
        self._trainer, self._cursor, self.chronicle, self._generators = trainer, cursor, chronicle, generators
        self._restoring = True  # From the start of a fit until all of its checkpoint is in place.
        self._steering = Steering(cursor.run, speaks=trainer.is_global_zero)
        self._waiting: list[Callable[..., None]] = []
        self._answered = self._validated = -1  # The steps of the last validation acted on, and run.
        self.digest = 0  # Of this fit's decisions.
        self.just_saved = False  # Within the present hook, which a resume doesn't run again.
        self.between_epochs = False  # The position is in the next epoch, and the Trainer isn't yet.

    def set_mix(self, mix: Mapping[str, Share], **about: Any) -> None:
        if self._stage_has_just_ended():
            return
        if self._generators.in_step:  # So that a mistake is raised where it was made.
            mix = self._steering.checked_mix(self._cursor.position.place, mix)
        self._request(
            partial(self._steering.set_mix, mix=dict(mix) if isinstance(mix, Mapping) else mix, **about)
        )

    def end_stage(self, **about: Any) -> None:
        if not self._stage_has_just_ended():
            self._request(partial(self._steering.end_stage, **about))

    def skip(self, steps: int, **about: Any) -> None:
        self._request(partial(self._steering.skip, steps=steps, **about))

    def batch_refused(self) -> None:
        """The module has refused a batch. The rows of the step that it was in stay unread."""
        at = self._cursor.position
        self._generators.end_step()
        if self._restoring or at.epoch not in self._cursor.run.schedule:
            return
        check_all_decide(f"end of epoch {at.epoch} at row {at.row}", f"step {at.step}")
        at.total_batches = internals.total_batches(self._trainer)
        self._waiting.append(partial(self._steering.end_epoch, reason="`on_train_batch_start` returned -1"))
        self.act(schedulers_know=True)

    def begin(self) -> None:
        """Once the checkpoint is in place: check the rules of the stages to come, and act on what waits."""
        run, at = self._cursor.run, self._cursor.position
        first = any(each.step == 0 for each in self.chronicle.history.validations[:1])
        first |= run.curriculum.shared.validate_first and at.step == 0
        courses = [
            each
            for each in run.schedule.courses.values()
            if each.epochs[-1].index >= at.epoch or each.repeats
        ]
        rules.check_rules(self._trainer, run, [each.stage for each in courses if not each.ended], first)
        self._restoring = False
        self.act()

    def act(self, schedulers_know: bool = False) -> None:
        cursor, chronicle = self._cursor, self.chronicle
        while self._waiting:
            chronicle.catch_up(cursor)
            log, at = cursor.run.curriculum.decisions, cursor.position
            count, was_done = len(log), at.epoch_done
            self._waiting.pop(0)(cursor.position.place, step=at.step, tokens=chronicle.history.tokens)
            for decision in log[count:]:
                self.digest = crc32(decision.effect.encode(), self.digest)
                chronicle.note(decision, cursor)
            if len(log) > count and self.just_saved:
                self._steering.warn(
                    "A decision was made just after a checkpoint was saved, so a resume from that one would "
                    "miss it. Decide in a callback: Lightning runs those before ModelCheckpoint, and the "
                    "module's `on_train_batch_end` and `on_validation_end` after it."
                )
            if len(log) > count:
                cursor.refresh()
                chronicle.close_stage(cursor)
            if at.epoch_done and at.row and not (was_done or schedulers_know):
                internals.step_epoch_schedulers(self._trainer)

    def follow_rules(self) -> None:
        """After a validation: what `end_on_plateau` and `max_forgetting` make of it."""
        cursor, history = self._cursor, self.chronicle.history
        self._validated = step = self._trainer.global_step
        progress, curriculum = cursor.progress(), cursor.run.curriculum
        stage = curriculum.stages[progress.stage]
        if not stage.steers_itself or not rules.has_scores(history, step, stage):
            return
        if progress.stage_ended:
            for warning in rules.over_budget(stage, history.validations[-1]):
                self._steering.warn(warning)
            return
        answered = (each.answers for each in reversed(curriculum.decisions) if each.answers is not None)
        if step <= max(self._answered, next(answered, -1)):  # Scored again, within a step.
            return
        self._answered = step
        is_cooling_down = cursor.run.schedule.courses[stage.name].ended
        if not is_cooling_down and (reason := rules.plateau(stage, history)):
            if steps := self._cool_down_steps(progress):
                self._request(partial(self._steering.cool_down, steps=steps, reason=reason, answers=step))
            else:
                self.end_stage(reason=reason, answers=step)
        elif stage.max_forgetting is not None:
            self._request(partial(rules.hold_budget, self._steering, history, progress, answers=step))

    def log_shares(self, module: LightningModule) -> None:
        """Those of the step that begins, as `mix/<corpus>`."""
        run, at = self._cursor.run, self._cursor.position
        if len(names := run.curriculum.same_data) > 1 and internals.would_log(self._trainer):
            shares = run.schedule.shares_at(at.epoch, at.row)
            module.log_dict({f"mix/{name}": shares.get(name, 0.0) for name in names})

    def is_validation_due(self) -> bool:
        return self._cursor.position.validation_due

    def trainer_would_validate(self) -> bool:
        return self._cursor.trainer_would_validate(self._trainer)

    def epoch_batches(self) -> int | None:
        at = self._cursor.position
        # The learning-rate finder runs the loop before the fit has begun, and without the callback.
        if self._restoring or at.epoch not in self._cursor.run.schedule:
            return None
        return 0 if at.epoch_done else self._cursor.batching.stop

    def next_epoch(self) -> int:
        self.between_epochs = self.just_saved = False
        return self._cursor.position.epoch

    def settle(self) -> None:
        """As an epoch begins and ends: compare logs, and run the validation that is owed."""
        if self._restoring:
            return
        self._compare_logs()
        at, chronicle = self._cursor.position, self.chronicle
        first = self._cursor.run.curriculum.shared.validate_first and at.step == 0
        owed = chronicle.close_stage(self._cursor) or (first and not chronicle.history.validations)
        if owed and self._validated != at.step and not at.validation_due and self._trainer.enable_validation:
            internals.validate_now(self._trainer)
            self._compare_logs()

    def stage_just_ended(self) -> str | None:
        """In the `on_train_epoch_end` of a stage's last epoch, its name."""
        schedule, epoch = self._cursor.run.schedule, self._trainer.current_epoch
        has_ended = self.between_epochs and epoch in schedule and schedule[epoch].ends_stage
        return schedule[epoch].stage.name if has_ended else None

    def _cool_down_steps(self, at: Progress) -> int:
        """What the learning rate needs to reach its floor, if no later stage goes on with its schedule."""
        left = math.inf if at.stage_steps is None else at.stage_steps - at.stage_step
        if self._trainer.lr_scheduler_configs:  # The module's own, which may follow `paced_step`.
            is_last = at.stage == self._cursor.run.schedule.epochs[-1].stage.name
            return cool_down_steps(at.step, left) if is_last else 0
        rates = rates_of(self._trainer, at.step)
        if rates is None or not rates.needs_cool_down(at.stage, at.step):
            return 0
        return cool_down_steps(rates.steps_done(at.stage, at.step), left)

    def _stage_has_just_ended(self) -> bool:
        """In `on_train_epoch_end`, a call that is meant for it would reach the next stage."""
        if stage := self.stage_just_ended():
            self._steering.say(f"Stage '{stage}' has ended, so the call changes nothing")
        return stage is not None

    def _compare_logs(self) -> None:
        if len(set(gather(self.digest))) > 1:
            raise decided_differently(f"step {self._cursor.position.step}")

    def _request(self, request: Callable[..., None]) -> None:
        self._waiting.append(request)
        if not (self._restoring or self._generators.in_step):
            self.act()
