"""The kernels of a factor."""
