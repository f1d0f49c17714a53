"""Forward kinematics of the two legs, in torch, so that it is the same in training and in the exported graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn

from watchstep.robot import g1


class Legs(nn.Module):
    """Carries points fixed to the feet into the base frame.

    By Rodrigues' formula, the rotation across a joint is A + B cos q + C sin q for three constant matrices.
    The batch is the last axis inside, which keeps these 3 x 3 products vectorised.
    """

    terms: Tensor
    offsets: Tensor
    points: Tensor

    def __init__(self, points: Sequence[Sequence[float]] = (g1.SOLE,)) -> None:
        super().__init__()
        terms, offsets = np.zeros((3, 6, 3, 3, 2)), np.zeros((6, 3, 2))
        for index, link in enumerate(g1.LINKS[1 : 1 + g1.LEG_JOINTS]):
            leg, joint = divmod(index, 6)
            along, across = np.outer(link.axis, link.axis), np.cross(np.eye(3), link.axis)
            fixed = Rotation.from_rotvec(link.rotation).as_matrix()
            terms[:, joint, :, :, leg] = fixed @ np.stack([along, np.eye(3) - along, across])
            offsets[joint, :, leg] = link.position
        constants = {
            "terms": terms[..., None],  # [3, joint, row, column, leg, 1]
            "offsets": offsets[..., None],
            "points": np.array(points)[..., None, None],  # [P, 3, 1, 1]
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32), persistent=False)

    def forward(self, joint_pos: Tensor) -> Tensor:
        """Map joint positions [N, 12 or more] to points [N, foot, P, 3]; the left foot is first."""
        angles = joint_pos[:, : g1.LEG_JOINTS].reshape(-1, 2, 6).permute(2, 1, 0).contiguous()[:, None, None]
        rotations = self.terms[0] + self.terms[1] * angles.cos() + self.terms[2] * angles.sin()
        points = self.points
        for joint in reversed(range(6)):
            points = (rotations[joint] * points[:, None]).sum(2) + self.offsets[joint]
        return points.permute(3, 2, 0, 1)


def standing_height(joint_pos: np.ndarray) -> float:
    """The height of the upright pelvis over the lower sole."""
    return float(-Legs()(torch.tensor(joint_pos, dtype=torch.float32)[None])[..., 2].min())
