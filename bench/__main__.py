"""Time blocksolve on the CPU beside each installed peer. Other options go to pytest."""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench import machine, problems
from bench.cpu import petsc_peer, summary, tables
from bench.cpu.sparse_peers import LU_PEERS, PEERS
from bench.cpu.summary import Report

SUITE = Path(__file__).with_name("cpu")
NO_TESTS = 5  # pytest's exit code

EXAMPLES = """\
-k takes a family, a problem, or an expression of them:
  families  robots dense first solve1 solve32 refactor memory product bicgstab gmres
            cache_hit ready_factor start_warm start_cold where schur assemble
            project contacts new_contacts native_step native_solve not_kept
            small_first small_cg int8_real int8_flow amg_solve amg_refactor amg_int8 amg_memory
            ilu0 scalar_product torch_gradient jax_gradient jax_scan
            gen_dense gen_tree lu_refactor lu_first lu_memory sym_step
            and their groups: batches sparse krylov latency engine integers multigrid tensors,
            and pivoting for the last line
  problems  poisson2d poisson3d solid cloth euler springs (which is cg) rows27
            oseen small_euler stokes mixed_poisson, or a corpus name
A word matches any name that contains it: 'refactor and not pivoting' leaves out lu_refactor.

examples:
  python -m bench --json all.json
  python -m bench -k 'refactor and cloth' --threads 2 --brief
  python -m bench -k robots --json robots.json
  python -m bench -k pivoting --json pivoting.json
  python -m bench --scale --json scale.json
  python -m bench --report all.json robots.json scale.json --markdown tables.md --chart chart.png
"""


def main() -> int:
    parser = _parser()
    options, for_pytest = parser.parse_known_args()
    if options.report and for_pytest:
        parser.error(f"unrecognized arguments: {' '.join(for_pytest)}")
    for path in filter(None, (options.json, options.markdown, options.chart)):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: there is no folder {path.parent}")
    if options.chart and find_spec("matplotlib") is None:
        parser.error("--chart needs matplotlib: pip install -e '.[bench]'")
    try:
        if options.report:
            report = summary.merge([_read(path) for path in options.report])
        else:
            report = _measure(options, for_pytest)
        _publish(report, options)
    except ValueError as error:
        sys.exit(f"python -m bench: {error}")
    return int(any(run["exit_code"] for run in report["runs"]))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--threads", type=int, nargs="+", default=[1, 2], help="thread counts (default: 1 2)")
    add("-k", default="", help="a pytest filter, such as 'robots or refactor and not poisson'")
    mode("--quick", action="store_true", help="every workload at a small size, without the corpus")
    mode("--tiny", action="store_true", help="rehearse at sizes whose figures mean nothing")
    add("--scale", action="store_true", help="time and memory at 1x and 10x, in place of the races")
    add("--brief", action="store_true", help="skip memory, the empty cache and uncounted peers")
    add("--all-peers", action="store_true", help="run the slow peers however long they take")
    add("--report", type=Path, nargs="+", metavar="JSON", help="merge saved runs; later rows win")
    add("--json", type=Path, metavar="PATH", help="write every peer's samples here")
    add("--markdown", type=Path, metavar="PATH", help="write the tables here: us and the best peer")
    add("--chart", type=Path, metavar="PATH", help="draw the ratios here (.png or .svg)")
    return parser


def _measure(options: argparse.Namespace, for_pytest: list[str]) -> Report:
    if find_spec("pytest_benchmark") is None:
        sys.exit("The benchmarks need pytest-benchmark: pip install -e '.[bench]'")
    mode = "tiny" if options.tiny else "quick" if options.quick else "full"
    for_pytest = [*for_pytest, "-k", options.k, f"--mode={mode}"]
    for_pytest += ["--scale"] * options.scale + ["--all-peers"] * options.all_peers
    report: Report = {
        "machine": machine.describe("mujoco", "scikit-sparse", "mkl", "qdldl", "petsc4py"),
        "mode": mode,
        "corpus": mode == "full" and bool(problems.corpus_files("spd")),
        "missing": _missing_peers(),
        "runs": [],
    }
    with tempfile.TemporaryDirectory() as folder:
        for threads in sorted(set(options.threads)):
            brief = options.brief or threads < max(options.threads)
            report["runs"].append(_run(threads, Path(folder), for_pytest + ["--brief"] * brief))
            if options.json:  # so that an interruption loses only one thread count
                options.json.write_text(json.dumps(report, indent=1))
    for run in report["runs"][:-1]:
        if run["exit_code"] == NO_TESTS:  # all that was chosen is measured in the last run
            run["exit_code"] = 0
    return summary.conclude(report)


def _missing_peers() -> list[str]:
    kinds = [kind for kind in PEERS + LU_PEERS if not (kind.optional or kind.only_threaded)]
    installed = {kind.name: kind.installed() for kind in kinds}
    installed |= {"mujoco": bool(find_spec("mujoco")), "petsc": petsc_peer.installed()}
    installed["scikit-fem's problems"] = bool(find_spec("skfem"))
    return [name for name, found in installed.items() if not found]


def _run(threads: int, folder: Path, for_pytest: list[str]) -> dict[str, Any]:
    print(f"Running on {threads} thread(s)", flush=True)
    environment = machine.environment(threads)
    environment.pop("PYTEST_XDIST_WORKER", None)  # it would turn pytest-benchmark off
    path = folder / "rows.jsonl"
    path.write_text("")
    command = [sys.executable, "-m", "pytest", str(SUITE), "-q", *for_pytest]
    command += [f"--rows={path}", f"--problems={folder}"]
    code = subprocess.run(command, env=environment).returncode
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    part = "scale" if "--scale" in for_pytest else "rows"
    return {"threads": threads, "exit_code": code, "rows": [], "scale": []} | {part: rows}


def _read(path: Path) -> Report:
    try:
        report = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if not (isinstance(report, dict) and {"mode", "runs"} <= report.keys()):
        raise ValueError(f"{path} was not written by this version's --json; measure again")
    return report


def _publish(report: Report, options: argparse.Namespace) -> None:
    if options.json:
        options.json.write_text(json.dumps(report, indent=1))
    if options.markdown:
        options.markdown.write_text(tables.markdown(report, targets_first=True), encoding="utf-8")
    print(f"\n{tables.markdown(report)}")
    if options.chart:
        from bench.cpu import chart  # matplotlib is needed for nothing else

        chart.draw(report, options.chart)


if __name__ == "__main__":
    sys.exit(main())
