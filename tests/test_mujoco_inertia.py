"""`blocksolve.mujoco.inertia`, against MuJoCo's own products and solves."""

from types import SimpleNamespace

import numpy as np
import pytest

import blocksolve as bs
from blocksolve.mujoco import inertia
from tests.cuda_host.tools import require_module
from tests.oracles import assert_close, assert_solves

# A branching tree with a tendon's armature, a ball whose dofs are simple, and a slider.
SCENE = """
<mujoco>
  <option jacobian="{jacobian}"><flag contact="disable"/></option>
  <worldbody>
    <body><freejoint/><geom size="0.1"/></body>
    <body><joint type="slide"/><geom size="0.1"/></body>
    <body>
      <freejoint/><geom type="box" size="0.1 0.2 0.3" pos="0.05 0.1 0"/>
      <body pos="0.3 0 0">
        <joint name="hip" axis="0 1 0" armature="0.02"/><geom size="0.1" pos="0.2 0 0"/>
        <body pos="0.4 0 0"><joint name="knee"/><geom size="0.1" pos="0.2 0.1 0"/></body>
      </body>
      <body pos="0 0.3 0"><joint type="ball"/><geom size="0.1" pos="0 0.2 0.1"/></body>
    </body>
  </worldbody>
  <tendon>
    <fixed {armature}><joint joint="hip" coef="1"/><joint joint="knee" coef="-2"/></fixed>
  </tendon>
</mujoco>
"""


@pytest.fixture
def mujoco():
    return require_module("mujoco", "mujoco")


@pytest.fixture
def warp():
    return require_module("warp", "mujoco-warp")


def scene(mujoco, jacobian="auto"):
    armature = 'armature="0.5"' * hasattr(mujoco.MjModel, "tendon_armature")  # since 3.3.1
    return mujoco.MjModel.from_xml_string(SCENE.format(jacobian=jacobian, armature=armature))


def posed(mujoco, model, rng, data=None):
    data = data or mujoco.MjData(model)
    mujoco.mj_integratePos(model, data.qpos, rng.standard_normal(model.nv), 0.5)
    mujoco.mj_forward(model, data)
    return data


def dense(mujoco, model, data):
    M = np.empty((model.nv, model.nv))
    for row, unit in zip(M, np.eye(model.nv), strict=True):
        mujoco.mj_mulM(model, data, row, unit)
    return M


def assert_holds(M, expected):
    """Each world is as expected, and the factor, which reads the values its own way, agrees."""
    b = np.ones((M.batch, M.shape[0]), M.dtype)
    for world, x in enumerate(bs.solve(M, b)):
        stored = M.to_scipy(world).toarray()
        rounding = 30 * np.finfo(M.dtype).eps * abs(expected[world]).max()
        np.testing.assert_allclose(stored, expected[world], rtol=0, atol=rounding)
        assert_solves(stored, x, b[world])


def test_one_world_follows_the_simulation_and_solves_as_mujoco_does(mujoco, rng):
    model = scene(mujoco)
    data = posed(mujoco, model, rng)
    M = bs.mujoco.inertia(model, data)
    assert (type(M), M.batch) == (bs.CSR, None)
    F, force, expected = bs.factor(M), rng.standard_normal(model.nv), np.empty(model.nv)
    for _ in range(2):
        posed(mujoco, model, rng, data)
        whole = dense(mujoco, model, data)
        np.testing.assert_array_equal(M.to_scipy().toarray(), whole)
        mujoco.mj_solveM(model, data, expected[None], force[None])
        assert_close(F.factor_solve(M.data, force), expected, np.linalg.cond(whole))


@pytest.mark.parametrize(("container", "worlds"), [(list, 3), (tuple, 1), (iter, 2)])
def test_a_sequence_is_a_batch(mujoco, rng, container, worlds):
    model = scene(mujoco)
    datas = [posed(mujoco, model, rng) for _ in range(worlds)]
    M = inertia(model, container(datas))
    assert M.batch == worlds
    assert_holds(M, [dense(mujoco, model, data) for data in datas])


