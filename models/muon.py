"""Muon on the blocks' matrices and AdamW on the other weights, as one optimizer.

Muon steps along a matrix's momentum with its singular values all brought near 1. torch's own class takes one
matrix at a time in bfloat16, which is slow on a CPU, can't treat queries, keys and values apart, and would be
a second optimizer, which costs Lightning's automatic clipping and accumulation. The arithmetic is the same.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


class Muon(torch.optim.Optimizer):
    """A group with `stacked` gets Muon: each of its weights is that many matrices. The others get AdamW."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        *,
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        momentum: float,
        fused: bool | None = None,
    ) -> None:
        shared = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "stacked": 0}
        super().__init__(groups, shared | {"betas": betas, "fused": fused, "foreach": None})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            by_shape = defaultdict(list)
            for group in self.param_groups:
                weights = [each for each in group["params"] if each.grad is not None]
                if not group["stacked"]:
                    self._adamw(weights, group)
                    continue
                for weight in weights:
                    pieces = (
                        each.chunk(group["stacked"]) for each in (weight, self._nesterov(weight, group))
                    )
                    for matrix, direction in zip(*pieces, strict=True):
                        by_shape[matrix.shape].append((matrix, direction, group))
            for (rows, columns), alike in by_shape.items():
                updates = orthogonalize(torch.stack([direction for _, direction, _ in alike]))
                for (matrix, _, group), update in zip(alike, updates, strict=True):
                    if group["weight_decay"]:
                        matrix.mul_(1 - group["lr"] * group["weight_decay"])
                    matrix.add_(update, alpha=-group["lr"] * max(1, rows / columns) ** 0.5)
        return loss

    def _nesterov(self, weight: Any, group: dict[str, Any]) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        average = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
        return torch.lerp(weight.grad, average, group["momentum"])

    def _adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight] = {
                    "step": torch.zeros(
                        (), dtype=torch.float32, device=weight.device if group["fused"] else "cpu"
                    ),
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                }
        means, squares, steps = (
            [self.state[each][key] for each in weights] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        adamw(
            weights,
            [each.grad for each in weights],
            means,
            squares,
            [],
            steps,
            fused=group["fused"],
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of N matrices near 1, by X <- aX + (bG + cG^2)X, where G = XX^T."""
    a, b, c = _NEWTON_SCHULZ
    tall = matrices.shape[1] > matrices.shape[2]
    wide = (matrices.mT if tall else matrices).float()
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    wide = wide.bfloat16() if wide.is_cuda else wide
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.mT if tall else wide
