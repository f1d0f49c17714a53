"""The actor and the critic as rsl-rl models, and the finished policy."""

from __future__ import annotations

import copy
from typing import Any

import torch
from rsl_rl.models import MLPModel
from tensordict import TensorDict
from torch import Tensor, nn

from watchstep.config import Config
from watchstep.frames import gravity_direction
from watchstep.learning.encoders import ENCODERS
from watchstep.perception.observer import Observer
from watchstep.perception.proprioception import Readings, level
from watchstep.robot.pilot import hold_course


def has_bfloat16(device: str) -> bool:
    """Whether `device` multiplies bfloat16 in hardware, about four times as fast as float32."""
    if torch.device(device).type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class Network(MLPModel):
    """An MLP on one observation group, behind an optional encoder. Its last layer is always float32."""

    def __init__(self, group: str, inputs: int, outputs: int, config: Config, encoder: Any = None, **more: Any) -> None:
        example = TensorDict({group: torch.zeros(1, encoder.size if encoder else inputs)}, batch_size=[1])
        super().__init__(example, {group: [group]}, group, outputs, config.ppo.hidden, config.ppo.activation, **more)
        self.group, self.inputs, self.encoder, self.bfloat16 = group, inputs, encoder or nn.Identity(), False

    def mean(self, observation: Tensor) -> Tensor:
        *hidden, last = self.mlp
        with torch.autocast(observation.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False):
            values = self.encoder(observation)
            for layer in hidden:
                values = layer(values)
        return last(values.float())

    def forward(
        self, obs: TensorDict, masks: Any = None, hidden_state: Any = None, stochastic_output: bool = False
    ) -> Tensor:
        mean = self.mean(obs[self.group])
        if self.distribution is None or not stochastic_output:
            return mean
        self.distribution.update(mean)
        if torch.is_grad_enabled():  # PPO's update would discard the sample
            return mean
        return mean.addcmul(self.distribution.std, torch.randn_like(mean))

    def as_onnx(self, verbose: bool = False) -> _Alone:
        return _Alone(self)

    def as_jit(self) -> nn.Module:
        alone = self.as_onnx().cpu()
        return torch.jit.trace(alone, alone.get_dummy_inputs())

    def hidden_matrices(self) -> list[Tensor]:
        return [layer.weight for layer in list(self.mlp)[:-1] if isinstance(layer, nn.Linear)]


class _Alone(nn.Sequential):
    """A copy of a network, encoder included, as rsl-rl exports it: observations in, actions out."""

    input_names, output_names = ("obs",), ("actions",)

    def __init__(self, network: Network) -> None:
        super().__init__(*copy.deepcopy([network.encoder, network.mlp]))
        self.inputs = network.inputs

    def get_dummy_inputs(self) -> tuple[Tensor]:
        return (torch.zeros(1, self.inputs),)


class Policy(nn.Module):
    """Everything between the robot's readings and its joint targets. `forward` is the graph that is exported."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.observer = Observer(config)
        noise = {"class_name": "GaussianDistribution", "init_std": config.ppo.initial_std, "std_type": "log"}
        encoder, drive = ENCODERS[self.observer.view.encoder](self.observer), self.observer.drive
        self.actor = Network("policy", self.observer.size, drive.outputs, config, encoder, distribution_cfg=noise)
        last = list(self.actor.mlp)[-1]
        with torch.no_grad():  # start at the default pose
            last.weight.mul_(0.1)
            last.bias.zero_()
        self.hold_course = config.robot.hold_course
        self.state_size = 1 + drive.actions + 3 * bool(self.hold_course)  # the clock, the last action, `strayed`

    def forward(
        self, base_lin_vel: Tensor, base_ang_vel: Tensor, base_quat: Tensor, command: Tensor, joint_pos: Tensor,
        joint_vel: Tensor, heights: Tensor, state: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        """Return joint targets [N, 29], footholds [N, K, 2] and the next state. See docs/formats.md."""
        state = torch.where(state.isfinite(), state, 0.0)
        drive, tick = self.observer.drive, state[:, 0]
        gravity = nn.functional.normalize(torch.stack(gravity_direction(base_quat), dim=1), dim=1)
        last_action, strayed = state[:, 1 : 1 + drive.actions], state[:, 1 + drive.actions :]
        if self.hold_course:
            command, strayed = self.steer(command, base_lin_vel, base_ang_vel, gravity, strayed)
        readings = Readings(base_lin_vel, base_ang_vel, gravity, command, joint_pos, joint_vel)
        seen = self.observer(readings, heights, tick, last_action)
        output = self.actor.mean(seen.actor)
        output = torch.where(output.isfinite(), output, 0.0)
        action, next_tick = drive.unmirror(output, tick), drive.advance(tick, command, output, base_lin_vel)
        next_state = torch.cat([next_tick[:, None], action, torch.where(strayed.isfinite(), strayed, 0.0)], dim=1)
        return drive.joint_targets(action, next_tick), self.observer.true_footholds(seen.footholds, tick), next_state

    def steer(
        self, command: Tensor, lin_vel: Tensor, ang_vel: Tensor, gravity: Tensor, strayed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`hold_course`, from readings in the base frame."""
        velocity_h = level(lin_vel[:, None], gravity)[:, 0]
        yaw_rate = -(ang_vel[:, 1:] * gravity[:, 1:]).sum(1) / gravity[:, 1:].square().sum(1).clamp(min=0.1)
        return hold_course(command, velocity_h, yaw_rate, strayed, self.hold_course)
