"""Output files: checked before the work starts, and replaced whole or not at all."""

import contextlib
import errno
import importlib.util
import io
import os
import re
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

PICTURE_SUFFIXES = ".png", ".svg", ".pdf"
# Text under such a name would only mislead the next program.
_NOT_TEXT = ".npz", ".mat", ".gz", ".bz2", ".xz", ".zip", ".h5", ".json", ".xlsx", *PICTURE_SUFFIXES


def check_solution_path(path: str, inputs: Sequence[str | None]) -> None:
    if path == "-":
        raise ValueError("-: for the standard output, pass -o /dev/stdout")
    if suffix(path) in _NOT_TEXT:
        raise ValueError(f"{path}: x cannot be written as {suffix(path)}; use .npy, .mtx or .txt")
    _check_writable(path, inputs)


def check_picture_path(path: str, inputs: Sequence[str | None]) -> None:
    if suffix(path) not in PICTURE_SUFFIXES:
        raise ValueError(f"{path}: a picture's name must end in {', '.join(PICTURE_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib; run `pip install matplotlib`")
    _check_writable(path, inputs)


def suffix(path: str) -> str:
    return Path(path).suffix.lower()


def descriptor(path: str) -> int | None:
    """The open file of this process that `path` names, if it names one."""
    numbered = re.fullmatch(r"/(dev|proc/self)/fd/(\d{1,9})", path)
    return int(numbered[2]) if numbered else {"/dev/stdout": 1, "/dev/stderr": 2}.get(path)


def write_solution(path: str, x: np.ndarray) -> None:
    """Write `x` in the format that the name asks for, with every digit."""
    with replacing(path) as file:
        if suffix(path) == ".npy":
            np.save(content := io.BytesIO(), x)  # NumPy cannot write to a pipe
            file.write(content.getbuffer())
        elif suffix(path) == ".mtx":
            columns = 1 if x.ndim == 1 else x.shape[1]
            file.write(f"%%MatrixMarket matrix array real general\n{len(x)} {columns}\n".encode())
            np.savetxt(file, x.ravel(order="F"), "%.16e")
        else:
            np.savetxt(file, x, "%.16e", {".csv": ",", ".tsv": "\t"}.get(suffix(path), " "))


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, or of what it links to, once it is complete."""
    try:
        if _is_stream(path):
            # Opened again by name, a redirected stream would have a position of its own.
            number = descriptor(path)
            with open(path if number is None else os.dup(number), "wb") as file:
                yield file
            return
        target = Path(path).resolve()
        with _interruptible(), tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            with open(draft, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), path) from error


def _is_stream(path: str) -> bool:
    """A device or a pipe is written to, and never replaced."""
    return descriptor(path) is not None or (os.path.exists(path) and not os.path.isfile(path))


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Where Ctrl-C would end the process at once, let it raise, so that a draft is removed."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _check_writable(path: str, inputs: Sequence[str | None]) -> None:
    target = Path(os.path.realpath(path))
    if target.is_dir() or path.endswith(os.sep):
        raise ValueError(f"{path}: this names a folder, and not a file")
    if _is_stream(path):
        return
    if not target.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {target.parent}")
    if not all(os.access(place, os.W_OK) for place in (target.parent, target) if place.exists()):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)
    for name in filter(None, inputs):
        if target.exists() and os.path.exists(name) and target.samefile(name):
            raise ValueError(
                f"{path}: this is also an input, which would be lost; use another name"
            )
