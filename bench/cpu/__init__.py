"""The CPU suite. `python -m bench` runs it under pytest, in one process for each thread count."""
