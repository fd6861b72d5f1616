"""Approximate inverses, for the Krylov solvers and for those of other libraries."""
