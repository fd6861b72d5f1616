"""The `blocksolve` command: a thin adapter over the public interface."""
