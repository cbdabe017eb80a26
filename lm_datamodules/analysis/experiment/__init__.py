"""What `compare` knows of a fair experiment.

served    what a run trains on, as planned or as recorded
controls  the same tokens in another order, as a config
fairness  where two runs differ in more than that
verdict   paired differences over seeds
"""
