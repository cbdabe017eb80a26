"""From rows to tensors, with no Trainer in sight: windows, one gather, loaders, and the run as planned."""
