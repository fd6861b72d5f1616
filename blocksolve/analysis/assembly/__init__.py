"""The tables by which matrices are summed."""
