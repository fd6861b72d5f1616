"""Inertia matrices from MuJoCo, against MuJoCo's own solver."""

from typing import NamedTuple

import numpy as np
import pytest

import blocksolve as bs
from tests.cuda_host.tools import require_module
from tests.oracles import assert_close, assert_product, assert_solves
from tests.targets import fetch


def link(position, axes, end, children=""):
    """A capsule on a hinge for each of `axes`."""
    directions = {"x": "1 0 0", "y": "0 1 0", "z": "0 0 1"}
    joints = "".join(f'<joint axis="{directions[axis]}" armature="0.01"/>' for axis in axes)
    capsule = f'<geom type="capsule" size="0.05" fromto="0 0 0 {end}"/>'
    return f'<body pos="{position}">{joints}{capsule}{children}</body>'


def free_body(geom, children=""):
    return f"<body><freejoint/><geom {geom}/>{children}</body>"


def humanoid():
    shin = link("0 0 -0.4", "y", "0 0 -0.35", link("0 0 -0.35", "xy", "0.15 0 0"))
    legs = "".join(link(f"0 {y} -0.1", "xzy", "0 0 -0.4", shin) for y in (-0.1, 0.1))
    waist = link("0 0 -0.25", "zy", "0 0 -0.15", link("0 0 -0.15", "x", "0 0 -0.1", legs))
    forearm = link("0.25 0 0", "z", "0.25 0 0")
    arms = "".join(link(f"0 {y} 0.1", "xy", "0.25 0 0", forearm) for y in (-0.2, 0.2))
    return free_body('type="box" size="0.1 0.18 0.2"', waist + arms)


def rope(links):
    return link("0.1 0 0", "yz", "0.1 0 0", rope(links - 1)) if links else ""


def scene():
    """Two humanoids, a rope on a wall, lopsided boxes, and balls whose inertia is diagonal."""
    box = free_body('type="box" size="0.1 0.2 0.3" pos="0.05 0.1 0.02" euler="10 20 30"')
    return 2 * (humanoid() + 3 * box + free_body('size="0.1"')) + rope(6)


MODELS = {"humanoid": humanoid(), "scene": scene(), "long rope": rope(50)}


class Poses(NamedTuple):
    M: bs.CSR  # lower triangles, as MuJoCo stores them
    dense: np.ndarray
    force: np.ndarray
    acceleration: np.ndarray


def random_poses(name, count, rng):
    mujoco = require_module("mujoco", "mujoco")
    model = mujoco.MjModel.from_xml_string(
        f"<mujoco><option><flag contact='disable'/></option>"
        f"<worldbody>{MODELS[name]}</worldbody></mujoco>"
    )
    data, n = mujoco.MjData(model), model.nv
    live = bs.mujoco.inertia(model, data)
    values, dense = np.empty((count, live.nnz)), np.empty((count, n, n))
    force, acceleration = rng.standard_normal((count, n)), np.empty((count, n))
    for world in range(count):
        mujoco.mj_integratePos(model, data.qpos, rng.standard_normal(n), 0.3)
        mujoco.mj_forward(model, data)
        values[world] = live.data
        mujoco.mj_solveM(model, data, acceleration[world, None], force[world, None])
        for column, unit in zip(dense[world], np.eye(n), strict=True):
            mujoco.mj_mulM(model, data, column, unit)
    return Poses(live.with_values(values), dense, force, acceleration)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("method", ["auto", "dense", "sparse"])
def test_accelerations_are_mujocos(target, rng, name, method):
    poses = random_poses(name, 3, rng)
    x = target.solve(target.factor(poses.M, method=method), poses.force)
    for world, dense in enumerate(poses.dense):
        assert_solves(dense, x[world], poses.force[world])
        assert_close(x[world], poses.acceleration[world], np.linalg.cond(dense))


@pytest.mark.parametrize("name", MODELS)
def test_products_are_mujocos(target, rng, name):
    poses = random_poses(name, 2, rng)
    assert_product(
        target.multiply(poses.M.to(target.device), poses.force), poses.dense, poses.force
    )


@pytest.mark.parametrize("name", MODELS)
def test_inertia_has_no_fill(rng, name):
    M = random_poses(name, 1, rng).M
    assert bs.analyze(M, method="sparse").nnz == M.nnz


def test_each_body_of_a_scene_gets_the_class_that_suits_it(rng):
    blocks = bs.analyze(random_poses("scene", 1, rng).M).blocks
    half = [("sparse", 27)] + [("dense", 6)] * 3 + [("diagonal", 1)] * 6
    assert [(block.kind, block.size) for block in blocks] == 2 * half + [("dense", 12)]


def test_an_engines_loop(target, rng, dtype):
    first = random_poses("humanoid", 19, rng)
    F = target.factor(bs.CSR(first.M, dtype=dtype), errors="status")
    values, force, out = (target.blank(a.shape, dtype) for a in (first.M.data, *[first.force] * 2))
    for _ in range(3):
        poses = random_poses("humanoid", 19, rng)
        target.overwrite(values, poses.M.data.astype(dtype))
        target.overwrite(force, poses.force.astype(dtype))
        F.factor_solve(values, force, out=out)
        for world in zip(poses.dense, fetch(out), poses.force, strict=True):
            assert_solves(*world)
