"""Pattern in, index tables out. Analysis runs on the host and never sees values."""
