"""Ctrl-C ends the command at once and in silence. A program that imports us keeps its handler.

Python would see the signal only once a kernel returns, lose it inside LLVM's callbacks, and print a
traceback while Numba is imported. The package is imported before any module of the command, so it
imports this one first.
"""

import os
import signal
import sys


def end_process_at_once() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _is_command() -> bool:
    """While `python -m` looks for its module, the first argument is "-m"."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m" and len(sys.orig_argv) > len(sys.argv):
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "blocksolve"
    return os.path.basename(program) in ("blocksolve", "blocksolve.exe")


if _is_command():
    end_process_at_once()
