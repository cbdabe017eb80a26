"""`compare`: run a config against its controls over several seeds, and say whether it helped.

experiment  `compare` itself, from the arms to the verdict
arms        the configs to run, and their plans
served      what a run trains on, as planned or as recorded
controls    the same tokens in another order, as a config
fairness    where two runs differ in more than that order
trials      one arm at one seed: its folder, its config file and its state
training    the training processes, and their progress
verdict     paired differences over seeds

Nothing is imported here, so that `report` can read a verdict without loading torch.
"""
