"""Dense blocks and trees, one in each vector lane."""
