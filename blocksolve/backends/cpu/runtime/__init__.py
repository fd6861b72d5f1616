"""How kernels get their arguments and their threads."""
