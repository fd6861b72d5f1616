"""The workloads, and the target that each must reach on 1 thread and on 2."""

from typing import NamedTuple

UNITS = {"s": 1, "ms": 1e3, "µs": 1e6, "MB": 1e-6}


class Workload(NamedTuple):
    """A ratio is the peer's figure over ours; but a share is ours over the peer's."""

    title: str
    unit: str = "ms"
    share: bool = False
    rivals: str = "CHOLMOD or PARDISO"  # what a target against the "fastest" is against


LU_RIVALS = "PARDISO, MUMPS or SuperLU"

WORKLOADS = {
    "robots": Workload("`factor_solve`, robots"),
    "not_kept": Workload("`factor_solve`, robots, `keep=False`"),
    "dense": Workload("`factor_solve`, dense"),
    "refactor": Workload("`refactor`"),
    "solve1": Workload("`solve`, 1 right-hand side"),
    "solve32": Workload("`solve`, 32 right-hand sides"),
    "first": Workload("First `factor(A).solve(b)`"),
    "memory": Workload("Peak memory", "MB", share=True),
    "gen_dense": Workload("LU `factor_solve`, dense"),
    "gen_tree": Workload("LU `factor_solve`, humanoids", share=True),
    "lu_refactor": Workload("LU `refactor`", rivals=LU_RIVALS),
    "lu_first": Workload("LU, first `factor(A).solve(b)`", rivals=LU_RIVALS),
    "lu_memory": Workload("LU, peak memory", "MB", share=True, rivals=LU_RIVALS),
    "sym_step": Workload("Indefinite `refactor` and `solve`", rivals="PARDISO or MUMPS"),
    "product64": Workload("Block product, float64"),
    "product_csr": Workload("Scalar product, float64"),
    "ilu0_setup": Workload("`ilu0`, set-up"),
    "ilu0_apply": Workload("`ilu0`, one application"),
    "product": Workload("Block product, int8"),
    "bytes": Workload("What the int8 product reads", "MB", share=True),
    "bicgstab": Workload("`bicgstab`, int8, with set-up"),
    "gmres": Workload("`gmres`, int8, with set-up"),
    "cg": Workload("`cg`, int8, with set-up"),
    "int8_real": Workload("Krylov solves with `Q`, real matrices"),
    "int8_flow": Workload("`bicgstab` with `Q`, flow Jacobian"),
    "amg_solve": Workload("`cg` with `amg`, with set-up", rivals="GAMG or BoomerAMG"),
    "amg_refactor": Workload("`amg`'s `refactor`"),
    "amg_int8": Workload("`cg` with `amg(Q)`"),
    "amg_memory": Workload("`amg`'s hierarchy", "MB", share=True),
    "amg_first": Workload("`cg` with `amg` beside our factor, a first answer"),
    "amg_step": Workload("`cg` with `amg` beside our factor, a step with new values"),
    "small_first": Workload("First answer, 100 to 1,000 rows", "µs"),
    "small_cg": Workload("`cg` on 30 rows, with set-up", "µs"),
    "cache_hit": Workload("One humanoid, `factor(A).solve(b)`", "µs"),
    "ready_factor": Workload("One humanoid, `F.solve(b, out=x)`", "µs"),
    "native_step": Workload("One humanoid from Numba, `factor_solve`", "µs"),
    "native_solve": Workload("One humanoid from Numba, `solve`", "µs"),
    "start_warm": Workload("New process, kernels on disk", "s", share=True),
    "start_cold": Workload("New process, empty cache", "s", share=True),
    "where": Workload("`refactor(where=)`, a tenth", share=True),
    "new_contacts": Workload("`refactor`, new contacts at each step", share=True),
    "contacts": Workload("A whole contact solve"),
    "schur": Workload("`schur`"),
    "assemble": Workload("`assemble`"),
    "project": Workload("`assemble(project=True)`"),
    "torch_gradient": Workload("Value and gradient in PyTorch"),
    "jax_gradient": Workload("Value and gradient in JAX"),
    "jax_scan": Workload("One humanoid in `jax.lax.scan`", "µs"),
}

