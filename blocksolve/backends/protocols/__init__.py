"""What each back end implements. These docstrings are the contract of its kernels."""
