"""JSON Schema, compiled to the grammar tree."""
