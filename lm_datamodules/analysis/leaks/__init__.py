"""`plan --leaks`: held-out text that the training text quotes or nearly copies.

search  what `cleaning/near.py` finds, for each set and corpus
result  that, as dataclasses and text
"""
