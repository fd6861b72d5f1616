"""Pattern in, index tables out. Analysis runs on the host and never sees values.

Its kernels are serial: each owns all that it writes, and its caller allocates that.
"""
