"""Look at a curriculum before, during and after its run. Each command has a package.

Nothing is imported here, so that `report` works without loading torch.
"""
