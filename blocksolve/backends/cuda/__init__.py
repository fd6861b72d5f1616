"""The CUDA back end: kernels in CUDA C++, compiled and launched through CuPy."""
