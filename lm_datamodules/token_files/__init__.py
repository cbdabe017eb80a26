"""Other tools' token files: a module for each format reads and writes it, and `stream` joins files."""
