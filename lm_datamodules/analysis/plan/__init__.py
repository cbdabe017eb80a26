"""`plan`: what a config will train on. Start with `build.py`.

build    the plan's epochs and stages
run      the `Run` that a Trainer would make, new or from a checkpoint
corpora  the tokens taken from each corpus
repeats  how many of those come twice
order    the bins of `order_by`
overlap  held-out documents that are also in the training text
rates    the learning rates
result   the plan as dataclasses, text and JSON
"""
