"""What `blocksolve.torch` and `blocksolve.jax` stand on. Nothing here imports either library."""
