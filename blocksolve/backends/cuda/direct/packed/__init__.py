"""Dense blocks and trees, several to a thread block."""
