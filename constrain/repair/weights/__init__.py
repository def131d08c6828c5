"""New weights from the reference's runs: rounding, the checkpoint and the adapter. This part needs torch."""
