"""MuJoCo scenes with contacts, and states of them."""

import copy
from typing import Any

import numpy as np

from bench.robots import HUMANOID

TOLERANCE = 1e-8
ARENA_BYTES_PER_DOF = 16_000
FLOOR = '<geom type="plane" size="9 9 1" contype="1" conaffinity="1"/>'


def humanoid(cone: str, boxes: int = 0) -> Any:
    """Our humanoid with limited joints, whose limbs collide, in a ring of boxes stacked by twos."""
    text = HUMANOID.read_text(encoding="utf-8").replace(' contype="0" conaffinity="0"', "")
    text = text.replace('<joint type="hinge"', '<joint type="hinge" range="-60 60" damping="1"')
    bodies = ""
    for k in range(boxes):
        angle = 4 * np.pi * (k // 2) / boxes
        bodies += _box(0.9 * np.cos(angle), 0.9 * np.sin(angle), k % 2)
    return _compile(text.replace("</worldbody>", f"{FLOOR}{bodies}</worldbody>"), cone)


def piles(cone: str, count: int = 8, height: int = 3, arms: int = 2) -> Any:
    """Stacks of boxes, which make islands, and fallen arms, whose contacts fit their trees."""
    bodies = "".join(_box(p % 4, p // 4, level) for p in range(count) for level in range(height))
    link = '<geom type="capsule" size="0.04" fromto="0 0 0 0.3 0 0"/>'
    joints = '<joint axis="0 1 0" range="-40 40"/><joint axis="0 0 1" range="-40 40"/>'
    chain = f'<body pos="0.3 0 0">{joints}{link}' * 6 + "</body>" * 6
    for arm in range(arms):
        bodies += f'<body pos="0 {-1 - arm} 0.1"><freejoint/>{link}{chain}</body>'
    return _compile(f"<mujoco><worldbody>{FLOOR}{bodies}</worldbody></mujoco>", cone)


def states(model: Any, worlds: int, steps: tuple[int, int], each: int = 16) -> list[Any]:
    """One `MjData` a world. A rollout starts with a kick, and gives `each` within these steps."""
    import mujoco

    rng, found = np.random.default_rng(0), []
    while len(found) < worlds:
        data = mujoco.MjData(model)
        data.qvel[:] = 0.3 * rng.standard_normal(model.nv)
        stops = np.sort(rng.choice(np.arange(*steps), min(each, worlds - len(found)), False))
        for count in np.diff(stops, prepend=0):
            mujoco.mj_step(model, data, int(count))
            found.append(copy.copy(data))
            mujoco.mj_forward(model, found[-1])
    return found


def _box(x: float, y: float, level: int) -> str:
    geom = f'<geom type="box" size="{0.2 - 0.03 * level} 0.15 0.1"/>'
    return f'<body pos="{x} {y} {0.1 + 0.2 * level}"><freejoint/>{geom}</body>'


def _compile(text: str, cone: str) -> Any:
    """With Newton's method, from a cold start."""
    import mujoco

    option = f'<option solver="Newton" cone="{cone}" tolerance="{TOLERANCE}" jacobian="sparse">'
    option += '<flag warmstart="disable"/></option>'
    spec = mujoco.MjSpec.from_string(text.replace("<worldbody>", f"{option}<worldbody>"))
    spec.memory = ARENA_BYTES_PER_DOF * spec.compile().nv
    return spec.compile()
