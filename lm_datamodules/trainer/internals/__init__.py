"""Every use of Lightning's private state. tests/trainer and tests/cli/test_saving.py guard all of it."""
