"""Raibert's heuristic: the foothold that a model-based controller would choose."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from watchstep.frames import rotate
from watchstep.perception.model import NOMINAL_STANCE
from watchstep.robot.gait_clock import SWING

NOMINAL_PERIOD = 0.8
FEEDBACK_GAIN = 0.03


def time_to_touchdown(phase: Tensor, period: float) -> Tensor:
    """Seconds [N, 2] until the left and the right foot land, by the clock. The left swings in its first half.

    With no clock (`period` 0) the phase is unknown, so both get the mean wait of a nominal gait.
    """
    if not period:
        return phase.new_full((len(phase), 2), NOMINAL_PERIOD / 2)
    return (torch.stack([-phase, 0.5 - phase], dim=1) + SWING[1] / 2) % 1 * period


def raibert_footholds(
    velocity: Tensor, command: Tensor, phase: Tensor, period: float, hip: Sequence[float] = NOMINAL_STANCE[0]
) -> Tensor:
    """Predict each foot's next touchdown [N, 2, 2], in the heading frame. `hip` is the left one's xy.

        p = R(w t) p_hip + v t + v T_stance / 2 + k (v - v_command)

    The hip is carried forward for the time t until touchdown, at the velocity v and the commanded yaw rate w.
    The foot then lands half a stance's travel ahead of it, and further still when the robot is too fast.
    """
    wait = time_to_touchdown(phase, period)
    stance_time = (period or NOMINAL_PERIOD) * (1 - (SWING[1] - SWING[0]) / 2)
    turn, side = command[:, 2:] * wait, (1 - 2 * torch.arange(2, device=wait.device)) * hip[1]
    hips = torch.stack(rotate(torch.full_like(side, hip[0]), side, turn.cos(), turn.sin()), dim=-1)
    correction = FEEDBACK_GAIN * (velocity - command[:, :2])
    return hips + velocity[:, None] * (wait[..., None] + stance_time / 2) + correction[:, None]
