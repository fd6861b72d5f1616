"""Sums of blocks, and JᵀDJ."""
