"""The command's flags, and which of them go together."""

import argparse
import math
from collections.abc import Sequence

import blocksolve as bs
from blocksolve.analysis.ordering.search import ORDERINGS

_DIRECT_FLAGS = "ordering", "assume_a"
_ITERATIVE_FLAGS = "precond", "storage", "rtol", "maxiter", "restart", "coordinates", "null_space"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="blocksolve",
        description="Solve and inspect sparse linear systems.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"blocksolve {bs.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        return command

    solve = add_command("solve", "solve A x = b, and report the true residual")
    _add_matrix(solve, "the solution, and its residual or the convergence")
    _add_solve_flags(solve)
    info = add_command("info", "show a matrix's symmetry and blocks, and each ordering's cost")
    _add_matrix(info, "the pattern by block class, beside the factor's")
    info.add_argument("--ordering", choices=ORDERINGS, help="try only this one (default: all)")
    add_command("devices", "say which back ends work, and why one does not")

    arguments, rest = parser.parse_known_args(argv)
    # Older versions of argparse do not find an optional positional argument after a flag.
    if arguments.command == "solve" and arguments.b is None and rest and rest[0][:1] != "-":
        arguments.b = rest.pop(0)
    if rest:
        commands.choices[arguments.command].error(f"unrecognized arguments: {' '.join(rest)}")
    if arguments.command == "solve":
        _refuse_idle_flags(solve, arguments)
    return arguments


def _add_matrix(command: argparse.ArgumentParser, picture: str) -> None:
    command.add_argument(
        "matrix",
        metavar="A",
        help="Matrix Market, Harwell-Boeing, triplets, .npz, .npy, .mat or PETSc's binary format",
    )
    command.add_argument(
        "--uplo",
        type=str.upper,
        choices=("L", "U"),
        help="the matrix is symmetric: read only its lower or its upper triangle",
    )
    command.add_argument("--plot", metavar="FILE", help=f"draw {picture} (.png, .svg or .pdf)")


def _add_solve_flags(solve: argparse.ArgumentParser) -> None:
    solve.add_argument(
        "b", nargs="?", help="a table of text, or a file in one of A's formats (default: all ones)"
    )
    solve.add_argument(
        "--columns",
        type=columns,
        metavar="LIST",
        help="solve for these columns of b, by number from 1 or by name, as in 2,3 or fx,fy",
    )
    solve.add_argument("-o", "--output", metavar="FILE", help="write x as .npy, .mtx, .csv or text")
    solve.add_argument(
        "--method",
        choices=("direct", "cg", "bicgstab", "gmres", "minres"),
        default="direct",
        help="default: direct, which solves any regular matrix",
    )
    solve.add_argument("--transpose", action="store_true", help="solve with the transpose of A")
    solve.add_argument("--device", default="cpu", help="cpu (default), cuda, cuda:N or auto")

    direct = solve.add_argument_group("direct solves")
    direct.add_argument("--ordering", choices=ORDERINGS, help="default: auto")
    direct.add_argument(
        "--assume-a",
        choices=("auto", "pos", "sym", "gen"),
        help="positive definite (Cholesky), symmetric (LDL) or general (LU); the default, auto, "
        "takes the first that suits the matrix",
    )

    iterative = solve.add_argument_group("iterative solves")
    iterative.add_argument(
        "--precond",
        choices=("none", "identity", "jacobi", "sgs", "ilu0", "amg"),
        help="default: none. amg is multigrid, for a large positive definite mesh",
    )
    iterative.add_argument(
        "--coordinates", metavar="FILE", help="for amg on a solid: a row of 2 or 3 for each node"
    )
    iterative.add_argument(
        "--null-space",
        metavar="FILE",
        help="of a singular matrix: its null vectors as columns, or the word constant",
    )
    iterative.add_argument(
        "--storage", choices=("int8", "int16"), help="iterate on a quantized copy of the matrix"
    )
    iterative.add_argument(
        "--rtol", type=tolerance, help="the true residual to reach (default: 1e-8; float32: 1e-5)"
    )
    iterative.add_argument("--maxiter", type=count, help="the most iterations; for gmres, cycles")
    iterative.add_argument("--restart", type=count, help="a cycle of gmres (default: 20)")


def columns(text: str) -> list[str]:
    words = [word.strip() for word in text.split(",")]
    if not all(words):
        raise argparse.ArgumentTypeError(f"must be numbers or names between commas, not {text!r}")
    return words


def tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and not negative, but is {text}")
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def direct_flags(arguments: argparse.Namespace) -> str:
    """What turns this iterative solve into a direct one, as advice."""
    given = (name for name in _ITERATIVE_FLAGS if getattr(arguments, name, None) is not None)
    idle = [f"--{name.replace('_', '-')}" for name in given]
    return "--method direct" + f" without {' or '.join(idle)}" * bool(idle)


def _refuse_idle_flags(solve: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """A flag that would be ignored is an error, lest its user think that it was measured."""
    is_direct = arguments.method == "direct"
    for name in _ITERATIVE_FLAGS if is_direct else _DIRECT_FLAGS:
        if getattr(arguments, name) is not None:
            method = "cg, bicgstab, gmres or minres" if is_direct else "direct"
            solve.error(f"--{name.replace('_', '-')} needs --method {method}")
    if arguments.columns is not None and arguments.b is None:
        solve.error("--columns needs a file b")
    if arguments.coordinates is not None and arguments.precond != "amg":
        solve.error("--coordinates needs --precond amg")
    if arguments.restart is not None and arguments.method != "gmres":
        solve.error("--restart needs --method gmres")
