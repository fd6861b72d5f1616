"""`blocksolve solve`: its answers, its report, and what a failure leaves behind."""

import errno
import os
import re
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import scipy.io

from bench.solids import box, stiffness


def test_a_direct_solve_reports_its_true_residual_and_phases(command, system):
    A, b = system
    outcome = command("solve A.mtx --ordering rcm b.txt -o x.npy --json")
    report, x = outcome.report, np.load("x.npy")
    assert (outcome.status, outcome.err, report["error"]) == (0, "", None)
    np.testing.assert_allclose(x, np.linalg.solve(A, b), atol=1e-14)
    assert report["residual"] < 1e-15
    assert (report["ordering"], report["factor_nnz"], report["output"]) == ("rcm", 59, "x.npy")
    assert {"read", "analyze", "factor", "solve", "write", "compile"} <= set(report["seconds"])


@pytest.mark.parametrize(
    "flags",
    ["cg --precond jacobi --storage int8", "bicgstab --precond sgs", "minres", "gmres --restart 5"],
)
def test_an_iterative_solve_meets_its_tolerance(flags, command, system):
    A, b = system
    report = command(f"solve A.mtx b.txt -o x.npy --json --rtol 1e-4 --method {flags}").report
    residual = np.linalg.norm(b - A @ np.load("x.npy")) / np.linalg.norm(b)
    assert report["residual"] == pytest.approx(residual, abs=1e-15)
    assert report["converged"]
    assert residual <= 1e-4
    assert (report["exact_iterations"] < report["iterations"]) == ("int8" in flags)


def test_multigrid_solves_a_free_body_from_its_coordinates_and_null_space(command):
    points, cells = box(12, 3, 3)
    A, b = stiffness(points, cells, 1.0), np.sin(np.arange(points.size))
    moves = [np.broadcast_to(axis, points.shape) for axis in np.eye(3)]
    modes = np.reshape(moves + [np.cross(axis, points) for axis in np.eye(3)], (6, -1)).T
    scipy.io.mmwrite("K.mtx", A)
    np.save("f.npy", b)
    np.savetxt("modes.txt", modes)
    numbered = np.column_stack([1 + np.arange(len(points)), points])
    np.savetxt("nodes.csv", numbered, "%g", ",", header="node,x,y,z", comments="")
    line = "solve K.mtx f.npy --method cg --precond amg --null-space modes.txt --coordinates"
    report = command(f"{line} nodes.csv -o x.npy --json").report
    expected = np.linalg.pinv(A.toarray(), 1e-10) @ b
    np.testing.assert_allclose(np.load("x.npy"), expected, atol=1e-6 * abs(expected).max())
    assert report["iterations"] < 25
    assert report["residual"] <= 1e-8
    assert report["null_part"] == pytest.approx(
        np.linalg.norm(b - A @ expected) / np.linalg.norm(b)
    )
    np.savetxt("gaps.txt", numbered * [2, 1, 1, 1])
    np.savetxt("zyx.csv", points[:, ::-1], "%g", ";", header="Z (m);Y (m);X (m)", comments="")
    for name in "gaps.txt", "zyx.csv":
        assert command(f"{line} {name} --json").report["residual"] == report["residual"]
    np.savetxt("few.txt", points[1:])
    assert command(f"{line} few.txt").failed_with("few.txt", "207 × 3", "624 rows")
    resting = command(f"{line.replace('f.npy', '')} nodes.csv -o x.npy")
    assert (resting.status, "all of b lies" in resting.err, np.load("x.npy").any()) == (
        0,
        True,
        False,
    )
    assert command(f"{line} nodes.csv -o nodes.csv").failed_with("nodes.csv")


def test_a_null_space_is_checked_and_only_a_two_sided_one_changes_b(command):
    assert command("solve A.mtx --method cg --null-space constant").failed_with("of --null-space")
    assert command("solve A.mtx --method cg --coordinates b.txt").status == 2
    rates = np.array([[2.0, -1, -1], [-3, 4, -1], [0, -5, 5]])
    np.save("R.npy", rates)
    np.save("b.npy", rates @ [1.0, 2, -3])
    report = command(
        "solve R.npy b.npy --method gmres --null-space constant -o x.npy --json"
    ).report
    assert report["null_part"] == 0
    np.testing.assert_allclose(np.load("x.npy"), [1, 2, -3])