def test_a_model_with_no_joints_has_an_empty_matrix(mujoco):
    model = mujoco.MjModel.from_xml_string("<mujoco/>")
    assert inertia(model, mujoco.MjData(model)).shape == (0, 0)


@pytest.mark.parametrize("jacobian", ["dense", "sparse"])
def test_warps_data_is_shared_and_follows_its_kernels(mujoco, warp, rng, jacobian):
    """`jacobian` chooses the inertia's layout too, in the versions that have two."""
    mujoco_warp = require_module("mujoco_warp", "mujoco-warp")
    host = scene(mujoco, jacobian)
    first, second = (posed(mujoco, host, rng) for _ in range(2))
    with warp.ScopedDevice("cpu"):
        model, data = mujoco_warp.put_model(host), mujoco_warp.put_data(host, first, nworld=2)
        M, with_host_model = inertia(model, data), inertia(host, data)
        assert (M.batch, M.dtype) == (2, np.float32)
        assert M.data.ctypes.data == (data.M if hasattr(data, "M") else data.qM).ptr
        assert_holds(M, [dense(mujoco, host, first)] * 2)

        # Only the last stages are run, as each takes Warp seconds to compile.
        for field in "cinert", "cdof":
            getattr(data, field).numpy()[1] = getattr(second, field)
        mujoco_warp.crb(model, data)
        mujoco_warp._src.smooth.tendon_armature(model, data)
    for matrix in M, with_host_model:
        assert_holds(matrix, [dense(mujoco, host, pose) for pose in (first, second)])


def ancestry(model):
    """The rows and columns of `qM`: each dof, and then its ancestors."""
    for row in range(model.nv):
        column = row
        while column >= 0:
            yield row, column
            column = model.dof_parentid[column]


@pytest.mark.parametrize("padding", [0, 2, None], ids=["dense", "padded", "qM"])
def test_the_layouts_of_older_warps_are_shared_and_keep_the_trees_apart(mujoco, warp, rng, padding):
    model = scene(mujoco)
    expected = np.array([dense(mujoco, model, posed(mujoco, model, rng)) for _ in range(2)])
    if padding is None:
        stored = expected[:, None, *np.transpose(list(ancestry(model)))]
    else:
        stored = np.pad(expected, [(0, 0), (0, padding), (0, padding)])
    qM = warp.array(stored, dtype=float, device="cpu")
    M = inertia(model, SimpleNamespace(nworld=2, qM=qM, qvel=np.zeros((2, model.nv))))
    assert M.data.ctypes.data == qM.ptr
    assert_holds(M, expected)
    assert [block.size for block in bs.analyze(M).blocks] == [6, 1, 11]


def test_wrong_arguments_are_named(mujoco):
    model = scene(mujoco)
    data = mujoco.MjData(model)
    slider = "<body><joint type='slide'/><geom size='1'/></body>"
    small, unlike = (
        mujoco.MjData(
            mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{n * slider}</worldbody></mujoco>")
        )
        for n in (1, model.nv)
    )
    batched = SimpleNamespace(qvel=np.zeros((2, model.nv)), qM=np.zeros((2, 1, 1)))
    for arguments, error, message in [
        ((data, model), TypeError, "model must be an MjModel .* not MjData"),
        ((model, model), TypeError, "data must be an MjData, a sequence .* not MjModel"),
        ((model, [data, None]), TypeError, r"data\[1\] must be an MjData, not NoneType"),
        ((model, [batched]), TypeError, r"data\[0\] must be MuJoCo's own MjData"),
        ((model, []), ValueError, "at least one MjData"),
        ((model, small), ValueError, "data has 1 degrees of freedom, but the model has 18"),
        ((model, unlike), ValueError, "data has 18 inertia entries"),
        ((model, [data, unlike]), ValueError, r"data\[1\] has 18 inertia entries"),
    ]:
        with pytest.raises(error, match=message):
            inertia(*arguments)
