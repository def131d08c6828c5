"""Runs transformers' own forward pass, with the hooks of `exact(model)` if asked."""
