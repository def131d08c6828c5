"""Tools, and the calls that a model makes to them."""
