"""What Numba lacks, written in LLVM: explicit vectors, spans and atomics."""
