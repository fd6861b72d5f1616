"""What every layer needs of the process: the compiler and its cache, locks, and memory."""
