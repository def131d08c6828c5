"""Models of Hugging Face transformers. Importing this package imports torch."""

from constrain.backends.transformers.backend import TransformersBackend

__all__ = ["TransformersBackend"]
