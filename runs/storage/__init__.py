"""The files of a run: its record, weights and checkpoint, and the hash of the source behind it."""
