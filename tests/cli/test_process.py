"""The command as a process: its terminal, its pipes and its signals."""

import configparser
import io
import os
import pkgutil
import signal
import subprocess
import sys

import numba
import numpy as np
import pytest

from blocksolve.cli import main, progress
from tests.environment import ROOT, TIMEOUT_SECONDS

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes and signals")


def start(line, **options):
    command = [sys.executable, "-m", "blocksolve", *line.split()]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, **options)


def test_the_console_script_is_the_modules_entry_point():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    name, target = setup["options.entry_points"]["console_scripts"].split("=")
    assert (name.strip(), pkgutil.resolve_name(target.strip())) == ("blocksolve", main.run)


@posix
def test_a_closed_pipe_ends_the_command_in_silence_after_x_is_written(system):
    reader, writer = os.pipe()
    os.close(reader)
    process = start("solve A.mtx -o x.npy", stdout=writer)
    os.close(writer)
    assert process.communicate(timeout=TIMEOUT_SECONDS)[1] == b""
    assert process.returncode == 141
    assert os.path.exists("x.npy")


@posix
def test_ctrl_c_ends_the_command_in_silence(system):
    os.mkfifo("pipe")
    process = start("info pipe", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    with open("pipe", "wb"):  # returns once the command is reading
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=TIMEOUT_SECONDS)[1] == b""
    assert process.returncode == -signal.SIGINT


@posix
def test_x_has_the_standard_output_to_itself(system, capfd):
    assert main.main(["solve", "A.mtx", "b.txt", "-o", "/dev/stdout"]) == 0
    out, err = capfd.readouterr()
    np.testing.assert_allclose(np.loadtxt(io.StringIO(out)), np.linalg.solve(*system))
    assert "residual" in err


@posix
def test_x_follows_what_a_redirected_stream_holds(system, capfd):
    os.write(2, b"# earlier\n")
    assert main.main(["solve", "A.mtx", "-o", "/dev/stderr"]) == 0
    first, *x = capfd.readouterr().err.splitlines()
    assert (first, len(x)) == ("# earlier", 30)


@posix
def test_npy_goes_through_a_pipe(system, command):
    os.mkfifo("x.npy")
    with open(os.open("x.npy", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert command("solve A.mtx b.txt -o x.npy").status == 0
        np.testing.assert_allclose(np.load(io.BytesIO(pipe.read())), np.linalg.solve(*system))


def test_a_closed_standard_error_leaves_the_json_valid(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None)
        assert "No such file" in command("solve missing.mtx --json").report["error"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_shows_a_compilation_and_is_left_clean():
    shown = progress.Progress(terminal := Terminal())
    with shown.phase("factor"):
        numba.njit(lambda: 1)()
    phase, compiling, blank = filter(None, terminal.getvalue().split("\r"))
    assert (phase, blank) == ("factor", " " * len(compiling))
    assert compiling.startswith("factor  compiling kernels")
    assert shown.seconds["compile"] > 0


def test_only_a_terminal_gets_progress_and_it_changes_no_result(command, monkeypatch):
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)
    plain = command(line := "solve A.mtx b.txt --method cg --json")
    assert plain.err == ""
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal := Terminal())
        assert command(line).report["residual"] == plain.report["residual"]
    assert "solve  iteration 2" in terminal.getvalue()
