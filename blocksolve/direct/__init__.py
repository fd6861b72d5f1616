"""Direct solves: plans, the shape cache, and factors."""