def test_the_device_is_the_one_asked_for(command, system, cuda_target):
    for method in "direct", "cg --precond jacobi":
        report = command(f"solve A.mtx b.txt --json --device cuda --method {method}").report
        assert (report["device"], report["error"]) == ("cuda:0", None)
        assert report["residual"] <= 1e-8


def test_each_output_format_keeps_every_bit_of_several_columns(command, system):
    A, b = system
    np.save("B.npy", B := np.column_stack([b, 0 * b, 1e-200 * b]))
    for name in "x.npy", "x.mtx", "x.csv", "x":
        assert "3 right-hand sides" in command(f"solve A.mtx B.npy -o {name}").out
    x = np.load("x.npy")
    np.testing.assert_allclose(A @ x, B, rtol=1e-12, atol=1e-15)
    for other in scipy.io.mmread("x.mtx"), np.loadtxt("x.csv", delimiter=","), np.loadtxt("x"):
        np.testing.assert_array_equal(other, x)


def test_one_triangle_needs_uplo_and_b_defaults_to_ones(command, system):
    np.save("U.npy", np.triu(system[0]))
    assert command("solve U.npy").failed_with("U.npy: the matrix is not symmetric", "--uplo U")
    assert "all ones" in command("solve U.npy --uplo u -o x.npy").out
    np.testing.assert_allclose(system[0] @ np.load("x.npy"), 1)


def test_row_numbers_are_refused_until_columns_are_chosen(command):
    Path("D.txt").write_text("1 1 2\n2 2 4\n3 3 8\n")
    Path("f.csv").write_text("n,u\n1,10\n2,20\n3,30\n")
    assert command("solve D.txt f.csv").failed_with("f.csv", "--columns 2")
    for column in "2", "u":
        assert command(f"solve D.txt f.csv --columns {column} -o x.npy").err == ""
        np.testing.assert_allclose(np.load("x.npy"), [5, 5, 3.75])


def test_one_file_gives_both_sides_only_if_it_holds_both(command, system):
    A, b = system
    np.save("A.npy", A)
    scipy.io.savemat("K.mat", {"K": A})
    scipy.io.savemat("both.mat", {"A": A, "b": b})
    for name in "A.mtx", "A.npy", "K.mat":
        assert command(f"solve {name} ./{name}").failed_with("a matrix and no right-hand side")
    assert command("solve both.mat both.mat -o x.npy").status == 0
    np.testing.assert_allclose(A @ np.load("x.npy"), b, atol=1e-14)


@pytest.mark.parametrize(
    ("name", "flags", "kind", "inertia"),
    [
        ("definite", "", "pos", [30, 0]),
        ("definite", "--assume-a sym", "sym", [30, 0]),
        ("definite", "--assume-a gen", "gen", None),
        ("indefinite", "", "sym", [15, 15]),
        ("indefinite", "--assume-a auto --uplo L", "sym", [15, 15]),
        ("convective", "", "gen", None),
        ("shifted", "", "gen", None),
    ],
)
def test_the_report_names_the_kind_and_any_inertia(name, flags, kind, inertia, command, matrices):
    outcome = command(line := f"solve {name}.npy -o x.npy {flags} --json")
    report, text = outcome.report, command(line.removesuffix("--json")).out
    assert (outcome.err, report["assume_a"], report["inertia"]) == ("", kind, inertia)
    np.testing.assert_allclose(matrices[name] @ np.load("x.npy"), 1, rtol=1e-13)
    assert re.search(rf"^kind +{kind}: ", text, re.MULTILINE)
    shown = re.search(r"^inertia +(\d+) positive, (\d+) negative", text, re.MULTILINE)
    assert (shown and list(map(int, shown.groups()))) == inertia
    assert (report["factor_nnz"] is not None) == ("flops" in text) == (kind == "pos")


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("shifted", ""),
        ("convective", "--method gmres --precond ilu0 --rtol 1e-13"),
        ("convective", "--method bicgstab --storage int8 --rtol 1e-13"),
        ("definite", "--method cg --rtol 1e-13"),
        ("definite", "--method gmres --uplo U --rtol 1e-13"),
    ],
)
def test_transpose_solves_and_checks_the_transposed_system(name, flags, command, matrices, system):
    outcome = command(f"solve {name}.npy b.txt --transpose -o x.npy {flags}")
    assert (outcome.err, "float64, transposed" in outcome.out) == ("", True)
    np.testing.assert_allclose(matrices[name].T @ np.load("x.npy"), system[1], atol=1e-12)
    assert float(re.search(r"residual +(\S+)", outcome.out)[1]) < 1e-12


