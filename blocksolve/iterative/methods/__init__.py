"""The Krylov methods, one to a file."""
