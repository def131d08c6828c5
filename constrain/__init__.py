"""Constrained generation that you can audit."""
