"""The command when the system refuses: a full disk, a closed pipe, a locked folder, a lost GPU."""

import errno
import os
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from blocksolve.cli import devices, main

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and /dev/fd")


@linux
def test_a_report_that_cannot_be_printed_is_an_error(command, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        outcome = command("info A.mtx")
    assert outcome.failed_with("cannot print the report", os.strerror(errno.ENOSPC))


@linux
def test_a_closed_pipe_for_x_ends_the_command_in_silence(command, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        outcome = command(f"solve A.mtx -o /dev/fd/{writer}")
    assert (outcome.status, outcome.err) == (main.PIPE_CLOSED, "")


def test_an_output_that_may_not_be_written_is_refused_and_kept(command, monkeypatch):
    Path("x.txt").write_text("old")
    # Permissions themselves would not do, since root ignores them.
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "x.txt")
    assert command("solve A.mtx -o x.txt").failed_with(f"x.txt: {os.strerror(errno.EACCES)}")
    assert Path("x.txt").read_text() == "old"


def test_a_gpu_that_cannot_be_opened_is_listed_with_the_reason(command, monkeypatch):
    monkeypatch.setattr(devices, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "open_device", Mock(side_effect=RuntimeError("it is\n busy")))
    _, gpu = command("devices --json").report["devices"]
    assert gpu == {"name": "cuda:0", "available": False, "reason": "it is busy"}
