"""AdamW and Muon, which decay matrices but not norms, and whose settings a checkpoint doesn't override."""

from typing import Any

import torch
from torch import nn

from lm_datamodules.errors import ConfigError

from .muon import Muon

_FROM_THE_CONFIG = ("betas", "weight_decay", "fused", "foreach")
_MUON_MOMENTUM = 0.9


def adamw(
    model: nn.Module, *, learning_rate: float, betas: tuple[float, float], weight_decay: float, fused: bool
) -> torch.optim.Optimizer:
    parameters = dict(model.named_parameters())
    if weight_decay and any(name.endswith("_flat_param") for name in parameters):
        raise ConfigError(
            "FSDP has joined the norms with the matrices, which are decayed. Set use_orig_params=True."
        )
    # FSDP flattens every parameter, so a matrix is also known by its layer.
    weights = {id(each.weight) for each in model.modules() if isinstance(each, nn.Linear | nn.Embedding)}
    decayed = [each for each in parameters.values() if each.dim() > 1 or id(each) in weights]
    others = [each for each in parameters.values() if each.dim() <= 1 and id(each) not in weights]
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(
        groups,
        lr=learning_rate,
        betas=betas,
        weight_decay=weight_decay,
        fused=fused or None,  # False would turn `foreach` off as well.
    )
    optimizer.register_load_state_dict_pre_hook(_keep_settings)
    return optimizer


def muon(
    model: nn.Module,
    *,
    learning_rate: float,
    muon_lr_factor: float,
    betas: tuple[float, float],
    weight_decay: float,
    fused: bool,
) -> torch.optim.Optimizer:
    """Muon on the matrices of the GPT's blocks, and AdamW on its embedding, head and norms."""
    groups: dict[str, dict[str, Any]] = {
        "tables": {},
        "norms": {"weight_decay": 0.0},
        "attention_in": {"lr": learning_rate * muon_lr_factor, "stacked": 3},  # Queries, keys and values.
        "matrices": {"lr": learning_rate * muon_lr_factor, "stacked": 1},
    }
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and "blocks" in name.split("."):
            kind = "attention_in" if name.endswith("attention_in.weight") else "matrices"
        else:
            kind = "tables" if weight.dim() > 1 else "norms"
        groups[kind].setdefault("params", []).append(weight)
    optimizer = Muon(
        [group for group in groups.values() if "params" in group],
        lr=learning_rate,
        betas=betas,
        weight_decay=weight_decay,
        momentum=_MUON_MOMENTUM,
        fused=fused or None,
    )
    optimizer.register_load_state_dict_pre_hook(_keep_settings)
    return optimizer


def _keep_settings(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """Before the state is loaded, since `fused` decides on which device the step counts go."""
    pairs = zip(state["param_groups"], optimizer.param_groups, strict=True)
    groups = [saved | {key: own[key] for key in _FROM_THE_CONFIG} for saved, own in pairs]
    return state | {"param_groups": groups}
