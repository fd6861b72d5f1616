"""From the caller's storage to the triangles and rows that the rest of the analysis reads."""
