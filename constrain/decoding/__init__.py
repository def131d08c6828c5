"""Logits and masks to tokens."""
