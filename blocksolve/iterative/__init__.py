"""Krylov solvers.

A solve goes from `api` to `solver`, which checks it and reads `A` and `M` as `operators`, and on to
`driver`, which runs the main loop. What that loop runs is one of `methods` under `control`, as
`trace` has recorded it.
"""
