"""Compile kernel instances for real GPUs, which needs NVRTC but no driver."""

import json
import re
import struct
from pathlib import Path
from typing import NamedTuple

from blocksolve.backends.cuda.runtime.signature import COMPILE_OPTIONS, instance_source
from tests.cuda_host.build import CompileError, cached
from tests.cuda_host.tools import missing, require_module

# The oldest that NVRTC 13 supports, the one that is tuned for, and the newest.
ARCHITECTURES = (75, 90, 120)
TUNED_ARCHITECTURE = 90
INSTRUCTION_BYTES = 16
CUPY_OPTIONS = "-ftz=true", "--device-as-default-execution-space"  # added to every compilation


class Resources(NamedTuple):
    """What one thread needs, but `shared_bytes`, which is a block's static shared memory."""

    instance: str
    architecture: int
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    instructions: int  # in its machine code


def compile_instances(file, instances, architectures=ARCHITECTURES, prelude=""):
    """Compile the instances together for each architecture, and return a `Resources` for each.

    One instance for the tuned architecture is compiled just as `Device.kernel` would. The other
    architectures need only compile, so they skip most of the optimizer.
    """
    return [report for each in architectures for report in _compile(file, instances, each, prelude)]


def _compile(file, instances, architecture, prelude):
    """Reports are kept on disk, so only a kernel whose text has changed is compiled again."""
    nvrtc = _load_nvrtc()
    code, _ = instance_source(file, instances[0], prelude)

    def build(scratch):
        scratch.write_text(json.dumps(_run_nvrtc(nvrtc, code, instances, architecture)))

    this_file = Path(__file__).read_text(encoding="utf-8")
    recipe = repr((code, instances, architecture, COMPILE_OPTIONS, nvrtc.nvrtcVersion(), this_file))
    reports = json.loads(cached("nvrtc", recipe, build, ".json").read_text())
    return [Resources(name, architecture, *reports[name]) for name in instances]


def _run_nvrtc(nvrtc, code, instances, architecture):
    options = [*COMPILE_OPTIONS, *CUPY_OPTIONS, f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options.append("--no-cache")  # With a driver, a cache hit would skip ptxas and its report.
        options += [] if architecture == TUNED_ARCHITECTURE else ["--Ofast-compile=mid"]
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
    try:
        for instance in instances:
            nvrtc.nvrtcAddNameExpression(program, instance.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{instances} for sm_{architecture}:\n{log.decode()}")
        mangled = {name: nvrtc.nvrtcGetLoweredName(program, name.encode())[1] for name in instances}
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    sizes = _section_sizes(bytes(cubin))
    return {
        name: (
            *_read_report(log.decode(), own.decode()),
            sizes[b".text." + own] // INSTRUCTION_BYTES,
        )
        for name, own in mangled.items()
    }


def _section_sizes(elf):
    """In bytes, by name."""
    table, length, count, names = struct.unpack_from("<Q10xHHH", elf, 0x28)
    sections = [struct.unpack_from("<I20xQQ", elf, table + k * length) for k in range(count)]
    text = elf[sections[names][1] :]
    return {text[name : text.index(b"\0", name)]: size for name, _, size in sections}


def _read_report(log, mangled):
    """Take one kernel's figures from ptxas's report, which covers the file's other kernels too."""
    report = log.split(f"Compiling entry function '{mangled}'")[1].split("Compiling entry")[0]
    registers = int(re.search(r"Used (\d+) registers", report)[1])
    spills, stack, shared = (
        sum(map(int, re.findall(rf"(\d+) bytes {what}", report)))
        for what in ("spill", "stack frame", "smem")
    )
    return registers, spills, stack, shared


def _load_nvrtc():
    nvrtc = require_module("cuda.bindings.nvrtc", "cuda-bindings")
    try:
        nvrtc.nvrtcVersion()
    except RuntimeError:
        missing("nvidia-cuda-nvrtc")
    return nvrtc
