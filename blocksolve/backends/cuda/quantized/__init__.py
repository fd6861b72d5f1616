"""Quantizing, and the product with a quantized matrix."""