@pytest.mark.parametrize(
    ("name", "flags", "advice", "followed"),
    [
        ("indefinite", "--assume-a pos", "pass --assume-a sym", "--assume-a sym"),
        ("convective", "--assume-a pos", "it, pass --assume-a gen\n", "--assume-a gen"),
        ("convective", "--assume-a sym", "it, pass --assume-a gen\n", "--assume-a gen"),
        ("triangular", "", "triangular, pass --assume-a gen\n", "--assume-a gen"),
        ("convective", "--method cg", "use --method gmres, or --method direct\n", "--method gmres"),
        ("convective", "--method cg --storage int8", "--method gmres", "--method gmres"),
        ("shifted", "--method gmres --maxiter 1", "or --method direct without --maxiter\n", ""),
        ("shifted", "--method gmres --precond jacobi", "--method direct without --precond\n", ""),
        ("shifted", "--method gmres --precond sgs", "--method direct without --precond\n", ""),
        (
            "shifted",
            "--method gmres --precond amg",
            "with --precond ilu0",
            "--method gmres --precond ilu0",
        ),
    ],
)
def test_an_errors_advice_leads_to_the_answer(
    name, flags, advice, followed, command, matrices, system
):
    assert command(f"solve {name}.npy b.txt {flags}").failed_with(advice)
    assert command(f"solve {name}.npy b.txt -o x.npy {followed}").err == ""
    np.testing.assert_allclose(matrices[name] @ np.load("x.npy"), system[1], atol=1e-7)


@pytest.mark.parametrize("kind", ["auto", "pos", "sym", "gen"])
@pytest.mark.parametrize("name", ["floating", "redundant", "dependent", "empty row"])
def test_a_singular_matrix_is_never_solved_in_silence(name, kind, command, system):
    A, b = system
    edges, J = np.diff(np.eye(30), axis=0), np.ones((2, 28))
    S = {
        "floating": edges.T @ np.diag(2 + b[1:]) @ edges,
        "redundant": np.block([[A[:28, :28], J.T], [J, np.zeros((2, 2))]]),
        "dependent": np.vstack([A[:29], 0.3 * A[27] + 0.7 * A[28]]),
        "empty row": np.diag(np.arange(30.0)),
    }[name]
    np.save("S.npy", S)
    np.save("B.npy", S @ b)  # consistent, so the residual gives nothing away
    outcome = command(f"solve S.npy B.npy --assume-a {kind} --json")
    assert outcome.status == 1 or "singular" in outcome.report["warnings"][0]
    assert outcome.report.get("inertia") is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("A.mtx b.txt --method cg --maxiter 1", "did not converge"),
        ("A.mtx A.npy", "A.npy: No such file"),
        ("b.txt", "b.txt: it has no banner"),
        ("wide.npy", "wide.npy: the matrix is 2 × 3, and not square"),
        ("A.mtx wide.npy", "wide.npy: it holds 2 × 3 values, but the matrix has 30 rows"),
        ("nan.npy", "nan.npy: A[0, 0] is nan"),
        ("nan.npy --method gmres", "NaN"),
        ("tiny.npy huge.npy", "overflows"),
        ("large.npy small.npy", "x underflows in float64"),
        ("single.npy small.npy", "x underflows in float32"),
        ("single.npy small.npy --method cg", "x underflows in float32"),
        ("zero.npy --method cg --precond jacobi", "try --method direct without --precond"),
        ("A.mtx --device gpu", "unknown device"),
        ("A.mtx --plot x.bmp", "must end in .png"),
    ],
)
def test_a_failure_is_one_line_and_valid_json_and_leaves_the_output_whole(line, cause, command):
    arrays = {"wide": np.ones((2, 3)), "nan": [[np.nan]], "tiny": [[1e-200]], "huge": [1e200]}
    arrays |= {"zero": [[0, 1], [1, 0]], "large": [[1e200]], "small": [1e-200]}
    arrays |= {"single": np.ones((1, 1), np.float32)}
    for name, array in arrays.items():
        np.save(name, array)
    Path("x.npy").write_text("old")
    assert command(f"solve {line} -o x.npy").failed_with(cause)
    assert cause in command(f"solve {line} -o x.npy --json").report["error"]
    assert Path("x.npy").read_text() == "old"


