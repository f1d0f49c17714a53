"""Course holding: a correction of the command that steers out the small errors which velocity tracking adds up."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from watchstep.config import STEP_DT
from watchstep.frames import rotate
from watchstep.robot.gait_clock import moving

MEMORY_S, FURTHEST = 20.0, 0.3


def hold_course(
    command: Tensor, velocity_h: Tensor, yaw_rate: Tensor, strayed: Tensor, gain: float
) -> tuple[Tensor, Tensor]:
    """Return the command [N, 3] to follow, and the next `strayed`.

    `strayed` [N, 3] is how far the robot is beside the commanded path, in x, y and yaw, by its own reckoning. Ground
    lost along the path is not made up, since a robot that slows down has its reasons.
    """
    aside, turned, walking = strayed[:, :2], strayed[:, 2], moving(command)[:, None]
    cos, sin = turned.cos(), turned.sin()
    wanted = command[:, :2] - gain * aside
    steered = torch.stack([*rotate(wanted[:, 0], wanted[:, 1], cos, -sin), command[:, 2] - 2 * gain * turned], dim=1)
    aside = aside + STEP_DT * torch.stack(rotate(velocity_h[:, 0], velocity_h[:, 1], cos, sin), dim=1)
    along = nn.functional.normalize(command[:, :2], dim=1)
    aside = aside - along * (aside * along).sum(1, keepdim=True)
    strayed = torch.cat([aside, (turned + STEP_DT * (yaw_rate - command[:, 2]))[:, None]], dim=1)
    kept = (strayed * (1 - STEP_DT / MEMORY_S)).clamp(-FURTHEST, FURTHEST)
    return torch.where(walking & moving(steered)[:, None], steered, command), torch.where(walking, kept, 0.0)
