"""Benchmarks beside the peers: `python -m bench` on the CPU, `python -m bench.gpu` on a GPU."""
