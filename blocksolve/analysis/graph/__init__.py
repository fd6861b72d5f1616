"""A pattern's graph, its connected blocks, and the elimination tree and cost of an order."""
