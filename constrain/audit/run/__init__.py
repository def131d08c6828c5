"""Runs the cases: loading models, workers, and the saved progress."""
