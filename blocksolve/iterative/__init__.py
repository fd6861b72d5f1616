"""Krylov solvers and their preconditioners."""
