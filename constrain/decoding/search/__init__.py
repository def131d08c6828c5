"""Whole answers: a best-first search and a particle sampler, over a tree of the model's continuations."""
