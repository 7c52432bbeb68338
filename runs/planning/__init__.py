"""From an Experiment and a Request to the Config of each run, and the checks before training."""
