"""The map as the actor gets it in training: noisy for every robot, and for some with a real mapper's faults."""

from __future__ import annotations

import torch
from torch import Tensor

from watchstep.config import NoiseConfig
from watchstep.frames import rotate
from watchstep.perception.encoding import HOLE_DEPTH
from watchstep.task.state import Buffers, Dice, Snapshot

SHIFT, CELL_NOISE = 0.015, 0.02
"""On top of `noise.map_drift` and `noise.heights`, in metres: with the defaults, 3 cm each."""
TILT, YAW, LATE_S, GROWTH = 0.03, 0.05, 0.06, 0.04
OUTLIERS, OUTLIER_SIZE, BLIND_SPOT = 0.01, 0.3, 0.9


class FaultyMapper(Buffers):
    """Replaces the map of every `noise.faulty_every`-th robot. Each fault's size is drawn anew for each episode."""

    sizes: Tensor  # [N, 14], within +-1

    def __init__(self, noise: NoiseConfig, robots: int, dice: Dice) -> None:
        super().__init__()
        self.rows, self.dice = slice(None, None, noise.faulty_every), dice
        self.add(robots, dice.device, sizes=[14])

    def draw(self, mask: Tensor) -> None:
        self.put(mask, sizes=self.dice.uniform(*self.sizes.shape))

    def corrupt(self, heights: Tensor, now: Snapshot, x_h: Tensor, y_h: Tensor, drift: Tensor) -> None:
        """Overwrite those robots' rows of `heights` [N, P]."""
        rows, sizes = self.rows, self.sizes[self.rows, :, None]
        roll, pitch, yaw, late, grow_x, grow_y, noisy, spot_x, spot_y, spot, shadows = sizes[:, 3:].unbind(1)
        x_h, y_h, state = x_h[rows], y_h[rows], now.state
        base = (state.base_pos_w + drift)[rows, :, None] + SHIFT * sizes[:, :3]
        base = base - LATE_S * late.clamp(min=0)[:, None] * state.lin_vel_w[rows, :, None]
        x, y = rotate(x_h, y_h, *rotate(now.cos[rows, None], now.sin[rows, None], 1, YAW * yaw))
        x, y = x + base[:, 0], y + base[:, 1]
        here, beside = (now.atlas.height(now.tile[rows], x + k * grow_x, y + k * grow_y) for k in (0, GROWTH))
        ground, draw = torch.maximum(here, beside) - base[:, 2], self.dice.cells(*x.shape).mul_(2).sub_(1)
        ground.addcmul_(TILT * roll, y_h).addcmul_(TILT * pitch, x_h).addcmul_(CELL_NOISE * noisy.abs(), draw)
        ground.addcmul_(draw, draw.abs().gt_(1 - OUTLIERS * noisy), value=OUTLIER_SIZE)
        # A mapper has not seen the ground where the robot starts, and may see nothing down a hole.
        seen = x.sub_(spot_x / 2).square_().add_(y.sub_(spot_y / 2).square_()).ge_(BLIND_SPOT**2 * spot * spot.abs())
        seen *= ground.clone().ge_(torch.where(shadows > 0, -0.8 - HOLE_DEPTH, -torch.inf))
        heights[rows] = ground.mul_(seen).div_(seen)  # 0 / 0 is NaN
