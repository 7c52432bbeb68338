"""From a user's .npz file or image directory to a Dataset."""

from runs.own_data.datasets import read_data, read_together
