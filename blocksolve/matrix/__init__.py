"""Sparse matrices, and the checking of all input."""
