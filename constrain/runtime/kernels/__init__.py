"""The kernels that the runtime's model is written against: their interface, and the set for the CPU."""
