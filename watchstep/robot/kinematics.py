"""Forward kinematics of the two legs, in torch, so that it is the same in training and in the exported graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn

from watchstep.robot.spec import RobotSpec


class Legs(nn.Module):
    """Carries points of the soles, given by their `offsets` from each one's middle, into the base frame.

    By Rodrigues' formula, the rotation across a joint is A + B cos q + C sin q for three constant matrices.
    The batch is the last axis inside, which keeps these 3 x 3 products vectorised.
    """

    joints: Tensor
    terms: Tensor
    offsets: Tensor
    points: Tensor

    def __init__(self, robot: RobotSpec, offsets: Sequence[Sequence[float]] = ((0, 0, 0),)) -> None:
        super().__init__()
        chains = np.array([robot.chain(foot) for foot in robot.feet]).T  # with a waist's joints, if legs hang from it
        terms, positions = np.zeros((3, len(chains), 3, 3, 2)), np.zeros((len(chains), 3, 2))
        for (depth, leg), joint in np.ndenumerate(chains):
            link = robot.links[1 + joint]
            along, across = np.outer(link.axis, link.axis), np.cross(np.eye(3), link.axis)
            fixed = Rotation.from_rotvec(link.rotation).as_matrix()
            terms[:, depth, :, :, leg] = fixed @ np.stack([along, np.eye(3) - along, across])
            positions[depth, :, leg] = link.position
        constants = {
            "terms": terms[..., None],  # [3, depth, row, column, leg, 1]
            "offsets": positions[..., None],
            "points": (np.array(offsets)[..., None] + robot.soles.T)[..., None],  # [P, 3, leg, 1]
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32), persistent=False)
        self.register_buffer("joints", torch.tensor(chains.ravel()), persistent=False)

    def forward(self, joint_pos: Tensor) -> Tensor:
        """Map joint positions [N, joints] to points [N, foot, P, 3]; the left foot is first."""
        angles = joint_pos.T.index_select(0, self.joints).reshape(len(self.offsets), 1, 1, 2, -1)
        rotations = self.terms[0] + self.terms[1] * angles.cos() + self.terms[2] * angles.sin()
        points = self.points
        for depth in reversed(range(len(self.offsets))):
            points = (rotations[depth] * points[:, None]).sum(2) + self.offsets[depth]
        return points.permute(3, 2, 0, 1)
