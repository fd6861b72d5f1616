"""The symbolic factorization, and the tables that each family of kernels follows."""
