"""All that a GPU is needed for, in one command: `python -m bench.gpu`.

The command itself never touches the GPU. Its workers do, so a hang or a sticky CUDA error costs
only one job.
"""
