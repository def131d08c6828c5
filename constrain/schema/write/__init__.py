"""From sets of values to the grammar tree."""
