"""The kernels of the runtime's model: their interface, and the sets for a CPU and a GPU."""
