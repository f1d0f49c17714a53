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
        ground, draw = torch.maximum(here, beside) - base[:, 2], self.dice.uniform(*x.shape)
        ground += TILT * (roll * y_h + pitch * x_h) + CELL_NOISE * noisy.abs() * draw
        ground += OUTLIER_SIZE * draw * (draw.abs() > 1 - OUTLIERS * noisy)
        # A mapper has not seen the ground where the robot starts, and may see nothing down a hole.
        unseen = (spot > 0) & ((x - spot_x / 2).square() + (y - spot_y / 2).square() < (BLIND_SPOT * spot).square())
        heights[rows] = ground.masked_fill(unseen | ((shadows > 0) & (ground < -0.8 - HOLE_DEPTH)), torch.nan)
