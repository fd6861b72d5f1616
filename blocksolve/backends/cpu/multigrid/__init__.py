"""The CPU's `Multigrid` kernels."""

from blocksolve.backends.cpu.multigrid import coarsening, cycle, scaling


class CpuMultigrid:
    combine = staticmethod(cycle.combine)
    transform = staticmethod(cycle.transform)
    load = staticmethod(scaling.load)
    factor_diagonal = staticmethod(scaling.factor_diagonal)
    scale = staticmethod(scaling.scale)
    quantize = staticmethod(scaling.quantize)
    lanczos = staticmethod(scaling.lanczos)
    weigh = staticmethod(scaling.weigh)
    report = staticmethod(scaling.report)
    coarsener = staticmethod(coarsening.Coarsener)
