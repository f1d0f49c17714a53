"""Training observations: the actor's, with noise, and the critic's, without."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from watchstep.config import Config
from watchstep.perception.observer import Observation, Observer, mirror_cells
from watchstep.perception.proprioception import Readings
from watchstep.perception.sampler import PatchSampler
from watchstep.robot.mirror import Mirror, mirror_points
from watchstep.task.mapper import FaultyMapper
from watchstep.task.state import Dice

if TYPE_CHECKING:
    from watchstep.task.task import Task

SOLE_MIRROR = [5, 7, 6, 9, 8, 0, 2, 1, 4, 3]  # SOLE_POINTS of the other foot, inside for outside


class Senses(nn.Module):
    """Whatever the method, the critic sees the true state, the soles, the filters behind the rewards, and a map.

    Where the actor is told of the footing, so is the critic.
    """

    def __init__(self, config: Config, observer: Observer, robots: int, dice: Dice) -> None:
        super().__init__()
        self.config, self.observer, self.dice = config, observer, dice
        seen, noise, joints = config.observation, config.noise, observer.drive.actions
        self.mapper = FaultyMapper(noise, robots, dice) if noise.faulty_every else None
        self.critic_map = PatchSampler(seen.critic_cells, seen.critic_cells, seen.critic_resolution)
        self.mirror_hidden = Mirror(mirror_points(2, [1]), (SOLE_MIRROR, 1), (range(3), [1, -1, -1]))
        widths = [noise.lin_vel, noise.ang_vel, noise.gravity, 0, noise.joint_pos, noise.joint_vel]
        self.sizes = [3, 3, 3, 3, joints, joints]
        self.widths = torch.tensor(widths).float().repeat_interleave(torch.tensor(self.sizes)).to(dice.device)

    def forward(self, task: Task, critic: bool) -> tuple[Observation, Tensor | None]:
        """Return the actor's observation and, if asked for, the critic's."""
        now, command, tick, action, disturbances = task.now, task.command, task.tick, task.action, task.disturbances
        observer, state, joints, noise = self.observer, now.state, self.sizes[-1], self.config.noise
        true = Readings(
            now.lin_vel_b,
            state.ang_vel_b,
            now.gravity_b,
            command,
            state.joint_pos[:, :joints],
            state.joint_vel[:, :joints],
        )
        values = torch.cat(true, dim=1)
        noisy = Readings(*values.addcmul(self.dice.uniform(*values.shape), self.widths).split(self.sizes, dim=1))

        def noisy_map(x_h: Tensor, y_h: Tensor) -> Tensor:
            heights, draw = now.map_heights(x_h, y_h, disturbances.map_drift), self.dice.cells(*x_h.shape)
            if self.mapper:
                self.mapper.corrupt(heights, now, x_h, y_h, disturbances.map_drift)
            heights.add_(draw, alpha=2 * noise.heights).sub_(noise.heights)
            if noise.unknown_cells:
                known = draw.ge_(disturbances.unknown_share[:, None])
                heights.mul_(known).div_(known)  # 0 / 0 is NaN, and far quicker than a mask
            return heights

        body = observer.proprioception(true, tick, action, now.feet_b)
        seen = observer(noisy, noisy_map, tick, action, body if self.config.fpm.noise_free else None)
        if not critic:
            return seen, None
        hidden = torch.cat([now.contact, 4 * now.sole_gap.flatten(1).clamp(-0.25, 0.25), 4 * task.smooth_error], dim=1)
        hidden = self.mirror_hidden(hidden, observer.drive.mirrored(tick))
        patch = self.critic_map(observer.source(now.map_heights, tick), command.new_zeros(len(command), 1, 2))
        cells = observer.encode(patch, body)
        return seen, torch.cat([body.proprio, hidden, cells, *seen.footing], dim=1)

    def critic_mirror(self) -> Mirror:
        """The exchange of left and right in the critic's observation, for a policy without a clock."""
        cells = mirror_cells(self.critic_map, 1, self.observer.channels)
        return Mirror(
            self.observer.proprioception.mirror_unclocked.part,
            self.mirror_hidden.part,
            cells,
            *self.observer.mirror_footing(),
        )
