"""The functions that build grammars, such as `gen`, `select` and `json`."""
