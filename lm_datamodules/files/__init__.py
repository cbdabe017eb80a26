"""Bytes from anywhere: list, open, download, remember, write atomically, redact."""
