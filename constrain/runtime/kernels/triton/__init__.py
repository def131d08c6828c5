"""The runtime's kernels on a GPU, in Triton. Only a model on a GPU causes these modules to be imported.

No tile, order of summation or compiler option depends on the number of rows. Triton is also kept from
specializing on it, so a batch of any size runs the very same binaries.
"""
