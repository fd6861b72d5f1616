"""What a test needs from outside: optional packages, and fresh processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.cuda_host.tools import require_module

ROOT = Path(__file__).parents[1]
ORDERINGS = ["auto", "natural", "rcm", "amd", "metis"]

THOROUGH = bool(os.environ.get("BLOCKSOLVE_THOROUGH"))

# Long enough to compile every kernel from nothing on a busy machine.
TIMEOUT_SECONDS = 600


def require_ordering(ordering):
    if ordering == "metis":
        require_module("pymetis", "pymetis")


def run_python(code, *arguments, **variables):
    """Run `code` in a new interpreter that can import the tests, and return what it prints."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
