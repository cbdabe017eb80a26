"""The configs that runs have saved, which hold every setting of their release."""

import warnings
from typing import Any

from lm_datamodules.errors import LMDataWarning


def upgrade_config(config: Any) -> Any:
    """In place. Up to 0.1.0 `order_version` was a setting. Now only a checkpoint decides that."""
    if isinstance(config, list):
        for item in config:
            upgrade_config(item)
    elif isinstance(config, dict):
        is_saved = "pin_memory" in config and "num_workers" in config and "bos_token" in config
        if is_saved and config.pop("order_version", None) == 1:
            warnings.warn(
                "`order_version: 1` is no longer a setting. Only a resume keeps that order.",
                LMDataWarning,
                stacklevel=1,
            )
        upgrade_config(list(config.values()))
    return config
