"""GGUF files, run by llama-cpp-python. That package is imported when a model is loaded."""

from constrain.backends.llamacpp.backend import LlamaCppBackend

__all__ = ["LlamaCppBackend"]
