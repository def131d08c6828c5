"""Adapters for other engines."""