@pytest.mark.parametrize(
    ("error", "status"), [(OSError(errno.ENOSPC, "disk full"), 1), (KeyboardInterrupt(), 130)]
)
def test_a_write_that_stops_halfway_leaves_the_old_file_alone(error, status, command, monkeypatch):
    def stop(file, _):
        file.write(b"half")
        raise error

    Path("x.npy").write_text("old")
    monkeypatch.setattr(np, "save", stop)
    outcome = command("solve A.mtx -o x.npy")
    assert (outcome.status, "x.npy: disk full" in outcome.err) == (status, status == 1)
    assert Path("x.npy").read_text() == "old"
    assert sorted(os.listdir()) == ["A.mtx", "b.txt", "x.npy"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_a_replaced_file_keeps_its_link_and_its_mode(command):
    Path("real.txt").touch(0o600)
    Path("link.txt").symlink_to("real.txt")
    command("solve A.mtx -o link.txt")
    assert Path("link.txt").is_symlink()
    assert (len(np.loadtxt("real.txt")), Path("real.txt").stat().st_mode & 0o777) == (30, 0o600)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("no/x.npy", "no folder"),
        (".", "a folder"),
        ("x.npz", ".npz"),
        ("b.txt", "also an input"),
        ("-", "/dev/stdout"),
    ],
)
def test_a_bad_output_is_refused_before_any_file_is_read(output, cause, command):
    assert command(f"solve missing.mtx b.txt -o {output}").failed_with(output, cause)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--storage int8", "--storage needs --method cg"),
        ("--method cg --ordering amd", "--ordering needs --method direct"),
        ("--method cg --restart 5", "--restart needs --method gmres"),
        ("--method cg --rtol nan", "must be finite"),
        ("--method cg --maxiter 0", "at least 1"),
        ("--columns 2", "--columns needs a file b"),
        ("b.txt --columns 2,", "numbers or names"),
        ("b.txt more", "unrecognized arguments: more"),
    ],
)
def test_flags_that_make_no_sense_are_usage_errors(flags, cause, command):
    status, out, err = command(f"solve A.mtx {flags}")
    assert (status, out) == (2, "")
    assert cause in err


def test_a_matrix_that_is_singular_to_working_precision_gets_a_warning(command):
    near = 1 - 2.0**-50
    np.save("S.npy", np.full((40, 40), near) + (1 - near) * 8 * np.eye(40))
    outcome = command("solve S.npy --json")
    assert "singular" in outcome.report["warnings"][0]
    assert outcome.err.startswith("blocksolve: warning:")
    assert outcome.err.count("\n") == 1


def test_advice_names_only_what_the_command_has(command):
    np.save("K.npy", [[1.0, 1.0], [1.0, 1.0]])
    Path("f.txt").write_text("1\n3\n")
    outcome = command("solve K.npy f.txt --assume-a sym")
    assert outcome.failed_with("steps of refinement", "contradict")


def test_plots_are_drawn_for_a_direct_solve_and_for_one_that_stops_short(command):
    assert command("solve A.mtx --plot direct.svg").status == 0
    assert "b − A x" in Path("direct.svg").read_text(encoding="utf-8")
    assert command("solve A.mtx --method cg --maxiter 3 --plot cg.png").failed_with("converge")
    assert matplotlib.image.imread("cg.png").std() > 0


def test_a_picture_that_fails_costs_neither_x_nor_the_report(command, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "disk full")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    outcome = command("solve A.mtx -o x.npy --plot x.png --json")
    assert outcome.failed_with("x.png", "disk full")
    assert (outcome.report["output"], np.load("x.npy").shape) == ("x.npy", (30,))


def test_a_missing_package_is_named_before_the_work(command, monkeypatch):
    for package in "matplotlib", "pymetis", "cupy":
        monkeypatch.setitem(sys.modules, package, None)
    assert command("solve missing.mtx --plot x.png").failed_with("pip install matplotlib")
    assert command("solve missing.mtx --device cuda").failed_with("needs CuPy")
    assert command("solve A.mtx --ordering metis").failed_with("pymetis", "--ordering amd")
    assert command("solve A.mtx --device auto --json").report["device"] == "cpu"
    assert "needs pymetis" in command("info A.mtx").out
    assert "not available: the GPU needs CuPy" in command("devices").out
