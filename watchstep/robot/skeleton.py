"""An MJCF file's robot in its default pose: its hinges in our order, and everything in its base's frame."""

from __future__ import annotations

import mujoco
import numpy as np

from watchstep.errors import InputError, unknown
from watchstep.robot import shapes
from watchstep.robot.robot_file import RobotFile

BASE = -1
"""Stands for the base, where a link is named by its joint's number."""
WAIST_SHARE = 0.2
"""A joint with this share of the mass on each side of it belongs to the waist."""
MAX_JOINTS = 200


class Skeleton:
    """Joints are numbered in the order of `RobotSpec`, and arrays have a row for each."""

    def __init__(self, model: mujoco.MjModel, file: RobotFile) -> None:
        self.model, self.data, self.base = model, mujoco.MjData(model), self._body(model, "base", file.base)
        root = model.body_rootid[self.base]
        if model.body_weldid[self.base] != model.body_weldid[root]:
            raise InputError(f"base must be the top body, {model.body(root).name}; {file.base} hangs from a joint.")
        self.bodies: list[int] = np.flatnonzero(model.body_rootid == root).tolist()
        self.ids = [j for j in range(model.njnt) if model.jnt_bodyid[j] in self.bodies[1:]]
        if len(self.ids) > MAX_JOINTS:
            raise InputError(f"mjcf has {len(self.ids)} joints; the limit is {MAX_JOINTS}.")
        self.feet = [self._body(model, "feet", name) for name in file.feet]
        legs = self._legs(file)
        self.ids = [j for j in self.ids if model.jnt_type[j] == mujoco.mjtJoint.mjJNT_HINGE]  # any others are rigid
        if unnamed := [j for j in self.ids if not model.joint(j).name]:
            raise InputError(f"mjcf: a joint of the body {model.body(model.jnt_bodyid[unnamed[0]]).name} has no name.")
        pose = np.nan_to_num(file.by_joint("default_joint_pos", self.names))
        self.data.qpos[model.jnt_qposadr[self.ids]] = pose
        mujoco.mj_forward(model, self.data)
        self.turn, self.origin = self.data.xmat[self.base].reshape(3, 3), self.data.xpos[self.base]
        left, right = self.local(self.data.xpos[self.feet])
        hips = self.local(self.data.xanchor[[leg[0] for leg in legs]])
        if abs(hips[0, 0] - hips[1, 0]) > abs(left[1] - right[1]) / 2 or max(left[2], right[2]) > 0:
            raise InputError(f"base: the frame of {file.base} must have x forwards and z up, with the feet below it.")
        if left[1] < right[1]:
            legs, self.feet = legs[::-1], self.feet[::-1]
        share = model.body_subtreemass[model.jnt_bodyid] / model.body_subtreemass[root]
        others = [j for j in self.ids if j not in legs[0] + legs[1]]
        waist = [j for j in others if share[j] >= WAIST_SHARE or j in self._above(self.feet[0])]
        self.ids = [*legs[0], *legs[1], *waist, *(j for j in others if j not in waist)]
        self.links = {body: self.ids.index(above[-1]) if (above := self._above(body)) else BASE for body in self.bodies}
        self.leg, self.waist = len(legs[0]), len(waist)
        self.pose, self.dofs = self.data.qpos[model.jnt_qposadr[self.ids]], model.jnt_dofadr[self.ids]
        self.anchors, self.axes = self.local(self.data.xanchor[self.ids]), self.data.xaxis[self.ids] @ self.turn
        self.limits = np.where(model.jnt_limited[self.ids, None], model.jnt_range[self.ids], [-np.pi, np.pi])
        for name, angle, (low, high) in zip(self.names, self.pose, self.limits, strict=True):
            if not low - 1e-6 <= angle <= high + 1e-6:
                raise InputError(f"default_joint_pos puts {name} at {angle:g}, outside its {low:g} to {high:g} rad.")

    @property
    def names(self) -> list[str]:
        return [self.model.joint(j).name for j in self.ids]

    def local(self, points_w: np.ndarray) -> np.ndarray:
        return (points_w - self.origin) @ self.turn

    def from_body(self, body: int, points: np.ndarray) -> np.ndarray:
        return self.local(points @ self.data.xmat[body].reshape(3, 3).T + self.data.xpos[body])

    def link_of(self, body: int) -> int:
        """The link that a body is part of."""
        return self.links[body]

    def parent_of(self, joint: int) -> int:
        above = self._above(self.model.jnt_bodyid[self.ids[joint]])
        place = above.index(self.ids[joint])
        return self.ids.index(above[place - 1]) if place else BASE

    def link_name(self, link: int) -> str:
        """Its body's. Between several joints of one body lie links without mass."""
        body = self.base if link == BASE else self.model.jnt_bodyid[self.ids[link]]
        name = self.model.body(body).name
        return name if name and self.link_of(body) == link else f"{name}:{self.names[link]}"

    def masses(self, link: int) -> list[tuple[float, np.ndarray, np.ndarray]]:
        """The mass, centre of mass and inertia of each body of a link."""
        parts = []
        for body in (body for body in self.bodies if self.link_of(body) == link):
            axes = self.turn.T @ self.data.ximat[body].reshape(3, 3)
            inertia = axes * self.model.body_inertia[body] @ axes.T
            parts.append((self.model.body_mass[body], self.local(self.data.xipos[body]), inertia))
        return parts

    def surfaces(self, link: int) -> list[np.ndarray]:
        """Points on each of a link's geoms that collide or, if none does, on the others."""
        model = self.model
        geoms = [g for g, body in enumerate(model.geom_bodyid) if self.links.get(body) == link]
        solid = [g for g in geoms if model.geom_contype[g] or model.geom_conaffinity[g] or g in model.pair_geom1]
        solid += [g for g in geoms if g in model.pair_geom2 and g not in solid]
        return [self.local(shapes.surface(model, self.data, geom)) for geom in solid or geoms]

    def stated_torques(self) -> np.ndarray:
        """The limit that the file gives each joint, on the joint or on its actuator; infinite if there is none."""
        model = self.model
        limits = np.where(model.jnt_actfrclimited, abs(model.jnt_actfrcrange).min(1), np.inf)
        for k in np.flatnonzero(model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT):
            motor, joint = model.actuator(k), model.actuator_trnid[k, 0]
            forces = [abs(motor.forcerange).min()] if motor.forcelimited[0] else []
            if motor.ctrllimited[0] and not motor.biastype[0]:
                forces.append(abs(motor.ctrlrange * motor.gainprm[0]).min())
            limits[joint] = min([limits[joint], *(force * abs(motor.gear[0]) for force in forces)])
        return limits[self.ids]

    def inertias(self) -> tuple[np.ndarray, np.ndarray]:
        """What each joint has to turn with the other joints locked, and with them free."""
        matrix = np.zeros((self.model.nv, self.model.nv))
        for row, unit in zip(matrix, np.eye(self.model.nv), strict=True):
            mujoco.mj_mulM(self.model, self.data, row, unit)
        return matrix.diagonal()[self.dofs], 1 / np.linalg.pinv(matrix).diagonal()[self.dofs]

    def _above(self, body: int) -> list[int]:
        """MuJoCo's numbers of the joints from the base down to a body."""
        own = [j for j in self.ids if self.model.jnt_bodyid[j] == body]
        return self._above(self.model.body_parentid[body]) + sorted(own) if body else []

    def _legs(self, file: RobotFile) -> list[list[int]]:
        model, chains = self.model, [self._above(foot) for foot in self.feet]
        legs = [[j for j in chain if j not in other] for chain, other in zip(chains, chains[::-1], strict=True)]
        for name, leg in zip(file.feet, legs, strict=True):
            if len(leg) not in (5, 6) or len(leg) != len(legs[0]):
                joints = ", ".join(model.joint(j).name for j in leg) or "none"
                raise InputError(f"feet: both legs need five joints, or both six. That of {name} has {joints}.")
        for j in self.ids:
            name, in_leg = model.joint(j).name, set(self._above(model.jnt_bodyid[j])) & {*legs[0], *legs[1]}
            if in_leg and j not in legs[0] + legs[1]:
                raise InputError(f"feet: the joint {name} is in a leg, but not between {file.base} and a foot.")
            if j in chains[0] + chains[1] and model.jnt_type[j] != mujoco.mjtJoint.mjJNT_HINGE:
                raise InputError(f"mjcf: the joint {name} is in a leg, and is not a hinge.")
        return legs

    @staticmethod
    def _body(model: mujoco.MjModel, key: str, name: str) -> int:
        bodies = {model.body(body).name: body for body in range(1, model.nbody)}
        if name not in bodies:
            raise InputError(f"{key}: {unknown('body', name, bodies)}")
        return bodies[name]
