"""The seam to CuPy: devices, streams, and compiling and checking a launch."""
