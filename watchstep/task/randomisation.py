"""How the robots differ from each other, and what pushes them about."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from watchstep.config import STEP_DT, Config
from watchstep.robot import g1
from watchstep.task.state import Buffers, Dice

ASSIST_GONE_AT_LEVEL = 4


class Variation(NamedTuple):
    """Drawn once per robot. A host applies it to its models."""

    friction: Tensor  # [N]
    mass_scale: Tensor  # [N, 30], by link
    torso_com: Tensor  # [N, 3], a shift
    gain_scale: Tensor  # [N, 2, 12], of the legs' stiffness and damping


def draw_variation(config: Config, robots: int, dice: Dice) -> Variation:
    spread = config.randomisation
    mass_scale = 1 + spread.link_mass * dice.uniform(robots, len(g1.LINKS))
    mass_scale[:, g1.WAIST.stop] *= 1 + spread.torso_mass * dice.uniform(robots)
    return Variation(
        dice.uniform(robots, low=min(spread.friction), high=max(spread.friction)),
        mass_scale,
        spread.torso_com * dice.uniform(robots, 3),
        1 + spread.leg_gains * dice.uniform(robots, 2, g1.LEG_JOINTS),
    )


class Disturbances(Buffers):
    """Drawn anew for each episode."""

    delay: Tensor  # [N], in physics steps
    map_drift: Tensor  # [N, 3]
    unknown_share: Tensor  # [N]
    steady_force: Tensor  # [N, 3]
    next_push: Tensor  # [N], in control steps

    def __init__(self, config: Config, robots: int, dice: Dice) -> None:
        super().__init__()
        self.config, self.noise, self.dice = config.randomisation, config.noise, dice
        self.max_delay = math.floor(self.config.max_delay / STEP_DT * config.robot.substeps + 1e-6)
        self.push_every = round(self.config.push_every_s / STEP_DT)
        self.has_force = bool(self.config.steady_force or self.config.assist)
        self.add(robots, dice.device, delay=[], map_drift=[3], unknown_share=[], steady_force=[3], next_push=[])

    def draw(self, mask: Tensor) -> None:
        delay, unknown, push = self.dice.share(3, len(mask))
        drift, force = self.dice.uniform(2, len(mask), 3)
        self.put(
            mask,
            delay=(delay * (self.max_delay + 1)).floor(),
            unknown_share=(2 * unknown - 1).clamp(min=0) * self.noise.unknown_cells,
            next_push=((0.2 + push) * self.push_every).ceil(),
            map_drift=drift * self.noise.map_drift,
            steady_force=force * self.config.steady_force,
        )

    def push(self) -> Tensor:
        """Count down one control step, and return the change [N, 2] in each base's velocity: mostly zero."""
        self.next_push -= 1
        due = self.next_push <= 0
        self.next_push += due * self.push_every
        return self.dice.uniform(len(due), 2) * (due * self.config.push_speed)[:, None]

    def torso_force(self, mean_level: Tensor) -> Tensor | None:
        """The steady force and the assist [N, 3], in the world; None if the config has neither."""
        if not self.has_force:
            return None
        force = self.steady_force.clone()
        force[:, 2] += self.config.assist * g1.MASS * 9.81 * (1 - mean_level / ASSIST_GONE_AT_LEVEL).clamp(0, 1)
        return force
