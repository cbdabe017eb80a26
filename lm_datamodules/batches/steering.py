"""Turn what is asked for at a place in a run into decisions, and make the curriculum follow them."""

import logging
import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from lm_datamodules.batches.run import Run, RunPlace
from lm_datamodules.decisions import Decision, Kind
from lm_datamodules.errors import ConfigError, LMDataWarning, naming, prefixing, printable
from lm_datamodules.sampling.order import Order
from lm_datamodules.sampling.passes import Stream
from lm_datamodules.settings import check_mixable
from lm_datamodules.values import Share

logger = logging.getLogger("lm_datamodules")


class Steering:
    """The keywords `about` are the `Decision`'s: its step, its reason and so on. With `speaks` it logs."""

    def __init__(self, run: Run, speaks: bool) -> None:
        self.run, self._speaks, self._warned = run, speaks, set[str]()

    def checked_mix(self, place: RunPlace, mix: Mapping[str, Share]) -> dict[str, Any]:
        """As plain numbers, if the stage at `place` can take it."""
        curriculum, epoch = self.run.curriculum, self.run.schedule[place.epoch]
        stage = epoch.stage
        with naming(stage), prefixing("in `set_mix`"):
            if not isinstance(mix, Mapping):
                raise ConfigError(f"give each name its share, as in {{'web': 0.2}}; got {mix!r}.")
            plain = {name: _plain(share) for name, share in mix.items()}
            for name in plain:
                check_mixable(name, {**curriculum.stages, **curriculum.corpora})
            if not (plain or stage.has_source):
                raise ConfigError("it has no `source`, so it needs a corpus to mix. Name one.")
            for name in stage.with_mix(plain).weights:
                stream = curriculum.windows(Stream(name, True, epoch.seq_len)).stream
                if stage.position_ids and stream.needs_eos:
                    curriculum.tokenizer.eos_id  # noqa: B018 (raises if there is none)
        return plain

    def set_mix(self, place: RunPlace, mix: Mapping[str, Share], **about: Any) -> None:
        if self._is_open(place, "set_mix"):
            place = self.latest(place)
            self._decide("set_mix", place, mix=self.checked_mix(place, mix), **about)

    def end_stage(self, place: RunPlace, **about: Any) -> None:
        if self._is_open(place, "end_stage"):
            self._decide("end_stage", self.latest(place), **about)

    def cool_down(self, place: RunPlace, steps: int, **about: Any) -> None:
        """End the stage after so many more steps, unless it ends by then anyway."""
        if not self._is_open(place, "end_on_plateau"):
            return
        place = self.latest(place)
        index, row, done = place
        while True:
            batching = self.run.batching(index, row)
            left = 0 if done else batching.steps_left
            if steps >= left and self.run.schedule[index].ends_stage:
                return
            if steps <= left:
                break
            steps, index, row, done = steps - left, index + 1, 0, False
        stop = min(batching.stop, batching.start + steps * batching.accumulation)
        self._decide("cool_down", place, until=[index, batching.row_at(stop)], **about)

    def end_epoch(self, place: RunPlace, **about: Any) -> None:
        if not place.epoch_done:
            self._decide("end_epoch", self.latest(place), **about)

    def skip(self, place: RunPlace, steps: int, **about: Any) -> None:
        """A decision for each epoch that it reaches into."""
        run, (index, row, done) = self.run, self.latest(place)
        while steps and index in run.schedule:
            batching = run.batching(index, row)
            left = 0 if done else batching.steps_left
            if left:
                rows = steps * batching.step_rows if steps < left else batching.rows - row
                self._decide("skip", RunPlace(index, row, False), rows=rows, **about)
            steps, index, row, done = max(0, steps - left), index + 1, 0, False
        if steps:
            self.say(f"The run ends {steps:,} step(s) short of what was to be skipped")

    def latest(self, place: RunPlace) -> RunPlace:
        """A skip may have run on into a later epoch. Nothing before that can change any more."""
        log = self.run.curriculum.decisions
        if not log or (log[-1].epoch, log[-1].row) <= place[:2]:
            return place
        return RunPlace(log[-1].epoch, log[-1].row, log[-1].row >= self.run.schedule[log[-1].epoch].rows)

    def say(self, line: str) -> None:
        if self._speaks:
            logger.info("%s", printable(line))

    def warn(self, message: str) -> None:
        """Once, however many decisions give cause."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, LMDataWarning, stacklevel=1)

    def _is_open(self, place: RunPlace, call: str) -> bool:
        schedule = self.run.schedule
        epoch = schedule[place.epoch] if place.epoch in schedule else schedule.epochs[-1]
        if place.epoch in schedule and not (place.epoch_done and epoch.ends_stage):
            return True
        self.say(f"Stage '{epoch.stage.name}' has ended, so `{call}` changes nothing")
        return False

    def _decide(self, kind: Kind, place: RunPlace, **values: Any) -> None:
        run, curriculum = self.run, self.run.curriculum
        epoch, order = run.schedule[place.epoch], curriculum.order
        decision = Decision(kind, epoch.stage.name, place.epoch, place.row, **values)
        before = length_at(run, place)
        curriculum.schedule = run.schedule.after(decision, curriculum.extent)
        # An epoch that has begun keeps its chunks. The later ones get those that now fit them best.
        begun = place.epoch + (kind == "skip" or int(epoch.gaps.laid(place.row)) > 0)
        curriculum.order = Order(run.schedule, curriculum.shared.seed, **order.record(begun))
        curriculum.decisions.append(with_resizing(decision, before, run))
        curriculum.decisions[-1].text  # noqa: B018 (now, and not all at once in a save)
        self.say(str(decision))
        label = epoch.stage.label
        for name in run.schedule.courses[decision.stage].capped if kind == "set_mix" else ():
            self.warn(f"{label}: '{name}' gets less than its new share, to stay within its `max_passes`.")
        for name in set(curriculum.order.cut_short) - set(order.cut_short):
            self.warn(cut_short_warning(curriculum.corpora[name].label))


def length_at(run: Run, place: RunPlace) -> list[int | None]:
    """The steps done, the stage's first step and its end, and the run's end."""
    return [run.steps_at(place), *run.span_of(run.schedule[place.epoch].stage.name), run.total_steps]


def with_resizing(decision: Decision, before: list[Any], run: Run) -> Decision:
    """`run` already follows the decision, and `before` is `length_at` its place without it."""
    total = run.total_steps
    if total is None or before[-1] in (None, total):
        return decision
    return replace(decision, resized=[*before, total - before[-1]])


def cut_short_warning(label: str) -> str:
    return (
        f"{label}: its open pass was laid out for other row lengths, and has too few unread rows of the new "
        "one. So some of its text will come twice before the rest has come once. To avoid that, declare the "
        "later `seq_len` from the start of the run, or give the stages that share it one length."
    )


def _plain(share: Any) -> Any:
    """A rule may well work out its shares in NumPy or torch."""
    share = share.tolist() if hasattr(share, "tolist") else share
    if isinstance(share, list | tuple):
        return [_plain(each) for each in share]
    return float(share) if isinstance(share, Real) and not isinstance(share, bool) else share
