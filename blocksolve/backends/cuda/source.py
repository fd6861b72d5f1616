"""The text that is compiled for one kernel instance."""

import functools
import re
from pathlib import Path

from blocksolve.backends.cuda.signature import Signature, compiler_checks, read_signature

KERNEL_DIRECTORY = Path(__file__).parent / "kernels"
COMPILE_OPTIONS = ("--std=c++17",)

_LOCAL_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once")


def instance_source(file: str | Path, instance: str) -> tuple[str, Signature]:
    """Return self-contained code for an instance such as `factor<float, 32>`, and its signature.

    A relative `file` is looked up among the package's kernels. Headers are pasted in, because
    CuPy's disk cache is keyed on the code it is given and would miss an edit to an included file.
    """
    code = _paste_headers(KERNEL_DIRECTORY / file, set())
    # CuPy writes the code to a file in the locale's encoding, which may lack our comments' symbols.
    return _with_checks(code.encode("ascii", "replace").decode(), instance)


@functools.cache
def _with_checks(code: str, instance: str) -> tuple[str, Signature]:
    signature = read_signature(code, instance)
    return f'{code}\n#line 1 "signature"\n{compiler_checks(signature)}\n', signature


def _paste_headers(path: Path, seen: set[Path]) -> str:
    """Expand each quoted include once. `#line` keeps diagnostics pointing at the real files."""
    path = path.resolve()
    if path in seen:
        return ""
    seen.add(path)
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        if include := _LOCAL_INCLUDE.match(line):
            lines.append(_paste_headers(path.parent / include[1], seen))
            lines.append(f'#line {number + 1} "{path.name}"')
        else:
            lines.append("" if _PRAGMA_ONCE.match(line) else line)
    return "\n".join(lines)
