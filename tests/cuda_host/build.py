"""Compile kernels and the runtime with g++, into a cache that processes and threads can share."""

import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from tests.cuda_host.tools import require_program

NATIVE = Path(__file__).parent / "native"
CACHE = Path(os.environ.get("CUDA_HOST_CACHE") or Path(__file__).parents[2] / "build" / "cuda_host")

COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-Wl,-z,defs")
KERNEL_FLAGS = (
    "-g1",  # Line numbers for error messages.
    "-nostdinc",
    "-fno-builtin",
    "-fno-strict-aliasing",
    "-ffp-contract=off",  # The checked and the unchecked build give the same bits.
    "-fno-math-errno",
    "-fno-optimize-sibling-calls",  # A barrier's return address stays on its own line.
    "-fno-tree-loop-distribute-patterns",  # A loop turned into memset would go unchecked.
    "-fno-tree-loop-im",  # A load hoisted out of its condition would look like a race.
    "-fno-thread-jumps",  # A copied load would be counted as two requests of a warp.
    "-ftrivial-auto-var-init=pattern",
    "-Werror=return-type",
    # A module's thread-local segment must be the shared memory of its one kernel, and no more.
    "-fno-extern-tls-init",
    "-fno-gnu-unique",
    "-fvisibility-inlines-hidden",
    "-ffunction-sections",
    "-fdata-sections",
)
CHECKED_FLAGS = (
    "-O1",
    "-fsanitize=thread,bounds,alignment,signed-integer-overflow,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
)
ENTRY = """
{bounds}
extern "C" void host_entry(void** arguments) {{ host_call(&{instance}, arguments); }}
extern "C" int host_max_threads() {{ return {max_threads}; }}
"""


class CompileError(Exception):
    """g++ rejected a kernel."""


@functools.cache
def runtime_library():
    def build(scratch):
        sources = sorted(NATIVE.glob("*.cpp"))
        _compile(*COMMON_FLAGS, "-O2", "-fno-semantic-interposition", *sources, "-o", scratch)

    return cached("runtime", _toolchain(), build)


def kernel_library(code, instance, checked):
    """Return the path of a library whose `host_entry` runs one thread of `instance`."""
    bounds, max_threads = _max_threads(code, instance)
    entry = ENTRY.format(instance=instance, bounds=bounds, max_threads=max_threads)
    text = f'#include "shim.h"\n{code}\n#line 1 "entry"{entry}'
    flags = (*COMMON_FLAGS, *KERNEL_FLAGS, *(CHECKED_FLAGS if checked else ("-O1",)))
    runtime = runtime_library()

    def build(scratch):
        compiled, exports = scratch.with_suffix(".o"), scratch.with_suffix(".map")
        exports.write_text("{ global: host_entry; host_max_threads; local: *; };")
        _compile(*flags, f"-I{NATIVE}", "-c", "-xc++", "-", "-o", compiled, text=text)
        # Linking is a step of its own, or -fsanitize would bring in the real sanitizers.
        only_entry = ("-Wl,--gc-sections", f"-Wl,--version-script={exports}")
        # The line tables of discarded kernels stay at address 0, where no live code may be.
        placement = "-Wl,-Ttext-segment=0x1000000"
        libraries = (runtime, "-nodefaultlibs", "-lm", "-lc", "-lgcc")
        _compile(*COMMON_FLAGS, *only_entry, placement, compiled, *libraries, "-o", scratch)

    return cached("kernel", f"{_toolchain()}{runtime}{flags}{text}", build)


def _max_threads(code, instance):
    """Return C++ that declares the kernel's launch bounds, and that reads their first number."""
    name, bracket, arguments = instance.partition("<")
    head = r"(template\s*<[^<>;{}]*>)?\s*__global__\s+(?:void\s+)?"
    bounds = r"__launch_bounds__\s*\(([^;{}]*?)\)\s*(?:void\s+)?"
    found = re.search(rf"{head}{bounds}{name}\s*\(", code)
    if found is None:
        return "constexpr int host_bounds[] = {1024};", "host_bounds[0]"
    declaration = f"{found[1] or ''} constexpr int host_bounds[] = {{{found[2]}}};"
    return declaration, f"host_bounds{bracket}{arguments}[0]"


def source_line(library, offset):
    """Return `file:line` for an instruction, with the lines that it was inlined into."""
    lines = _locate(library, offset)
    return ", from ".join(line.split()[0] for line in lines if not line.startswith("shim.h"))


def source_functions(library, offset):
    """Return the name of an instruction's function, and of those that it was inlined into."""
    # A mangled name spells each part as its length and then its letters.
    found = (re.search(r"(\d+)(\w+)", line) for line in _locate(library, offset, "-f")[::2])
    return [name[2][: int(name[1])] for name in found if name]


def _locate(library, offset, *options):
    command = [require_program("addr2line"), "-i", "-s", *options, "-e", library, hex(offset)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def cached(kind, recipe, build, suffix=".so"):
    """Build aside and rename, so that nobody ever loads half a file."""
    key = hashlib.sha256(recipe.encode()).hexdigest()[:24]
    path = CACHE.resolve() / f"{kind}-{key}{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as directory:
            scratch = Path(directory, path.name)
            build(scratch)
            scratch.replace(path)
    return path


@functools.cache
def _toolchain():
    """Everything besides a kernel's own text that decides what is built."""
    files = [Path(__file__), *sorted(NATIVE.iterdir())]
    return _compile("--version") + "".join(file.read_text(encoding="utf-8") for file in files)


def _compile(*arguments, text=""):
    command = [require_program("g++"), *arguments]
    result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=False)
    if result.returncode:
        raise CompileError(result.stderr)
    return result.stdout
