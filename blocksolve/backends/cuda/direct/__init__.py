"""The kernels of a factor. Each launcher is beside its CUDA source."""
