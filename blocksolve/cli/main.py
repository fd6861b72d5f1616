"""Runs a command, prints its report, and turns each failure into one line and an exit status."""

import json
import math
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn, TextIO

import numpy as np
import scipy.linalg

import blocksolve as bs
from blocksolve.cli import devices, info, solve
from blocksolve.cli.arguments import direct_flags, parse
from blocksolve.cli.output import descriptor
from blocksolve.cli.progress import Progress

COMMANDS = {"solve": solve, "info": info, "devices": devices}
FAILED = 1
# As a shell reports a death by SIGINT and by SIGPIPE.
INTERRUPTED, PIPE_CLOSED = 130, 141

# What bad input or a missing package raises. Anything else is a fault of ours, with a traceback.
_EXPECTED = ValueError, TypeError, MemoryError, OSError, ImportError, bs.DeviceError
# The library's advice names its arguments, and the command's must name its flags.
_KEYWORD = re.compile(r"""\b(uplo|ordering|assume_a|device)=['"]([\w:]+)['"]""")
# What follows from advice must be a valid command, so some of it depends on the method.
_ADVICE = {
    "--ordering auto, float32 or a smaller batch": "--ordering auto, or an iterative --method",
    "float32, or fewer worlds or columns at once": "fewer --columns at once",
    "a smaller batch or restart": "fewer --columns at once, or for gmres a smaller --restart",
    "use gmres or bicgstab": "use --method gmres or bicgstab",
    "Try bs.factor or bs.ilu0": "Try --method gmres with --precond ilu0",
    "of null_space": "of --null-space",
    # These have no flag.
    r"refine=(\d+) steps": r"\1 steps of refinement",
    "; if the matrix is only ill-conditioned, try a larger refine": "",
}
_NOT_SYMMETRIC = "factor it with --assume-a gen, or use gmres with an ilu0 preconditioner"
_SINGULAR_BLOCK = re.compile(r"([Tt]ry) (a larger blocksize|larger blocks)(, or ilu0)?")


def run() -> NoReturn:
    """The entry point of the process."""
    # Python would see Ctrl-C only once a kernel returns, and lose it inside LLVM's callbacks.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    for stream in sys.stdout, sys.stderr:
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(main())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    try:
        try:
            return _run_command(parse(argv))
        finally:
            print(end="", flush=True)
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:  # of printing; Python would try again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return PIPE_CLOSED
        _complain("error", f"cannot print the report: {error.strerror}")
        return FAILED


def _run_command(arguments: Any) -> int:
    command = COMMANDS[arguments.command]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", scipy.linalg.LinAlgWarning)
        try:
            report = command.run(arguments, Progress(sys.stderr))
        except BrokenPipeError:
            raise
        except _EXPECTED as error:
            report, text = {"error": _explain(error, arguments)}, ""
        else:
            text = command.describe(report)
    report["warnings"] = _distinct(caught, arguments)
    report.setdefault("error", None)

    if arguments.json:
        text = json.dumps(_as_json(report), indent=2, allow_nan=False)
    x_is_printed = descriptor(getattr(arguments, "output", None) or "") == 1
    if text:
        _print(text, sys.stderr if x_is_printed else sys.stdout)
    for warning in report["warnings"]:
        _complain("warning", warning)
    if report["error"]:
        _complain("error", report["error"])
    return FAILED if report["error"] else 0


def _distinct(caught: list[warnings.WarningMessage], arguments: Any) -> list[str]:
    """Each warning once. The factor and then the solve may both find the matrix singular."""
    messages: dict[object, str] = {}
    for warning in caught:
        message = _in_flags(warning.message, arguments)
        is_singular = warning.category is scipy.linalg.LinAlgWarning
        messages.setdefault(is_singular or message, message)
    return list(messages.values())


def _explain(error: Exception, arguments: Any) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return _one_line(f"{error.filename}: {error.strerror}")
    message = _in_flags(error, arguments)
    if isinstance(error, np.linalg.LinAlgError | bs.NotSymmetricError | bs.NonFiniteError):
        message = f"{arguments.matrix}: {message}"
    return message or type(error).__name__


def _in_flags(advice: object, arguments: Any) -> str:
    message = _KEYWORD.sub(lambda m: f"--{m[1].replace('_', '-')} {m[2]}", _one_line(advice))
    for library, command in _ADVICE.items():
        message = re.sub(library, command, message)
    if getattr(arguments, "method", "direct") == "direct":
        return message.replace(_NOT_SYMMETRIC, "pass --assume-a gen")
    direct = direct_flags(arguments)
    message = message.replace(_NOT_SYMMETRIC, f"use --method gmres, or {direct}")
    return _SINGULAR_BLOCK.sub(rf"\1 {direct}", message)


def _one_line(message: object) -> str:
    return " ".join(str(message).splitlines())


def _complain(kind: str, message: str) -> None:
    _print(f"blocksolve: {kind}: {message}", sys.stderr)


def _print(text: str, stream: TextIO | None) -> None:
    if stream is not None:  # a closed one, for which `print` would take the standard output
        print(text, file=stream, flush=True)


def _as_json(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
