"""Fixtures that run one test with every Krylov method, and with every preconditioner."""

import pytest


@pytest.fixture(params=["cg", "bicgstab", "gmres", "minres"])
def method(request):
    return request.param


@pytest.fixture(params=["cg", "minres"])
def symmetric_method(request):
    return request.param


@pytest.fixture(params=["identity", "jacobi", "sgs", "ilu0"])
def kind(request):
    return request.param


@pytest.fixture(params=["jacobi", "sgs", "ilu0"])
def inverting_kind(request):
    """The preconditioners that read their matrix's values."""
    return request.param
