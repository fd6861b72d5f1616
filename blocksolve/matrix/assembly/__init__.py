"""Matrices as sums: of elements, of other matrices, and of contacts."""
