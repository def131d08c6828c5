"""The language: grammar values, the verbs that build them, and the immutable `lm` that runs them."""
