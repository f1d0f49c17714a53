"""The task's phases. A host calls them once per control step, in this order:

act -> (physics) -> judge -> reward -> reset, for finished robots -> observe

They pick robots by mask, and never read a value back, so that on a GPU a step does not wait for the host.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from watchstep.config import STEP_DT, Config
from watchstep.frames import rotate
from watchstep.perception.observer import Observation, Observer
from watchstep.robot import g1
from watchstep.robot.drive import moving
from watchstep.robot.kinematics import Legs, standing_height
from watchstep.task.commands import Commands
from watchstep.task.curriculum import Course
from watchstep.task.randomisation import Disturbances, draw_variation
from watchstep.task.rewards import TERMS
from watchstep.task.senses import Senses
from watchstep.task.state import SOLE_POINTS, Buffers, Dice, RobotState, Snapshot
from watchstep.terrain.tile import MARGIN

EXPLODED = 1e3
"""A position or velocity past this, like one that is not finite, means that the physics has blown up."""
SPAN = (-0.2, 0.4)
"""The slope along the command is taken between these distances from the base."""


class Task(Buffers):
    """N robots following velocity commands over a course."""

    action: Tensor  # of the real joints, not mirrored
    tick: Tensor  # the gait clock
    age: Tensor  # control steps since the reset
    smooth_error: Tensor  # velocity minus command, low-pass filtered
    steepness: Tensor  # likewise
    reach: Tensor
    covered: Tensor
    commanded: Tensor
    now: Snapshot
    before: Snapshot
    seen: Observation

    def __init__(self, config: Config, observer: Observer, course: Course, seed: int, device: str = "cpu") -> None:
        super().__init__()
        self.config, self.course, self.robots = config, course, len(course.tile)
        self.dice = Dice(seed, device)
        self.variation = draw_variation(config, self.robots, self.dice)
        self.commands = Commands(config.commands, self.robots, self.dice)
        self.disturbances = Disturbances(config, self.robots, self.dice)
        self.senses, self.legs = Senses(config, observer, self.robots, self.dice), Legs(SOLE_POINTS)
        self.observer, self.drive = observer, observer.drive
        self.device = device
        self.add(self.robots, device, action=[self.drive.actions], smooth_error=[3])
        self.add(self.robots, device, tick=[], age=[], steepness=[], reach=[], covered=[], commanded=[])
        self.to(device)
        course.atlas.to(device)
        motors = g1.MOTORS[config.robot.motors]
        self.motor_constants = torch.tensor(np.stack([motors.stiffness, motors.damping, g1.TORQUE_LIMITS])).to(
            self.tick
        )
        self.start_height = standing_height(motors.default_pos) + 0.005
        across = torch.tensor([-0.17, -0.12, -0.07, 0.07, 0.12, 0.17])
        self.stance = torch.cartesian_prod(torch.linspace(-0.09, 0.18, 7), across).T.to(device)  # under the feet
        self.span = self.tick.new_tensor(SPAN)
        self.smoothing = self.tick.new_tensor([0.1, 0.1, 0.04])
        self.max_age = round(config.episode.length_s / STEP_DT)
        self.terms = [name for name in TERMS if getattr(config.rewards, name)]
        self.weights = self.tick.new_tensor([getattr(config.rewards, name) for name in self.terms])[:, None]
        self.fell = self.exploded = torch.zeros(self.robots, dtype=torch.bool, device=device)

    @property
    def command(self) -> Tensor:
        return self.commands.value

    def act(self, action: Tensor) -> Tensor:
        """Take the actor's output, and return the joint targets [N, 29]."""
        self.previous_action, self.action = self.action, self.drive.unmirror(action, self.tick)
        self.tick = self.drive.advance(self.tick, self.command, action, self.now.lin_vel_b)
        self.haste = self.drive.haste(action)
        self.targets = self.drive.joint_targets(self.action, self.tick)
        return self.targets

    def judge(self, state: RobotState) -> tuple[Tensor, Tensor]:
        """Take the state after the physics, and return which episodes ended in a fall, and which ran out."""
        values = torch.cat([*state[:-2], state.foot_force_w.flatten(1) / EXPLODED], dim=1)
        self.exploded = ~(values.abs().amax(1) < EXPLODED)
        state = self.now.state.where(self.exploded, state)  # the last good state, so that all that follows is finite
        self.before, self.now = self.now, self._snapshot(state)
        now, episode = self.now, self.config.episode
        self.age += 1
        self.commands.steps_left -= 1
        yaw_rate = -(state.ang_vel_b * now.gravity_b).sum(1, keepdim=True)
        speed = self.command[:, :2].norm(dim=1, keepdim=True)
        direction = self.command[:, :2] / speed.clamp(min=1e-6)
        self.goal = (
            direction * self._sensible(speed, direction) if self.config.rewards.steep_speed else self.command[:, :2]
        )
        self.smooth_error.lerp_(
            torch.cat([now.velocity_h - self.goal, yaw_rate - self.command[:, 2:]], 1), self.smoothing
        )
        self.commanded += self.goal.norm(dim=1) * STEP_DT
        self.covered += (now.velocity_h * direction).sum(1) * STEP_DT
        self.reach = torch.maximum(self.reach, state.base_pos_w[:, :2].norm(dim=1))
        toppled = (now.gravity_b[:, 2] > -math.cos(episode.max_tilt)) | (now.pelvis_height < episode.min_height)
        self.fell = toppled | (now.lower_foot < now.atlas.rim[now.tile] - episode.hole_depth) | self.exploded
        left_tile = state.base_pos_w[:, :2].abs().amax(1) > now.atlas.extent / 2 - MARGIN
        return self.fell, ~self.fell & (left_tile | (self.age >= self.max_age))

    def _sensible(self, speed: Tensor, direction: Tensor) -> Tensor:
        """The speed [N, 1] that the rewards ask for. Hurrying on stairs pays for a moment, and ends in a fall."""
        now = self.now
        along = (
            now.map_heights(direction[:, :1] * self.span, direction[:, 1:] * self.span) + now.state.base_pos_w[:, 2:]
        )
        ground = along.nan_to_num().maximum(now.atlas.rim[now.tile, None])  # a hole is not a slope
        self.steepness.lerp_((ground[:, 1] - ground[:, 0]).abs() / (SPAN[1] - SPAN[0]), 0.1)
        on_stairs = self.config.rewards.steep_speed * (0.75 + 0.25 * direction[:, :1])
        return torch.minimum(speed, on_stairs * ((self.steepness[:, None] - 0.1) / 0.5).clamp(1e-3, 1).rsqrt())

    def reward(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the step's reward [N], and a report: each weighted term's mean per second, and how episodes stand."""
        self.deviation = self.now.state.joint_pos - self.drive.default_pos
        self.moving = moving(self.command)
        # Told to stand, it is not paid for steps: it would learn to topple, so that the clock lets it take them.
        self.swing = self.drive.swing(self.tick) * self.moving[:, None]
        terms = torch.stack([TERMS[name](self) for name in self.terms]) * self.weights
        total = terms.sum(0)
        report = {"reward_terms": terms.mean(1), "fell": self.fell, "exploded": self.exploded, "age": self.age.clone()}
        return (total.clamp(min=0) if self.config.rewards.floor_at_zero else total) * STEP_DT, report

    def reset(self, done: Tensor) -> RobotState:
        """Move the robots that are `done` [N] through the curriculum. The host places them in the state returned."""
        dice = self.dice
        unwalked = (self.max_age - self.age) * STEP_DT * self.command[:, :2].norm(dim=1)
        commanded = (self.commanded + self.fell * unwalked) * ~self.exploded * (self.age > 0)
        self.course.advance(done, self.reach, self.covered, commanded, self.fell, dice)
        for buffer in (*self.buffers(recurse=False), self.commands.steps_left):
            buffer.masked_fill_(done.view(-1, *[1] * (buffer.ndim - 1)), 0)
        self.disturbances.draw(done)
        if self.senses.mapper:
            self.senses.mapper.draw(done)
        xy = dice.uniform(self.robots, 2) * self.course.atlas.start_radius[self.course.tile, None]
        start = self.standing(xy, math.pi * dice.uniform(self.robots))
        start.joint_pos[:, : g1.LEG_JOINTS] += 0.03 * dice.uniform(self.robots, g1.LEG_JOINTS)
        return start

    def standing(self, xy: Tensor, yaw: Tensor) -> RobotState:
        """Every robot at rest in the default pose, just over the highest ground under its feet."""
        count, zero = self.robots, torch.zeros_like(yaw)
        x, y = rotate(self.stance[0], self.stance[1], yaw.cos()[:, None], yaw.sin()[:, None])
        ground = self.course.atlas.height(self.course.tile, xy[:, :1] + x, xy[:, 1:] + y).amax(1, keepdim=True)
        return RobotState(
            torch.cat([xy, ground + self.start_height], dim=1),
            torch.stack([(yaw / 2).cos(), zero, zero, (yaw / 2).sin()], dim=1),
            xy.new_zeros(count, 3), xy.new_zeros(count, 3),
            self.drive.default_pos.repeat(count, 1), xy.new_zeros(count, g1.JOINTS),
            xy.new_zeros(count, 2, 3), zero,
        )  # fmt: skip

    def observe(self, state: RobotState | None = None, critic: bool = True) -> dict[str, Tensor]:
        """Return the observations by group. Pass the `state` if it has changed since `judge`."""
        if state is not None:
            self.now = self._snapshot(state)
        self.commands.refresh(torch.atan2(self.now.sin, self.now.cos))
        self.seen, privileged = self.senses(self, critic)
        return {"policy": self.seen.actor} | ({} if privileged is None else {"critic": privileged})

    def footstep_frame(self) -> dict[str, Tensor]:
        """What `FootholdData` keeps of the moment last observed."""
        now = self.now
        return {
            "inputs": self.seen.fpm_inputs.contiguous(),
            "base_pos": now.state.base_pos_w.clone(),
            "heading": torch.stack([now.cos, now.sin], dim=1),
            "velocity": now.velocity_h,
            "command": self.command,
            "feet_pos": now.feet_w.contiguous(),
            "contact": now.contact,
            "phase": self.tick / max(self.drive.period, 1),
            "first": self.age == 0,
        }

    def get_extra_state(self) -> Any:
        return self.dice.generator.get_state()

    def set_extra_state(self, state: Any) -> None:
        self.dice.generator.set_state(state.cpu())

    def restore(self, state: RobotState) -> None:
        """Take up the host's state after robots were placed or a checkpoint was loaded, drawing no random numbers."""
        self.now = self._snapshot(state)

    def _snapshot(self, state: RobotState) -> Snapshot:
        return Snapshot(state, self.legs, self.course.atlas, self.course.tile)
