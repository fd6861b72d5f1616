"""Thousands of puppets swing on blocksolve's accelerations, each checked against MuJoCo's own.

MuJoCo gives each world's inertia M and force f, and one call solves M a = f in all of them.

Run it with `python examples/mujoco_worlds.py`. It needs the `mujoco` package.
"""

import argparse
from typing import Any

import mujoco
import numpy as np
from _common import at_least, picture_path, progress, save_picture

import blocksolve as bs
from blocksolve.mujoco import inertia

TIME_STEP = 0.004
PICTURED_WORLDS = 200


def limb(side: float, height: float, length: float) -> str:
    """Two capsules, on a ball joint and a hinge."""
    capsule = f'<geom size="0.04" fromto="0 0 0 0 0 {-length}"/>'
    lower = f'<body pos="0 0 {-length}"><joint axis="0 1 0"/>{capsule}</body>'
    return f'<body pos="{side} 0 {height}"><joint type="ball"/>{capsule}{lower}</body>'


PUPPET = f"""
<mujoco>
  <size memory="32K"/>
  <option><flag contact="disable"/></option>
  <default><geom type="capsule"/><joint armature="0.01" damping="0.05"/></default>
  <worldbody>
    <body>
      <joint type="ball"/><geom size="0.01" fromto="0 0 0 0 0 -0.5"/>
      <body pos="0 0 -0.5">
        <joint type="ball"/><geom size="0.1" fromto="0 0 0 0 0 -0.5"/>
        {limb(-0.15, -0.05, 0.3)} {limb(0.15, -0.05, 0.3)}
        {limb(-0.08, -0.5, 0.4)} {limb(0.08, -0.5, 0.4)}
      </body>
    </body>
  </worldbody>
</mujoco>
"""


def release(model: Any, rng: np.random.Generator) -> Any:
    """A puppet that is held out sideways, with a small push of its own."""
    data = mujoco.MjData(model)
    data.qpos[:4] = np.cos(0.5), 0, np.sin(0.5), 0
    data.qvel[:] = 0.5 * rng.standard_normal(model.nv)
    mujoco.mj_forward(model, data)
    return data


def step(model: Any, worlds: list[Any], factor: Any) -> np.ndarray:
    """Advance by semi-implicit Euler, and return each world's relative difference from MuJoCo."""
    force = np.array([data.qfrc_smooth for data in worlds])
    acceleration = factor.factor_solve(inertia(model, worlds), force)
    expected = np.array([data.qacc for data in worlds])
    for data, change in zip(worlds, TIME_STEP * acceleration, strict=True):
        data.qvel += change
        mujoco.mj_integratePos(model, data.qpos, data.qvel, TIME_STEP)
        mujoco.mj_forward(model, data)
    return abs(acceleration - expected).max(axis=1) / abs(expected).max(axis=1)


def draw(figure: Any, model: Any, worlds: list[Any], differences: np.ndarray) -> None:
    scene, chart = figure.subplots(1, 2)
    shown = worlds[:PICTURED_WORLDS]
    centres = np.array([data.geom_xpos for data in shown])
    halves = np.array([data.geom_xmat[:, 2::3] for data in shown]) * model.geom_size[:, 1:2]
    x, _, z = np.stack([centres - halves, centres + halves]).transpose(3, 0, 1, 2)
    scene.plot(x.reshape(2, -1), z.reshape(2, -1), color="C0", alpha=0.08)
    scene.plot(x[:, 0], z[:, 0], "o-", color="black", markersize=3)
    scene.set(aspect="equal", xlabel="x (m)", ylabel="z (m)")
    scene.set_title(f"{len(shown)} of {len(worlds)} worlds")

    times = TIME_STEP * np.arange(len(differences))
    chart.semilogy(times, differences.max(axis=1), label="worst world")
    chart.semilogy(times, np.median(differences, axis=1), label="median")
    chart.set(xlabel="time (s)", title="Relative difference from MuJoCo")
    chart.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--worlds", type=at_least(1), default=2048)
    parser.add_argument("--steps", type=at_least(1), default=150)
    parser.add_argument("--output", type=picture_path, default="mujoco_worlds.png")
    options = parser.parse_args()

    model, rng = mujoco.MjModel.from_xml_string(PUPPET), np.random.default_rng(0)
    worlds = [release(model, rng) for _ in range(options.worlds)]
    print("Analysing. The first run also compiles the kernels, which takes a while.")
    factor = bs.factor(inertia(model, worlds))
    print(factor.plan)
    differences = np.array([step(model, worlds, factor) for _ in progress(options.steps)])

    print(f"\n{options.worlds} worlds took {options.steps} steps.")
    print(f"The largest difference from MuJoCo's accelerations is {differences.max():.1e}.")
    save_picture(options.output, draw, model, worlds, differences)
    condition = np.linalg.cond(inertia(model, worlds[0]).to_scipy().toarray())
    if not differences.max() < model.nv * condition * np.finfo(float).eps:
        raise SystemExit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
