"""Checks one run of the decode loop against a scorer of its own, and names the cause of each disagreement."""
