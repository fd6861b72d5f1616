"""NVRTC accepts what the executor runs, and its report is read correctly."""

import pytest

from tests.cuda_host.build import CompileError
from tests.cuda_host.nvrtc import ARCHITECTURES, compile_instances

# 96 live values cannot fit in the 32 registers that these launch bounds leave.
SPILLING = """
__global__ void __launch_bounds__(1024, 2) spill(float* x, int rounds) {
  float live[96];
#pragma unroll
  for (int i = 0; i < 96; i++) live[i] = x[i];
  for (int round = 0; round < rounds; round++) {
#pragma unroll
    for (int i = 0; i < 96; i++) live[i] *= live[(i + 7) % 96];
  }
#pragma unroll
  for (int i = 0; i < 96; i++) x[i] = live[i];
}
"""


def test_the_samples_compile_for_every_architecture(samples):
    instances = ["total<double, 128>", "gather<float>", "mathematics<float>"]
    reports = compile_instances(samples / "correct.cu", instances)
    assert [report.architecture for report in reports[::3]] == [*ARCHITECTURES]
    assert all(report.registers > 0 and report.spill_bytes == 0 for report in reports)
    assert reports[0].shared_bytes == 4 * 8
    assert reports[1].shared_bytes == 0


def test_spills_are_reported(tmp_path):
    (tmp_path / "spill.cu").write_text(SPILLING)
    (report,) = compile_instances(tmp_path / "spill.cu", ["spill"], [90])
    assert report.spill_bytes > 0


def test_an_error_names_the_header_and_line(tmp_path):
    (tmp_path / "h.cuh").write_text("#pragma once\nint broken = ;")
    (tmp_path / "k.cu").write_text('#include "h.cuh"\n__global__ void k(int n) {}')
    with pytest.raises(CompileError, match=r"h\.cuh\(2\)"):
        compile_instances(tmp_path / "k.cu", ["k"], [90])
