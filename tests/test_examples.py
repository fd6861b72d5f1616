"""The examples run as a user would run them, and what they print is true."""

import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

from tests.cuda_host.tools import require_module
from tests.environment import ROOT, TIMEOUT_SECONDS

EXAMPLES = ROOT / "examples"


def run(folder, name, *arguments, code=0):
    """What an example prints, when it is run from `folder`. Modules there hide installed ones."""
    search_path = [str(folder), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def number(pattern, printed):
    return float(re.search(pattern, printed)[1])


def test_the_soft_beam_sags_and_its_steps_are_solved(tmp_path):
    printed = run(tmp_path, "soft_beam.py", "--length", 12, "--steps", 5)
    assert number(r"sank by (\S+) in 5 steps", printed) > 0
    assert number(r"residual was (\S+)\.", printed) < 1e-10


def test_both_cg_loops_converge_alike_and_soonest_with_the_stale_factor(tmp_path):
    printed = run(tmp_path, "own_cg_loop.py", "--size", 20)
    rows = re.findall(r"^(\S.*?) +(own|scipy) +(\d+) +(\S+)$", printed, re.MULTILINE)
    assert len(rows) == 6
    assert all(float(residual) <= 1e-8 for *_, residual in rows)
    own, scipy = (
        {name: int(count) for name, loop, count, _ in rows if loop == which}
        for which in ("own", "scipy")
    )
    assert own == pytest.approx(scipy, abs=1)
    assert 1 < own["stale factor"] < own["ilu0"] < own["jacobi"]


def test_the_flow_step_is_as_accurate_in_int8_and_is_plotted(tmp_path):
    require_module("matplotlib", "matplotlib")
    printed = run(tmp_path, "euler_flow.py", "--size", 8, "--output", "histories.png")
    exact, small = (
        [float(cell.replace(",", "")) for cell in line.split()[1:]]
        for line in printed.splitlines()
        if line.startswith(("float64", "int8"))
    )
    assert small[0] < 0.35 * exact[0]
    assert small[1] <= 1.3 * exact[1]
    assert max(small[2], exact[2]) <= 1e-10
    assert number(r" to (\S+)\.\n", printed) < 0.5 * number(r"residual from (\S+)", printed)
    assert "The plot is in histories.png." in printed
    assert (tmp_path / "histories.png").read_bytes().startswith(b"\x89PNG")


def test_without_matplotlib_the_flow_is_solved_and_one_line_says_what_to_install(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['matplotlib'] = None\n")
    printed = run(tmp_path, "euler_flow.py", "--size", 3)
    assert "\nint8 " in printed
    assert printed.splitlines()[-1].endswith("pip install matplotlib")
    assert not list(tmp_path.glob("*.png"))


def test_the_flow_matrix_is_the_derivative_of_its_residual(rng):
    """In the uniform stream neighbours are equal, so freezing the wave speeds loses nothing."""
    flow = runpy.run_path(str(EXAMPLES / "euler_flow.py"))
    state, change = flow["gas"](np.zeros(27)), rng.standard_normal((27, 5))
    outflow, J = flow["linearize"](state, 3)
    ahead, behind = (flow["linearize"](state + step * change, 3)[0] for step in (1e-7, -1e-7))
    inverse_step = (flow["STREAM"] + 1).sum() / flow["CFL"]  # the speed of sound is 1
    expected = (ahead - behind) / 2e-7 + inverse_step * change.ravel()
    np.testing.assert_allclose(outflow, 0, atol=1e-14)
    np.testing.assert_allclose(J @ change.ravel(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "option", "value", "message"),
    [
        ("soft_beam.py", "--length", 1, "length of 2 or more"),
        ("own_cg_loop.py", "--size", 0, "size of 1 or more"),
        ("euler_flow.py", "--size", 1, "size of 2 or more"),
        ("euler_flow.py", "--output", "absent/plot.png", "no folder absent"),
    ],
)
def test_a_bad_option_is_refused_in_words(tmp_path, name, option, value, message):
    assert message in run(tmp_path, name, option, value, code=2)
