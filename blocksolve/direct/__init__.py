"""Direct solves: `api.py` is the way in, `factor.py` the public objects, `kinds/` the methods."""
