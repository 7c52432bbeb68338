"""Training the runs that have no record: jobs, workers, devices and CUDA graphs."""
