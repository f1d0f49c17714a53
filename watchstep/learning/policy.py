"""The finished policy: everything between the robot's readings and its joint targets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from watchstep.config import Config
from watchstep.frames import gravity_direction
from watchstep.learning.encoders import ENCODERS
from watchstep.learning.networks import Network
from watchstep.perception import footing
from watchstep.perception.observer import Observer
from watchstep.perception.sensors import Sensors, level
from watchstep.robot import robot_of
from watchstep.robot.course_holding import hold_course
from watchstep.robot.gait_clock import moving
from watchstep.robot.kinematics import Legs
from watchstep.robot.symmetry import mirror_feet


class Policy(nn.Module):
    """The observer and the actor. `forward` is the graph that is exported."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.observer, self.legs = config, Observer(config), Legs(robot_of(config.robot))
        noise = {"class_name": "GaussianDistribution", "init_std": config.ppo.initial_std, "std_type": "log"}
        encoder, actions = ENCODERS[self.observer.view.encoder](self.observer), self.observer.actions
        self.actor = Network("policy", self.observer.size, actions.outputs, config, encoder, distribution_cfg=noise)
        last = list(self.actor.mlp)[-1]
        with torch.no_grad():  # start at the default pose
            last.weight.mul_(0.1)
            last.bias.zero_()
        if config.observation.hints:
            self.actor.hint_head = nn.Linear(last.in_features, footing.SIZE)
        self.hold_course = config.robot.hold_course
        # The export's `state`: the clock, the last action, how far it has strayed, and the terms' histories.
        self.state_parts = [1, actions.joints, 3 * bool(self.hold_course), self.observer.history_size]
        self.state_size = sum(self.state_parts)

    def weights(self) -> dict[str, Any]:
        """The entries of a checkpoint that make the policy."""
        view = self.observer.view
        own = {key: value for key, value in view.state_dict().items() if not key.startswith("fpm.")}
        saved = {"actor_state_dict": self.actor.state_dict(), "view_state_dict": own}
        if self.observer.background:
            saved["background_state_dict"] = self.observer.background.state_dict()
        return saved | ({} if view.fpm is None else {"fpm_state_dict": view.fpm.state_dict()})

    def load_weights(self, saved: Mapping[str, Any]) -> None:
        fpm = {f"fpm.{key}": value for key, value in saved.get("fpm_state_dict", {}).items()}
        self.actor.load_state_dict(saved["actor_state_dict"])
        view = self.observer.view
        unstored = {} if saved.get("user_parts") is not None else self.weights()["view_state_dict"]  # published by 0.3
        view.load_state_dict({**unstored, **saved["view_state_dict"], **(fpm if view.fpm is not None else {})})
        if self.observer.background:
            self.observer.background.load_state_dict(saved["background_state_dict"])

    def forward(
        self,
        base_lin_vel: Tensor,
        base_ang_vel: Tensor,
        base_quat: Tensor,
        command: Tensor,
        joint_pos: Tensor,
        joint_vel: Tensor,
        heights: Tensor,
        state: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return joint targets [N, joints], footholds [N, K, 2] and the next state. See docs/formats.md."""
        actions, clock = self.observer.actions, self.observer.actions.clock
        tick, last_action, strayed, history = _finite(state).split(self.state_parts, dim=1)
        tick, gravity = tick[:, 0], nn.functional.normalize(torch.stack(gravity_direction(base_quat), dim=1), dim=1)
        if self.hold_course:
            command, strayed = self.steer(command, base_lin_vel, base_ang_vel, gravity, strayed)
        sensors = Sensors(
            self.config,
            base_lin_vel_b=base_lin_vel,
            base_ang_vel_b=base_ang_vel,
            gravity_b=gravity,
            command=command * moving(command)[:, None],
            joint_pos=joint_pos,
            joint_vel=joint_vel,
            feet_pos_b=self.legs(joint_pos)[:, :, 0],
            last_action=last_action,
            step_phase=clock.step_phase(tick),
            mirrored=clock.mirrored(tick),
            height_map=self.observer.sampler.source(heights),
        )
        observation = self.observer(sensors, history)
        output = _finite(self.actor.mean(observation.actor))
        action = actions.joint_action(output, tick, last_action)
        tick = clock.advance(tick, command, actions.pace_action(output), base_lin_vel)
        state = _finite(torch.cat([tick[:, None], action, strayed, observation.history], dim=1))
        return actions.joint_targets(action, tick), mirror_feet(observation.centres, sensors.mirrored), state

    def steer(
        self, command: Tensor, lin_vel: Tensor, ang_vel: Tensor, gravity: Tensor, strayed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`hold_course`, from readings in the base frame."""
        velocity_h = level(lin_vel[:, None], gravity)[:, 0]
        yaw_rate = -(ang_vel[:, 1:] * gravity[:, 1:]).sum(1) / gravity[:, 1:].square().sum(1).clamp(min=0.1)
        return hold_course(command, velocity_h, yaw_rate, strayed, self.hold_course)


def _finite(values: Tensor) -> Tensor:
    return torch.where(values.isfinite(), values, 0.0)
