"""What training leaves out of a corpus: held-out text, and copies. Each result is a view of its store.

clean   the rule for a whole curriculum, in a new run and at a resume
leaks   the cached result of comparing one corpus with the held-out sets
exact   equal documents, by the hashes in the stores' indexes
near    edited copies and quoted passages, by the word runs that `ngrams` hashes
copies  `dedup`
"""
