"""`plan --leaks`: held-out text that the training text quotes or nearly copies.

ngrams  hashes of word n-grams, computed from tokens
search  one scan of the training text for the held-out text's n-grams
result  what was found, as dataclasses and text
"""
