"""Which text fills which row, as arithmetic on NumPy arrays. Nothing here reads a token."""
