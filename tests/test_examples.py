"""The examples run as a user would run them, and what they print is true."""

import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.cuda_host.tools import require_module, require_program
from tests.environment import ROOT, TIMEOUT_SECONDS, run_python

EXAMPLES = ROOT / "examples"


def run(folder, name, *arguments, code=0):
    """What an example prints, when it is run from `folder`."""
    search_path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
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


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    """Run a simulation in this process, which is quicker, and check that it leaves a picture."""
    require_module("matplotlib", "matplotlib")
    require_module("tqdm", "tqdm")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def printed(name, *arguments, picture=True):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert not picture or (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return printed


def test_the_soft_beam_comes_to_lie_on_the_floor(simulate):
    printed = simulate("soft_beam", "--length", 26, "--steps", 13)
    assert number(r"sank by (\S+) in 13 steps", printed) > 0.15
    assert number(r"carries (\d+) nodes", printed) > 0
    assert abs(number(r"least gap is (\S+) m", printed)) < 1e-12
    assert number(r"residual was (\S+)\.", printed) < 1e-10


def test_the_beams_stiffness_is_the_derivative_of_its_force_in_any_orientation(monkeypatch, rng):
    monkeypatch.syspath_prepend(EXAMPLES)
    beam = runpy.run_path(str(EXAMPLES / "soft_beam.py"))["Beam"]((3, 2, 2))
    beam.position = Rotation.from_rotvec([0.3, 1.0, -2.0]).apply(beam.position)
    stiffness, force = beam._elasticity()
    np.testing.assert_allclose(force, 0, atol=1e-11)
    change = 1e-9 * rng.standard_normal(beam.position.shape)
    beam.position += change
    expected = -np.einsum("eij,ej->ei", stiffness, change[beam.tetrahedra].reshape(-1, 12))
    np.testing.assert_allclose(beam._elasticity()[1], expected, atol=1e-5 * abs(expected).max())


def test_gradient_descent_finds_the_beams_stiffness(simulate):
    require_module("jax", "jax")
    printed = simulate("fit_stiffness", "--cells", 2)
    found, true = np.array(re.findall(r"has (\d+) kPa; the truth is (\d+)", printed), float).T
    assert len(found) == 4
    np.testing.assert_allclose(found, true, rtol=0.1)
    assert number(r"to (\S+) mm", printed) < 0.3, "the noise is 0.2 mm"


def test_the_cloth_drapes_over_the_ball_and_its_contacts_change_at_most_steps(simulate):
    printed = simulate("cloth", "--size", 20, "--steps", 150)
    assert number(r"changed in (\d+) of 150", printed) > 75
    assert number(r"stretched by more than (\S+)%", printed) < 30
    assert 0 < number(r"(\S+) mm into the ball", printed) < 30


def test_the_cpp_engines_ropes_come_to_hang_as_hookes_law_says(simulate):
    require_program("c++")
    printed = simulate("cpp_engine", "--worlds", 9, picture=False)
    assert number(r"within (\S+) m", printed) < 1e-6


def test_the_cloths_benchmark_runs_and_its_two_routes_agree(simulate):
    printed = simulate("cloth_benchmark", "--size", 16, "--skip", 65, "--steps", 8, picture=False)
    changed = number(r"(\d+) timed steps changed", printed)
    assert number(r"(\d+) reused", printed) + number(r"(\d+) replaced", printed) == changed > 0
    assert all(row in printed for row in ("whole step", "solver alone", "COO route"))


def test_a_long_cloth_rollout_has_the_same_bits_on_any_number_of_threads():
    script = """
        import hashlib, sys
        from blocksolve.backends.cpu.runtime import threads

        sys.path.insert(0, "examples")
        from cloth import Cloth

        cloth, bits, patterns, shared_steps = Cloth(20), hashlib.sha256(), set(), set()
        lend = threads.lend
        threads.lend = lambda *arguments: shared_steps.add(step) or lend(*arguments)
        for step in range(500):
            patterns.add(cloth.step().tobytes())
            bits.update(cloth.velocity)
        print(bits.hexdigest(), len(patterns), len(shared_steps))
    """
    (one, patterns, unshared), (several, _, shared) = (
        run_python(script, BLOCKSOLVE_NUM_THREADS=count).split() for count in "13"
    )
    assert one == several
    assert int(patterns) > 250
    assert (unshared, shared) == ("0", "500"), "every step must be large enough for threads"


def test_the_puppets_accelerations_are_mujocos(simulate):
    require_module("mujoco", "mujoco")
    printed = simulate("mujoco_worlds", "--worlds", 20, "--steps", 30)
    assert number(r"accelerations is (\S+)\.", printed) < 1e-12


def test_the_chain_keeps_its_joints_and_its_energy(simulate):
    printed = simulate("chain", "--links", 5, "--steps", 500)
    assert "15 positive eigenvalues and 10 negative" in printed
    assert number(r"swung to x = (\S+) m", printed) < -1
    assert number(r"opened by more than (\S+) m", printed) <= 1e-12
    assert number(r"stayed within (\S+) of", printed) < 1e-4


def test_the_cavitys_factor_widens_and_its_flow_is_the_published_one(simulate):
    require_module("skfem", "scikit-fem")
    printed = simulate("cavity_flow", "--size", 16)
    assert "has assume_a='sym'" in printed
    kinds = re.findall(r" (\w+) +\S+ ms$", printed, re.MULTILINE)
    assert kinds == ["sym"] + ["gen"] * (len(kinds) - 1)
    assert 4 < len(kinds) <= 24, "Newton's method converges quadratically"
    assert number(r"residual was (\S+)\.", printed) <= 1e-10
    ours = [float(value) for value in re.findall(r" is (\S+); Botella", printed)]
    assert ours == pytest.approx([-0.388570, 0.376945, -0.527077], rel=0.03)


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
        ("cloth.py", "--size", 7, "must be 8 or more"),
        ("chain.py", "--output", "chain.txt", "must end in .png"),
        ("contact_newton.py", "--worlds", 0, "must be 1 or more"),
        ("own_cg_loop.py", "--size", 0, "size of 1 or more"),
        ("euler_flow.py", "--size", 1, "size of 2 or more"),
        ("euler_flow.py", "--output", "absent/plot.png", "no folder absent"),
    ],
)
def test_a_bad_option_is_refused_in_words(tmp_path, name, option, value, message):
    if name == "contact_newton.py":
        require_module("mujoco", "mujoco")
    assert message in run(tmp_path, name, option, value, code=2)
