"""All that a GPU is needed for, in one command: `python -m bench.gpu`.

The command itself never touches the GPU. Each stage is a process of its own, so a hang or a sticky
CUDA error costs only that stage.
"""
