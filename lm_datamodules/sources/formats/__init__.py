"""From a file's bytes to its records: `parser` tells the format, and each has a module of its own."""
