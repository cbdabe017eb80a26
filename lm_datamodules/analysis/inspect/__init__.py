"""`inspect`: the text of one optimizer step. `build.py` reads it, and `result.py` formats it."""