# What a table calls the peers of the targets.
PEER_TITLES = {
    "mujoco": "MuJoCo",
    "numpy": "NumPy",
    "cholmod": "CHOLMOD",
    "petsc": "PETSc",
    "splu": "SciPy's `splu`",
    "pos": 'our `"pos"` step',
    "imports": "importing Numba and SciPy",
    "all": "all worlds",
    "planned": "our `refactor` on a fresh plan",
    "solve": "our dense `solve`",
    "scipy": "SciPy's COO route",
    "float64": "our float64",
    "setup": "its first set-up",
    "matrix": "the matrix",
    "spsolve": "SciPy's `spsolve`",
    "scipy_cg": "SciPy's `cg`",
    "eigh": "NumPy's `eigh`, then `assemble`",
    "cholesky": "that library's dense Cholesky",
}


class Target(NamedTuple):
    """A floor for a speed-up, or a ceiling for a share."""

    workload: str
    peer: str
    statistic: str  # "geometric mean" or "worst", over the problems
    bound: float
    problem: str | None = None

    @property
    def against(self) -> str:
        return WORKLOADS[self.workload].rivals if self.peer == "fastest" else PEER_TITLES[self.peer]


TARGETS = [
    # Whole jobs.
    Target("contacts", "mujoco", "worst", 2),
    Target("amg_solve", "fastest", "geometric mean", 3),
    Target("amg_solve", "fastest", "worst", 1.5),
    Target("amg_refactor", "setup", "geometric mean", 3),
    Target("amg_int8", "float64", "worst", 1.4, "cantilever"),
    Target("amg_memory", "matrix", "worst", 2),
    Target("lu_refactor", "fastest", "geometric mean", 1.5),
    Target("lu_refactor", "fastest", "worst", 0.8),
    Target("lu_first", "fastest", "geometric mean", 1),
    Target("lu_first", "splu", "geometric mean", 3),
    Target("lu_memory", "fastest", "geometric mean", 1.3),
    Target("lu_memory", "fastest", "worst", 1.3),
    Target("sym_step", "fastest", "geometric mean", 1.5),
    Target("gen_dense", "numpy", "geometric mean", 3),
    Target("gen_tree", "pos", "worst", 3),
    Target("new_contacts", "planned", "worst", 1.3),
    Target("project", "eigh", "worst", 8),
    Target("native_step", "mujoco", "worst", 1),
    Target("native_solve", "mujoco", "worst", 1),
    Target("torch_gradient", "cholesky", "worst", 4),
    Target("jax_gradient", "cholesky", "worst", 4),
    Target("jax_scan", "cholesky", "worst", 1),
    Target("int8_flow", "float64", "worst", 2),
    Target("int8_real", "float64", "worst", 0.87),
    Target("ilu0_setup", "petsc", "geometric mean", 1),
    Target("ilu0_apply", "petsc", "geometric mean", 1),
    # Kernels and single calls.
    Target("robots", "mujoco", "geometric mean", 5),
    Target("robots", "mujoco", "worst", 2),
    Target("not_kept", "mujoco", "geometric mean", 8),
    Target("dense", "numpy", "geometric mean", 5),
    Target("refactor", "fastest", "geometric mean", 2.2),
    Target("refactor", "fastest", "worst", 0.9),
    Target("solve1", "fastest", "geometric mean", 1.6),
    Target("solve32", "fastest", "geometric mean", 1.3),
    Target("first", "fastest", "geometric mean", 1),
    Target("memory", "cholmod", "geometric mean", 1.3),
    Target("memory", "cholmod", "worst", 1.3),
    Target("product64", "petsc", "worst", 1.2),
    Target("product", "petsc", "worst", 4),
    Target("bicgstab", "petsc", "worst", 2.5),
    Target("gmres", "petsc", "worst", 2),
    Target("cg", "petsc", "worst", 1.5),
    Target("small_first", "spsolve", "geometric mean", 1),
    Target("small_cg", "scipy_cg", "worst", 1),
    Target("cache_hit", "splu", "worst", 1),
    Target("ready_factor", "splu", "worst", 1),
    Target("start_warm", "imports", "worst", 2.5),
    Target("start_cold", "imports", "worst", 20),
    Target("where", "all", "worst", 0.2, "contiguous"),
    Target("where", "all", "worst", 1, "random"),
    Target("schur", "solve", "worst", 2),
    Target("assemble", "scipy", "worst", 10),
]
