"""The immutable `lm` value, and what adding to it does."""
