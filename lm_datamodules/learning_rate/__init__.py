"""The learning rate over a curriculum, as arithmetic. `lm_models` sets it, and `plan` shows it."""
