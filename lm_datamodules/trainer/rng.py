"""The global RNGs' state as tensors and numbers, which `weights_only` loading accepts."""

import random
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from lm_datamodules.trainer.ranks import gather

RandomState = dict[str, Any]


class RngState:
    """Saves each rank's RNGs, and restores them on a resume."""

    def __init__(self) -> None:
        self._at_step_start: RandomState = {}
        self._saved: dict[str, Any] | None = None  # From a checkpoint, until a step has begun.
        self._restored = False

    def load(self, saved: dict[str, Any]) -> None:
        self._saved = saved
        self._restored = False

    def state(self, trainer: Trainer, mid_step: bool, ask_other_ranks: bool) -> dict[str, Any]:
        """A resume repeats an unfinished step, and so needs the state from that one's start."""
        own = _portable(self._at_step_start if mid_step else _capture(trainer.strategy.root_device))
        states = gather(own) if ask_other_ranks else [own]
        return self._saved or {"ranks": states, "mid_step": mid_step}

    def restore_once(self, trainer: Trainer) -> None:
        """Call it from every hook that can come first after `on_train_start`.

        Callbacks may draw numbers in `on_train_start`. An unbroken run did that before the checkpoint, so
        the saved state must be restored afterwards.
        """
        if self._saved is not None and not self._restored:
            self._restored, states = True, self._saved["ranks"]
            _restore(states[trainer.global_rank % len(states)], trainer.strategy.root_device)

    def begin_step(self, trainer: Trainer) -> None:
        # A state from the start of a step already includes whatever the hooks before its batch drew.
        if self._saved is not None and self._saved["mid_step"]:
            self._restored = False
        self.restore_once(trainer)
        self._saved = None
        self._at_step_start = _capture(trainer.strategy.root_device)


def _capture(device: torch.device) -> RandomState:
    """Cheap enough for every step, and on CUDA it doesn't wait for the GPU."""
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    if device.type in ("cuda", "mps"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _portable(state: RandomState) -> RandomState:
    kind, keys, *rest = state["numpy"]
    return {**state, "numpy": (kind, np.asarray(keys).tolist(), *rest)}


def _restore(state: RandomState, device: torch.device) -> None:
    torch.set_rng_state(state["torch"].cpu())
    version, keys, gauss = state["python"]
    random.setstate((version, tuple(keys), gauss))
    np.random.set_state(tuple(state["numpy"]))
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)
