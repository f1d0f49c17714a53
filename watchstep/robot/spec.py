"""`RobotSpec`: all that the package knows of a biped."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from watchstep.config import RobotConfig

REFERENCE_MASS, REFERENCE_LEG, REFERENCE_HEIGHT = 33.34, 0.666, 0.769
"""The G1's kilograms, and its hip's and its base's metres over the soles. Settings are stated for a robot like that."""


@dataclass(frozen=True, eq=False)
class Link:
    """A rigid body, and the hinge at its origin that joins it to its parent. The base has neither."""

    name: str
    parent: str
    joint: str
    axis: np.ndarray
    limits: np.ndarray  # rad
    torque: float  # N m
    position: np.ndarray  # in the parent
    rotation: np.ndarray  # likewise, as a rotation vector, with the joint at 0
    mass: float
    com: np.ndarray
    inertia: np.ndarray  # [3, 3], about the centre of mass
    armature: float
    shapes: np.ndarray  # [K, 7]: each capsule's radius and two ends; a sphere, if those are one point
    damping: float = 0.0  # of the joint itself, beside the motor's
    friction: float = 0.0  # likewise, in N m


@dataclass(frozen=True, eq=False)
class Motors:
    """Position control: torque = stiffness (target - q) - damping dq, target = default_pos + action_scale a."""

    default_pos: np.ndarray
    stiffness: np.ndarray
    damping: np.ndarray
    action_scale: np.ndarray


@dataclass(frozen=True, eq=False)
class RobotSpec:
    """A biped whose base has x forwards and z up.

    Its joints are in this order: the left leg's from the hip down, the right leg's, the waist's, and the rest.
    Joint j is that of `links[1 + j]`.
    """

    name: str
    links: list[Link]
    motors: dict[str, Motors]  # by `robot.motors`
    leg_joints: int  # of both legs
    waist_joints: int
    knee: int  # its place in a leg
    torso: str  # the link that takes loads and forces, and carries the camera
    camera: np.ndarray  # its position there
    soles: np.ndarray  # [2, 3], the middle of each in its foot link, where it is level. This is a foot's position
    sole_reach: np.ndarray  # [2], from there along and across to the points that tell whether it is supported
    stance: np.ndarray  # [2], the left foot's nominal xy from the base
    leg_actions: np.ndarray  # [action, joint] of the left leg, in radians per unit
    lift_pose: np.ndarray  # [joint], a bend of the left leg that keeps its sole level and under the hip
    mirror: np.ndarray  # [2, joints]: each joint's counterpart, and the sign between the two
    size: float = 1.0  # of its legs, as a share of the G1's. Lengths scale with this, and times with its root
    stature: float = 1.0  # of its base's height, likewise
    weight: float = 1.0  # of its mass, likewise
    overlaps: list[list[str]] | None = None  # links that never collide; None if only the lower legs ever do
    notes: list[str] = field(default_factory=list)  # what had to be assumed
    source: str = ""  # a checksum of the files that it was read from

    def __repr__(self) -> str:
        return f"RobotSpec({self.name}, {self.joints} joints, {self.mass:.1f} kg)"

    @property
    def joints(self) -> int:
        return len(self.links) - 1

    @functools.cached_property
    def joint_names(self) -> list[str]:
        return [link.joint for link in self.links[1:]]

    @functools.cached_property
    def joint_limits(self) -> np.ndarray:
        return np.array([link.limits for link in self.links[1:]])

    @property
    def torque_limits(self) -> np.ndarray:
        return np.array([link.torque for link in self.links[1:]])

    @property
    def mass(self) -> float:
        return sum(link.mass for link in self.links)

    @property
    def waist(self) -> slice:
        return slice(self.leg_joints, self.leg_joints + self.waist_joints)

    @property
    def feet(self) -> list[Link]:
        return [self.links[self.leg_joints // 2], self.links[self.leg_joints]]

    @property
    def shins(self) -> list[Link]:
        return [self.links[1 + self.knee], self.links[1 + self.leg_joints // 2 + self.knee]]

    @property
    def nominal_footholds(self) -> list[list[float]]:
        return [self.stance.tolist(), (self.stance * [1, -1]).tolist()]

    def index(self, link: str) -> int:
        return [each.name for each in self.links].index(link)

    def chain(self, link: Link) -> list[int]:
        """The joints from the base to a link."""
        return [*self.chain(self.links[self.index(link.parent)]), self.index(link.name) - 1] if link.parent else []

    def driven_joints(self, config: RobotConfig) -> int:
        """How many joints the policy moves: the first so many."""
        return self.leg_joints if config.driven == "legs" else self.joints

    def simulated_joints(self, config: RobotConfig) -> int:
        """How many joints the body has. The waist is never fused: a policy trained without it falls on the robot."""
        return self.waist.stop if config.body == "lab" else self.joints

    def in_base(self, link: Link, points: np.ndarray, joint_pos: np.ndarray) -> np.ndarray:
        """Carry `points` [P, 3] or [3] from a link's frame into the base's."""
        for joint in reversed(self.chain(link)):
            each = self.links[1 + joint]
            turn = Rotation.from_rotvec(each.rotation) * Rotation.from_rotvec(each.axis * joint_pos[joint])
            points = points @ turn.as_matrix().T + each.position
        return points

    def soles_in_base(self, joint_pos: np.ndarray) -> np.ndarray:
        return np.array([self.in_base(foot, sole, joint_pos) for foot, sole in zip(self.feet, self.soles, strict=True)])

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=np.ndarray.tolist, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> RobotSpec:
        def build(kind: Any, values: dict[str, Any]) -> Any:
            arrays = {name for name, hint in kind.__annotations__.items() if hint == "np.ndarray"}
            return kind(**{name: np.array(x) if name in arrays else x for name, x in values.items()})

        values = json.loads(text)
        values["links"] = [build(Link, link) for link in values["links"]]
        values["motors"] = {name: build(Motors, table) for name, table in values["motors"].items()}
        return build(cls, values)


def lumped(parts: Sequence[tuple[float, np.ndarray, np.ndarray]]) -> dict[str, Any]:
    """The `mass`, `com` and `inertia` of one body that is made of parts with those three, all in one frame."""
    mass = float(sum(part[0] for part in parts))
    com = sum(part[0] * part[1] for part in parts) / mass
    inertia = sum(
        own + m * ((at - com) @ (at - com) * np.eye(3) - np.outer(at - com, at - com)) for m, at, own in parts
    )
    return {"mass": mass, "com": com, "inertia": inertia}
