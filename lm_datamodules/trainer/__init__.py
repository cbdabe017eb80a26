"""All that knows a Trainer: the position, history and generators that ride in checkpoints, and the ranks."""
