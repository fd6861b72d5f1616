"""The public names, against their docstrings and the manual's reference."""

import enum
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse.linalg import LinearOperator

import blocksolve as bs
import blocksolve.petsc
from blocksolve.direct.cache import CacheInfo
from blocksolve.direct.contacts import ContactFactor
from blocksolve.direct.factor import Factor, Plan
from blocksolve.direct.native import Handle
from blocksolve.direct.plan import Block
from blocksolve.iterative.result import Result
from blocksolve.matrix.quantized import Quantized
from blocksolve.preconditioners.amg.preconditioner import Amg
from blocksolve.preconditioners.base import Preconditioner
from tests.problems import B, S

REFERENCE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = {"bs": bs, "bs.mujoco": bs.mujoco, "blocksolve.petsc": blocksolve.petsc}
# By what the reference calls an instance.
CLASSES = {
    "A": [bs.CSR, bs.BSR],
    "J": [bs.Jacobian],
    "H": [bs.ContactMatrix],
    "asm": [bs.Assembler],
    "plan": [Plan],
    "block": [Block],
    "F": [Factor, ContactFactor],
    "h": [Handle],
    "cache": [CacheInfo],
    "solver": [bs.KrylovSolver],
    "result": [Result],
    "bs.Reason": [bs.Reason],
    "bs.Failure": [bs.Failure],
    "P": [Preconditioner, Amg],
    "Q": [Quantized],
    "rows": [bs.mujoco.Constraints],
    "context": [blocksolve.petsc.Preconditioner],
}


class Attribute:
    """A member that is described in its class's docstring."""

    def __init__(self, owner):
        self.owner = owner


def members_of(kind):
    """What our classes define, and not SciPy's or Python's."""
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("blocksolve"):
            names = [*vars(base), *inspect.get_annotations(base), *getattr(base, "__members__", ())]
            for name in names:
                member = vars(base).get(name)
                has_docstring = inspect.isfunction(member) or isinstance(member, property)
                if not name.startswith("_"):
                    yield name, member if has_docstring else Attribute(base)


PUBLIC = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in MODULES.items()
    for name in module.__all__
} | {
    f"{prefix}.{name}": member
    for prefix, kinds in CLASSES.items()
    for kind in kinds
    for name, member in members_of(kind)
}


def is_called(thing):
    if inspect.isclass(thing):
        return not issubclass(thing, Exception | enum.Enum)
    return callable(thing)


def signature_of(thing):
    """Without annotations or `self`."""
    given = inspect.signature(thing).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in given if p.name != "self"])


def entries_of(docstring, section):
    """What a NumPy-style section lists: its lines that are not indented, up to any colon."""
    found = re.search(
        rf"^{section}\n-+\n(.*?)(?:\n\n|\Z)", inspect.cleandoc(docstring), re.M | re.S
    )
    heads = re.findall(r"^\S[^:\n]*", found[1], re.M) if found else []
    return [name.strip() for head in heads for name in head.split(",")]


def test_the_reference_lists_exactly_the_public_names_with_their_signatures():
    cells = re.findall(r"^\| (`.*?) \|", REFERENCE.read_text(encoding="utf-8"), re.M)
    listed = [entry for cell in cells for entry in re.findall(r"`(.*?)`", cell)]
    expected = [
        name + (str(signature_of(thing)).replace("'", '"') if is_called(thing) else "")
        for name, thing in PUBLIC.items()
    ]
    assert sorted(listed) == sorted(expected)


def shown_by(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_a_module_shows_only_its_public_names():
    for module in MODULES.values():
        adapters = {"mujoco", "petsc"} if module is bs else set()
        assert shown_by(module) == {*module.__all__, *adapters}


def test_an_object_shows_only_its_public_names_and_those_of_its_base():
    F, Q = bs.factor(S), bs.quantize(S)
    things = [bs.CSR(S), bs.BSR(S), bs.Assembler(2, [[0, 1]]), F, F.plan, F.plan.blocks[0], Q]
    things += [bs.cache_info(), bs.KrylovSolver(S), bs.cg(S, B), blocksolve.petsc.Preconditioner()]
    things += [J := bs.Jacobian(S), bs.ContactMatrix(S, J, B)]
    things += [
        make(A) for make in (bs.identity, bs.jacobi, bs.sgs, bs.ilu0, bs.amg) for A in (S, Q)
    ]
    for thing in things:
        (prefix,) = (name for name, kinds in CLASSES.items() if isinstance(thing, tuple(kinds)))
        base = () if isinstance(thing, tuple) else None
        if isinstance(thing, LinearOperator):
            base = LinearOperator((2, 2), np.negative, dtype=float)
        assert {f"{prefix}.{name}" for name in shown_by(thing) - shown_by(base)} <= set(PUBLIC)


def test_a_preconditioner_takes_its_vector_by_name():
    P = bs.jacobi(S)
    assert P.solve(r=B).tolist() == [1 / 4, 2 / 3]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_describes_the_arguments_that_there_are_and_the_result(name):
    thing = PUBLIC[name]
    if isinstance(thing, Attribute):
        assert name.rpartition(".")[2] in entries_of(thing.owner.__doc__, "Attributes")
        return
    assert thing.__doc__.splitlines()[0].endswith(".")
    if is_called(thing) and not name.startswith("context."):  # those arguments are PETSc's
        arguments = signature_of(thing).parameters
        assert sorted(entries_of(thing.__doc__, "Parameters")) == sorted(arguments)
        if arguments and inspect.signature(thing).return_annotation is not None:
            assert entries_of(thing.__doc__, "Returns")
