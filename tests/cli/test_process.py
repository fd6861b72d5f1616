"""The command as a process: its terminal, its pipes and its signals."""

import configparser
import io
import os
import pkgutil
import signal
import subprocess
import sys
import threading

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
@pytest.mark.parametrize(
    ("line", "is_command"),
    [("-m blocksolve devices", True), ("bin/blocksolve", True), ("-m engine blocksolve", False)],
)
def test_ctrl_c_during_the_import_is_silent_in_the_command_alone(line, is_command, tmp_path):
    (tmp_path / "numpy.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    for script in "bin/blocksolve", "engine/__init__.py":
        (tmp_path / script).parent.mkdir()
        (tmp_path / script).write_text("from blocksolve.cli.main import run")
    done = subprocess.run(
        [sys.executable, *line.split()],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert done.returncode == -signal.SIGINT
    assert done.stderr == b"" if is_command else b"KeyboardInterrupt" in done.stderr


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
    def __init__(self, awaited):
        super().__init__()
        self.awaited, self.seen = awaited, threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if self.awaited in text:
            self.seen.set()
        return super().write(text)


def test_a_terminal_shows_a_compilation_and_is_left_clean(monkeypatch):
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0.001)
    terminal = Terminal("compiling kernels")

    def slow():
        """Numba types a call of this while it compiles, so the compilation waits to be shown."""

    @numba.extending.overload(slow)
    def _():
        terminal.seen.wait(TIMEOUT_SECONDS)
        return lambda: None

    with progress.Progress(terminal) as shown, shown.phase("factor"):
        numba.njit(lambda: slow())()
    *lines, blank, end = terminal.getvalue().split("\r")
    assert any("factor" in line and "compiling kernels" in line for line in lines)
    assert (blank, end) == (" " * len(lines[-1].rstrip()), "")
    assert shown.seconds["compile"] > 0


def test_only_a_terminal_gets_progress_and_it_changes_no_result(command, monkeypatch):
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0.001)
    plain = command(line := "solve A.mtx b.txt --method cg --json")
    assert plain.err == ""
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", Terminal(""))
        assert command(line).report["residual"] == plain.report["residual"]
