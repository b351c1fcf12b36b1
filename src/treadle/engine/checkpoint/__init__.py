"""Saving and resuming, what counts as a change, and the end of a run."""
