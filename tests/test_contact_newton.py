"""`blocksolve.mujoco.constraints` and the Newton solver of the examples, against MuJoCo."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from blocksolve.mujoco import constraints, inertia
from tests.cuda_host.tools import require_module
from tests.environment import ROOT

CONES, FORMS = {"pyramidal": 0, "elliptic": 1}, {"dense": 0, "sparse": 1, "auto": 2}


@pytest.fixture
def mujoco():
    return require_module("mujoco", "mujoco")


@pytest.fixture
def example(mujoco, monkeypatch):
    """Imported, so that its kernels are compiled once."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("contact_newton")


@pytest.fixture
def scene(mujoco, example, rng):
    def make(cone, form="sparse", worlds=12, text=example.SCENE, **options):
        model = mujoco.MjModel.from_xml_string(text)
        options |= {"cone": CONES[cone], "jacobian": FORMS[form], "tolerance": 1e-15}
        for name, value in options.items():
            setattr(model.opt, name, value)
        return model, [example.kicked(model, rng) for _ in range(worlds)]

    return make


def gather(worlds, name):
    return np.array([getattr(data, name) for data in worlds])


def mujocos_rows(given):
    """A mask of the rows that are not padding."""
    sizes = np.repeat(given.size[..., :: given.k], given.k, axis=-1)
    return np.arange(sizes.shape[-1]) % given.k < sizes


def assert_matches(solver, worlds, start="qacc_smooth"):
    """The cost is over its least by at least half of the error's square in M's norm."""
    a, _ = solver.solve(gather(worlds, "qfrc_smooth"), gather(worlds, start))
    gap, M = a - gather(worlds, "qacc"), solver.M
    assert ((gap * (M @ gap)).sum(1) / 2 <= solver.tolerance * M.diagonal().sum(1)).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cone", CONES)
def test_the_rows_and_the_accelerations_are_mujocos(mujoco, example, scene, rng, cone, form):
    model, worlds = scene(cone, form, impratio=3)
    assert {kind for data in worlds for kind in data.efc_type} == {0, 1, 3, 5, 6 + CONES[cone]}
    assert {dim for data in worlds for dim in data.contact.dim} == {1, 3, 4, 6}
    given, x = constraints(model, worlds), rng.standard_normal((len(worlds), model.nv))
    product, is_real = given.J @ x, mujocos_rows(given)
    assert given.k == (6 if cone == "elliptic" else 1)
    assert not product[~is_real].any()
    for w, data in enumerate(worlds):
        expected = np.empty(data.nefc)
        mujoco.mj_mulJacVec(model, data, expected, x[w])
        np.testing.assert_allclose(product[w, is_real[w]], expected, atol=1e-13)
        np.testing.assert_array_equal(given.reference[w, is_real[w]], data.efc_aref)
    assert_matches(example.Newton(inertia(model, worlds), given), worlds)


@pytest.mark.parametrize("cone", CONES)
def test_the_forces_are_mujocos_from_any_start(example, scene, cone):
    model, worlds = scene(cone)
    given = constraints(model, worlds)
    solver = example.Newton(inertia(model, worlds), given, tolerance=1e-15)
    forces = np.concatenate([data.efc_force for data in worlds])
    limit = np.sqrt(np.finfo(float).eps) * abs(forces).max() * model.nv  # the cost is flat there
    for start in "qacc_smooth", "qvel", "qacc":
        _, total = solver.solve(gather(worlds, "qfrc_smooth"), gather(worlds, start))
        assert abs(total - gather(worlds, "qfrc_constraint")).max() < limit
        assert abs(solver.force[mujocos_rows(given)] - forces).max() < limit


@pytest.mark.parametrize("cone", CONES)
def test_a_solver_follows_rows_that_are_rewritten(example, scene, cone):
    model, worlds = scene(cone)
    M, given = inertia(model, worlds), constraints(model, worlds)
    solver = example.Newton(M, given)
    assert_matches(solver, worlds)
    for array in M.data, given.J.values, given.J.columns, given.J.count, *given[2:]:
        array[:] = array[::-1].copy()
    assert_matches(solver, worlds[::-1])
    given.J.columns[0, 0, 0] = model.nv
    with pytest.raises(ValueError, match="columns has 27 in row 0"):
        assert_matches(solver, worlds)


def test_threads_change_no_bit(example, scene, monkeypatch, set_threads):
    model, worlds = scene("elliptic")
    monkeypatch.setattr(example, "CHUNK_BYTES", 1)
    found = set()
    for count in 1, 3:
        set_threads(count)
        solver = example.Newton(inertia(model, worlds), constraints(model, worlds))
        assert_matches(solver, worlds)
        found.add(solver.results.tobytes())
    assert len(found) == 1


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("cone", CONES)
def test_worlds_with_no_constraints(mujoco, example, scene, cone, form):
    ball = '<body pos="0 0 9"><freejoint/><geom size="0.1" condim="6"/></body>'
    text = f'<mujoco><worldbody><geom type="plane" size="9 9 1"/>{ball}</worldbody></mujoco>'
    model, worlds = scene(cone, form, 2, text)
    for counts in [0, 0], [0, 6 if cone == "elliptic" else 10]:
        given = constraints(model, worlds)
        assert given.J.count.tolist() == counts
        assert_matches(example.Newton(inertia(model, worlds), given), worlds, "qvel")
        worlds[1].qpos[2], worlds[1].qvel[2] = 0.09, 0
        mujoco.mj_forward(model, worlds[1])


def test_one_world_has_no_batch(scene):
    model, (data,) = scene("elliptic", worlds=1)
    one, batch = constraints(model, data), constraints(model, [data])
    assert one.J.batch is None
    np.testing.assert_array_equal(one.J @ data.qvel, (batch.J @ data.qvel[None])[0])
    for alone, stacked in zip(one[2:], batch[2:], strict=True):
        np.testing.assert_array_equal(alone, stacked[0], strict=True)


def test_what_is_not_a_models_constraints_is_refused(mujoco, scene):
    model, (data,) = scene("pyramidal", worlds=1)
    with pytest.raises(TypeError, match="model must be an MjModel"):
        constraints(data, data)
    with pytest.raises(TypeError, match=r"data\[1\] must be MuJoCo's own MjData"):
        constraints(model, [data, model])
    with pytest.raises(ValueError, match="data is empty"):
        constraints(model, [])
    with pytest.raises(ValueError, match="degrees of freedom"):
        constraints(mujoco.MjModel.from_xml_string("<mujoco/>"), data)
    with pytest.raises(ValueError, match=r"type mjtConstraint\(8\)"):
        constraints(model, SimpleNamespace(efc_type=np.array([0, 8]), qvel=data.qvel))


@pytest.mark.parametrize("cone", CONES)
def test_the_example_reports_its_difference(example, monkeypatch, capsys, cone):
    monkeypatch.setattr(sys, "argv", ["contact_newton.py", "--worlds", "8", "--cone", cone])
    example.main()
    assert float(capsys.readouterr().out.split()[-1].rstrip(".")) <= 1e-8
