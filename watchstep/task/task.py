"""The task: its lists of terms, and the order in which they run. A simulator calls these once per control step:

act -> (physics) -> terminate -> reward -> reset, for the finished environments -> observe

They pick environments by mask, and never read a value back, so that on a GPU a step does not wait for the host.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from watchstep.config import STEP_DT, Config
from watchstep.errors import InputError
from watchstep.frames import rotate
from watchstep.perception.groups import ObservationGroup, called
from watchstep.perception.observer import Observation, Observer
from watchstep.perception.terms import chosen
from watchstep.registry import REWARDS, TERMINATIONS, Registry
from watchstep.robot import robot_of
from watchstep.robot.gait_clock import moving
from watchstep.task import rewards, terminations
from watchstep.task.buffers import Buffers, RandomStream
from watchstep.task.commands import Commands
from watchstep.task.critic import CriticObserver
from watchstep.task.curriculum import TileAssignment
from watchstep.task.events import Events
from watchstep.task.noise import SensorNoise
from watchstep.task.replay import Replayed
from watchstep.task.state import EnvState, RobotState, geometry, sole_points
from watchstep.task.tracking import Tracking

EXPLODED = 1e3
"""A position or velocity past this, like one that is not finite, means that the physics has blown up."""
LANE_SPREAD = 0.1
"""On a lane, robots start within this share of the usual range of y and of yaw."""


class Task(Buffers):
    """N robots following velocity commands over terrain. Outside `training` there are no rewards and no critic."""

    action: Tensor  # of the true left and right joints
    tick: Tensor  # the gait clock
    episode_steps: Tensor
    history: Tensor  # of the actor's and the FPM's terms, and then of the critic's
    next_history: Tensor  # with the last observation in it; `act` takes it up, so observing twice changes nothing
    previous_action: Tensor
    action_acc: Tensor
    pace_action: Tensor
    joint_targets: Tensor
    target_excess: Tensor
    joint_acc: Tensor
    feet_vel_w: Tensor
    observer: Observer
    state: RobotState
    env: EnvState
    observation: Observation

    def __init__(
        self,
        config: Config,
        observer: Observer,
        terrain: TileAssignment,
        seed: int,
        device: str = "cpu",
        training: bool = True,
    ) -> None:
        super().__init__()
        self.config, self.terrain, self.device = config, terrain, device
        vars(self)["observer"] = observer.to(device)  # not a submodule: the policy stores its own weights
        self.num_envs = count = len(terrain.tile)
        self.robot = robot = robot_of(config.robot)
        self.actions, self.legs, self.rng = observer.actions, sole_points(robot), RandomStream(seed, device)
        self.events, self.commands = Events(config, count, self.rng), Commands(config.commands, count, self.rng)
        self.noise, self.tracking = SensorNoise(config, self.events, self.rng), Tracking(count, device)
        self.add(count, device, action=[self.actions.joints], previous_action=[self.actions.joints])
        self.add(count, device, tick=[], episode_steps=[])
        self.add(count, device, False, action_acc=[self.actions.joints], pace_action=[], feet_vel_w=[2, 3])
        self.add(
            count, device, False, **dict.fromkeys(["joint_targets", "target_excess", "joint_acc"], (robot.joints,))
        )
        self.to(device)
        terrain.tiles.to(device)
        self.annealing, self.max_steps = torch.zeros(()), round(config.episode.length_s / STEP_DT)
        self.exploded = self.nobody = torch.zeros(count, dtype=torch.bool, device=device)
        pose = torch.tensor(robot.motors[config.robot.motors].default_pos).float()
        self.start_height = 0.005 - float(sole_points(robot)(pose[None])[:, :, 0, 2].min())
        along = torch.linspace(-0.09, 0.18, 7) * robot.size + robot.stance[0]
        across = torch.tensor([0.07, 0.12, 0.17]) * robot.size + (robot.stance[1] - 0.1 * robot.size)
        self.stance = torch.cartesian_prod(along, torch.cat([-across, across])).T.to(device)  # under the feet
        self.restore(self.standing(self.tick.new_zeros(count, 2), self.tick.new_zeros(count)))

        names = chosen("episode.terminations", config.episode.terminations, terminations.DEFAULT, TERMINATIONS)
        weights = rewards.weights(config) if training else {}
        self.terminations = self._checked(TERMINATIONS, names)
        self.rewards = self._checked(REWARDS, sorted(weights, key=lambda name: name in rewards.FALL_PENALTIES))
        self.weights = self.tick.new_tensor([weights[name] for name in self.rewards])[:, None]
        self.gentle = [row for row, name in enumerate(self.rewards) if name in rewards.GENTLE_GAIT]
        self.floored = sum(name not in rewards.FALL_PENALTIES for name in weights) * config.rewards.floor_at_zero
        self.critic = CriticObserver(config, self.env).to(device) if training else None
        remembered = observer.history_size + (self.critic.terms.history_size if self.critic else 0)
        self.add(count, device, history=[remembered], next_history=[remembered])

    def _checked(self, registry: Registry[Any], names: list[str]) -> Mapping[str, Any]:
        """The named terms. A user's are tried once, so that a mistake is an error before any work."""
        for name in filter(registry.source, names):
            try:
                called(registry[name], self.env)
                if (shape := getattr(registry[name], "function", registry[name])(self.env).shape)[1:]:
                    raise InputError(f"it must return one value for each env, [{self.num_envs}]; got {list(shape)}.")
            except InputError as error:
                raise InputError(f"The {registry.kind} `{name}` cannot be used: {error}") from None
        return {name: registry[name] for name in names}

    def replayed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A faster `method` that gives the same bits or, if it runs any of a user's code, `method` itself."""
        observing = [self.observer, *([self.critic] if self.critic else [])]
        modules = [module for part in observing for module in part.modules()]
        terms = [term for group in modules if isinstance(group, ObservationGroup) for term in group.terms.values()]
        code: dict[str, list[Any]] = {
            "terminate": [term.function for term in self.terminations.values()],
            "reward": list(self.rewards.values()),
            "observe": [*modules, *(term.function for term in terms)],
        }
        hooked = method.__name__ == "observe" and any(m._forward_hooks or m._forward_pre_hooks for m in modules)
        if hooked or not all(
            part.__module__.startswith(("watchstep.", "torch.")) for part in code.get(method.__name__, [])
        ):
            return method
        buffers = [
            (part._buffers, name) for part in self.modules() if isinstance(part, Buffers) for name in part._buffers
        ]
        others = [(vars(self), name) for name in ("state", "env", "observation", "exploded")]
        grids = vars(self.terrain.tiles), "grids"  # or torch, which never frees a recording, would keep them with it
        return Replayed(method, [*buffers, *others, grids])

    def act(self, output: Tensor) -> Tensor:
        """Take the actor's output, and return the joint targets [N, joints]."""
        actions, self.history = self.actions, self.next_history
        action = actions.joint_action(output, self.tick, self.action)
        self.action_acc = action - 2 * self.action + self.previous_action
        self.previous_action, self.action = self.action, action
        self.pace_action = actions.pace_action(output)
        self.tick = actions.clock.advance(self.tick, self.commands.value, self.pace_action, self.env.base_lin_vel_b)
        wanted = actions.unlimited_targets(self.action, self.tick)
        self.joint_targets = actions.limited(wanted)
        self.target_excess = wanted - self.joint_targets
        return self.joint_targets

    def push(self) -> Tensor:
        """The change [N, 2] in each base's velocity in this step: mostly zero."""
        return self.events.push() * self.terrain.tiles.push_scale[self.terrain.tile, None]

    def terminate(self, state: RobotState) -> tuple[Tensor, Tensor]:
        """Take the state after the physics, and return which episodes ended in a fall, and which timed out."""
        values = torch.cat([*state[:-2], state.foot_force_w.flatten(1) / EXPLODED], dim=1)
        self.exploded, before = ~(values.abs().amax(1) < EXPLODED), self.env
        self.episode_steps += 1
        self.commands.steps_left -= 1
        self.restore(self.state.where(self.exploded, state))  # the last good state, so that all that follows is finite
        env = self.env
        self.joint_acc.copy_((env.joint_vel - before.joint_vel) / STEP_DT)
        self.feet_vel_w.copy_((env.feet_pos_w - before.feet_pos_w) / STEP_DT)
        self.tracking.update(env)
        fell, timed_out = self.exploded, self.nobody
        for term in self.terminations.values():
            ends = term.function(env).bool()
            fell, timed_out = (fell, timed_out | ends) if term.time_out else (fell | ends, timed_out)
        self.env = replace(env, terminated=fell)
        return fell, timed_out & ~fell

    def reward(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the step's reward [N], and a report: each weighted term's mean per second, and how episodes stand."""
        values = [term(self.env).float() for term in self.rewards.values()]
        if self.gentle:
            factor = rewards.gentleness(self.env)
            values = [value * factor if row in self.gentle else value for row, value in enumerate(values)]
        terms = torch.stack(values) * self.weights
        total = terms[: self.floored].sum(0).clamp(min=0) + terms[self.floored :].sum(0)
        report = {"reward_terms": terms.mean(1), "fell": self.env.terminated, "exploded": self.exploded}
        return total * STEP_DT, report | {"episode_steps": self.episode_steps.clone()}

    def reset(self, done: Tensor) -> RobotState:
        """Start new episodes where `done` [N]. The simulator places those robots in the state returned."""
        rng, counts = self.rng, ~self.exploded & (self.episode_steps > 0)
        self.terrain.advance(done, self.tracking.episodes(self.env, self.max_steps, counts), rng)
        for buffer in (*self.buffers(recurse=False), *self.tracking.buffers(), self.commands.steps_left):
            buffer.masked_fill_(done.view(-1, *[1] * (buffer.ndim - 1)), 0)
        self.put(done, joint_targets=self.actions.default_pos)
        self.events.reset(done)
        xy = rng.uniform(self.num_envs, 2) * self.terrain.tiles.start_radius[self.terrain.tile, None]
        yaw = math.pi * rng.uniform(self.num_envs)
        if self.terrain.tiles.has_lanes:
            narrowed = torch.where(self.terrain.tiles.lane[self.terrain.tile], LANE_SPREAD, 1.0)
            xy, yaw = torch.stack([xy[:, 0], xy[:, 1] * narrowed], dim=1), yaw * narrowed
        start = self.standing(xy, yaw)
        start.joint_pos[:, : self.robot.leg_joints] += 0.03 * rng.uniform(self.num_envs, self.robot.leg_joints)
        return start

    def standing(self, xy: Tensor, yaw: Tensor) -> RobotState:
        """Every robot at rest in the default pose, just over the highest terrain under its feet."""
        count, zero = self.num_envs, torch.zeros_like(yaw)
        x, y = rotate(self.stance[0], self.stance[1], yaw.cos()[:, None], yaw.sin()[:, None])
        highest = self.terrain.tiles.height(self.terrain.tile, xy[:, :1] + x, xy[:, 1:] + y).amax(1, keepdim=True)
        return RobotState(
            base_pos_w=torch.cat([xy, highest + self.start_height], dim=1),
            base_quat=torch.stack([(yaw / 2).cos(), zero, zero, (yaw / 2).sin()], dim=1),
            lin_vel_w=xy.new_zeros(count, 3),
            ang_vel_b=xy.new_zeros(count, 3),
            joint_pos=self.actions.default_pos.repeat(count, 1),
            joint_vel=xy.new_zeros(count, self.robot.joints),
            foot_force_w=xy.new_zeros(count, 2, 3),
            body_contacts=zero,
        )

    def observe(self, state: RobotState | None = None) -> dict[str, Tensor]:
        """Return the observations by group. Pass the `state` if it has changed since `terminate`."""
        if state is not None:
            self.restore(state)
        env, observer, split = self.env, self.observer, self.observer.history_size
        lane = (env.tiles.lane[env.tile], env.base_pos_w[:, 1]) if env.tiles.has_lanes else None
        self.commands.refresh(torch.atan2(env.heading[1], env.heading[0]), lane)
        env = self.env = replace(env, command=self.commands.value, swing_phase=self._swing_phase())
        self.observation = observer(
            self.noise(env), self.history[:, :split], env if self.config.fpm.noise_free else None
        )
        groups, history = {"policy": self.observation.actor}, self.history[:, split:]
        if self.critic:
            groups["critic"], history = self.critic(env, history, observer, self.observation)
        self.next_history = torch.cat([self.observation.history, history], dim=1)
        return groups

    def restore(self, state: RobotState) -> None:
        """Take up the simulator's state, drawing no random numbers."""
        clock, self.state = self.actions.clock, state
        self.env = EnvState(
            self.config,
            **geometry(state, self.robot, self.legs, self.terrain.tiles, self.terrain.tile),
            command=self.commands.value,
            last_action=self.action,
            previous_action=self.previous_action,
            action_acc=self.action_acc,
            pace_action=self.pace_action,
            step_phase=clock.step_phase(self.tick),
            mirrored=clock.mirrored(self.tick),
            swing_phase=self._swing_phase(),
            default_joint_pos=self.actions.default_pos,
            joint_targets=self.joint_targets,
            target_excess=self.target_excess,
            joint_acc=self.joint_acc,
            feet_vel_w=self.feet_vel_w,
            target_velocity_h=self.tracking.target,
            tracking_error=self.tracking.error,
            episode_steps=self.episode_steps,
            terminated=self.nobody,
            annealing=self.annealing,
        )

    def _swing_phase(self) -> Tensor:
        """Told to stand, no foot should swing: paid for steps, it would learn to topple so that the clock runs."""
        return self.actions.clock.swing(self.tick) * moving(self.commands.value)[:, None]

    def footstep_frame(self) -> dict[str, Tensor]:
        """What `FootholdData` keeps of the moment last observed."""
        env = self.env
        return {
            "inputs": self.observation.fpm_inputs,
            "base_pos": env.base_pos_w.clone(),
            "heading": torch.stack(env.heading, dim=1),
            "velocity": env.base_lin_vel_h,
            "command": env.command,
            "feet_pos": env.feet_pos_w.contiguous(),
            "contact": env.foot_contact,
            "phase": self.tick / max(self.actions.clock.period, 1),
            "first": self.episode_steps == 0,
        }
