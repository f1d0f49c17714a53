"""Every setting of a run, in SI units. The defaults are the `lab` preset; `PAPER` lists how the paper's differs."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml

from watchstep.errors import InputError, unknown
from watchstep.settings import Settings, Within, read_yaml

STEP_DT = 0.02
"""The control period, in seconds. One environment step is one such period of one robot."""
TOP_LEVEL = 9
MAX_ROBOTS = 16_384
MAX_ROLLOUT_SAMPLES = 500_000

Share = Annotated[float, Within(0, 1)]
Size = Annotated[float, Within(0, 100)]
Weight = Annotated[float, Within(-10_000, 10_000)]
Seconds = Annotated[float, Within(0.1, 3600)]
Speed = Annotated[float, Within(0, 3)]
Difficulty = Annotated[float, Within(-1, 1)]
Count = Annotated[int, Within(1, 100_000)]
Robots = Annotated[int, Within(1, MAX_ROBOTS)]
Seed = Annotated[int, Within(0, 2**31 - 1)]
Steps = Annotated[int, Within(1, 10**12)]
Threads = Annotated[int, Within(0, 1024)]
Horizon = Annotated[int, Within(1, 8)]
Cells = Annotated[int, Within(1, 101)]
Rate = Annotated[float, Within(1e-6, 1)]
Sim = Literal["mujoco", "isaac"]
Layers = tuple[Annotated[int, Within(1, 4096)], ...]


@dataclass(frozen=True)
class RobotConfig(Settings):
    body: Literal["lab", "full"] = "lab"  # lab: arms fused, only feet and shins collide
    driven: Literal["legs", "all"] = "legs"  # the other joints hold the default pose
    motors: Literal["lab", "paper"] = "lab"  # default pose, gains and action scale: see robot/g1.py
    substeps: Annotated[int, Within(2, 40)] = 2  # physics steps per control step
    step_lift: Share = 0.5  # radians by which the gait clock itself bends the swinging knee; the action adds to it
    actions: Literal["leg", "joint"] = "leg"  # leg: they swing, spread and shorten a whole leg; see robot/drive.py
    pace: Share = 0.5  # one more action runs the gait clock exp(pace x action) times as fast; 0 for none
    catch_speed: Speed = 0.25  # told to stand, it steps while it moves faster than this; 0 for never
    hold_course: Size = 1.0  # the gain, per second, of robot/pilot.py; 0 for none. Training does not use it
    legs_collide: bool = True  # with each other, on the lab body


@dataclass(frozen=True)
class TerrainConfig(Settings):
    kinds: tuple[str, ...] = ("lab",)  # names from terrain/catalog.py; "lab" is our mix, and "train" the paper's
    variants: Annotated[int, Within(1, 8)] = 2  # random tiles per kind and level
    warmup_levels: Annotated[int, Within(0, 8)] = 4  # levels below the paper's 0
    promote_distance: Annotated[float, Within(0.5, 4)] = 2.4
    promote_after_fall: bool = False
    file: str = ""  # a PNG, NPY or CSV of heights: the kind named "file"
    cell_size: Annotated[float, Within(0, 10)] = 0.0  # of the file, in metres; it must be stated
    height_scale: Annotated[float, Within(0, 1000)] = 0.0  # metres per unit of a table, or from black to white
    black_is_unknown: bool = False


@dataclass(frozen=True)
class CommandConfig(Settings):
    max_vx: Speed = 1.0
    max_vy: Speed = 0.5
    max_yaw_rate: Speed = 1.0
    heading_gain: Size = 0.5
    hold_s: Seconds = 7.0
    stand: Share = 0.04
    pause: Share = 0.3  # of the commands, those broken by a short stand: it learns to stop, wherever it is
    turn: Share = 0.06  # on the spot
    forward: Share = 0.25  # straight ahead, holding the heading
    hurry: Share = 0.75  # of the commands slower than `hurry_speed`, those sped up to it
    hurry_speed: Speed = 0.48


@dataclass(frozen=True)
class EpisodeConfig(Settings):
    length_s: Seconds = 10.0
    max_tilt: Annotated[float, Within(0.1, 3.14)] = 0.925
    min_height: Share = 0.45  # of the pelvis over the lower foot
    hole_depth: Size = 0.15  # a foot this far down a hole is a fall


@dataclass(frozen=True)
class RewardConfig(Settings):
    """Weights, per second, of the terms in task/rewards.py. A term of weight zero is not computed."""

    track_velocity: Weight = 2.0
    track_yaw_rate: Weight = 0.7
    progress: Weight = 1.5
    turning: Weight = 2.0
    stand_pose: Weight = 0.8
    restless: Weight = -1.5
    upright: Weight = 0.0
    gait: Weight = 0.5
    clearance: Weight = 0.8
    tilt: Weight = -4.0
    roll_pitch_rate: Weight = -0.03
    vertical_velocity: Weight = 0.0
    crouch: Weight = -20.0
    hip_twist: Weight = -1.0
    hip_deviation: Weight = 0.0
    waist_deviation: Weight = 0.0
    arm_deviation: Weight = 0.0
    action_rate: Weight = -0.02
    pace: Weight = -0.3
    torque: Weight = 0.0
    acceleration: Weight = 0.0
    slip: Weight = -0.3
    overhang: Weight = -1.0
    stumble: Weight = -0.5
    feet_close: Weight = -5.0
    body_contact: Weight = 0.0
    termination: Weight = 0.0
    velocity_width: Annotated[float, Within(0.001, 100)] = 0.2  # w in exp(-error^2 / w)
    yaw_rate_width: Annotated[float, Within(0.001, 100)] = 0.8
    steep_speed: Speed = 0.56  # on stairs, speed beyond this (half of it, backwards) is not asked for; 0 for any
    floor_at_zero: bool = True  # so that falling never beats carrying on


@dataclass(frozen=True)
class NoiseConfig(Settings):
    """Half-widths of the uniform noise on what the actor reads."""

    lin_vel: Size = 0.1
    ang_vel: Size = 0.2
    gravity: Annotated[float, Within(0, 0.5)] = 0.03
    joint_pos: Size = 0.01
    joint_vel: Size = 1.0
    heights: Size = 0.01
    map_drift: Size = 0.015  # in x, y and z, drawn once per episode
    unknown_cells: Share = 0.04  # each episode loses up to this share of the cells
    faulty_every: Annotated[int, Within(0, 64)] = 4  # every so-manyth robot has the faults of task/mapper.py; 0: none


@dataclass(frozen=True)
class RandomisationConfig(Settings):
    friction: tuple[Annotated[float, Within(0.05, 5)], Annotated[float, Within(0.05, 5)]] = (0.6, 1.1)
    link_mass: Annotated[float, Within(0, 0.9)] = 0.0  # +- this share, for each link
    torso_mass: Annotated[float, Within(0, 0.9)] = 0.125
    torso_com: Share = 0.015
    leg_gains: Annotated[float, Within(0, 0.9)] = 0.1
    max_delay: Annotated[float, Within(0, STEP_DT)] = 0.01  # in whole physics steps, per episode
    push_speed: Size = 0.25
    push_every_s: Seconds = 5.0
    steady_force: Size = 0.0
    assist: Share = 0.0  # share of the weight carried at mean level 0; none is at level 4


@dataclass(frozen=True)
class ObservationConfig(Settings):
    gait_period: Annotated[float, Within(0, 4)] = 0.8  # with a clock, its second half is mirrored; 0 for none
    encoding: Literal["foot", "base"] = "foot"  # see perception/encoding.py
    resolution: Annotated[float, Within(0.01, 0.5)] = 0.05
    map_cells: tuple[Cells, Cells] = (49, 33)
    patch_cells: tuple[Cells, Cells] = (7, 7)
    footing: bool = True  # whether the actor is told of the best spots near each prediction: perception/footing.py
    critic_cells: tuple[Cells, Cells] = (9, 7)
    critic_resolution: Annotated[float, Within(0.01, 0.5)] = 0.15


@dataclass(frozen=True)
class FpmConfig(Settings):
    refit_every: Count = 150  # iterations; until the first refit the footholds are fixed
    samples: Annotated[int, Within(500, 2_000_000)] = 50_000
    hidden: Layers = (128, 128)
    learning_rate: Rate = 5e-3
    cosine_decay: bool = True
    huber_delta: Rate = 0.01
    batch_size: Count = 1024
    epochs: Annotated[int, Within(1, 1000)] = 12
    noise_free: bool = False  # whether, in training, it reads the true state and not the actor's readings


@dataclass(frozen=True)
class PpoConfig(Settings):
    robots: Robots = 512
    rollout_steps: Annotated[int, Within(2, 1024)] = 16
    hidden: Layers = (256, 128)
    activation: Literal["swish", "elu"] = "swish"  # on a CPU, ELU costs as much as the matrix product before it
    epochs: Annotated[int, Within(1, 100)] = 2
    minibatches: Annotated[int, Within(1, 256)] = 6
    learning_rate: Rate = 1e-3
    desired_kl: Rate = 0.03
    gamma: Share = 0.98
    lam: Share = 0.9
    clip: Share = 0.2
    entropy: Share = 0.005
    settle_by: Annotated[int, Within(0, 10**12)] = 12_000_000  # steps; see `Learner._settle`. 0 for never
    fall_cost: Size = 4.0  # once settled
    clip_value: bool = False
    initial_std: Annotated[float, Within(0.01, 10)] = 0.5
    optimizer: Literal["muon", "adam"] = "muon"
    mirror_augmentation: bool = False
    bfloat16: bool = True  # hidden layers in bfloat16 while training, where the processor has it


@dataclass(frozen=True)
class Config(Settings):
    """A whole run. `Config()` is the `lab` preset; `Config.from_preset("paper")` is the published recipe."""

    perception: str = "fpm"
    steps: Steps = 4_000_000  # the run's total, rounded up to whole iterations
    seed: Seed = 0
    threads: Threads = 0  # 0: every core, up to 16
    sim: Sim = "mujoco"
    device: Literal["auto", "cpu", "cuda"] = "auto"  # of the learner, and of Isaac Lab; auto: CUDA if there is any
    checkpoint_every_s: Annotated[float, Within(0, 86_400)] = 30.0
    robot: RobotConfig = field(default_factory=RobotConfig)
    terrain: TerrainConfig = field(default_factory=TerrainConfig)
    commands: CommandConfig = field(default_factory=CommandConfig)
    episode: EpisodeConfig = field(default_factory=EpisodeConfig)
    rewards: RewardConfig = field(default_factory=RewardConfig)
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    randomisation: RandomisationConfig = field(default_factory=RandomisationConfig)
    observation: ObservationConfig = field(default_factory=ObservationConfig)
    fpm: FpmConfig = field(default_factory=FpmConfig)
    ppo: PpoConfig = field(default_factory=PpoConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "perception", self.perception.strip().lower())
        seen, samples = self.observation, self.steps_per_iteration
        half_period = seen.gait_period / STEP_DT / 2
        rules = {
            "robot.driven=all needs robot.body=full": self.robot.driven == "legs" or self.robot.body == "full",
            'terrain.file and the name "file" in terrain.kinds go together': (
                bool(self.terrain.file) == ("file" in map(str.lower, self.terrain.kinds))
            ),
            "commands.stand, commands.turn and commands.forward add up to more than 1": (
                self.commands.stand + self.commands.turn + self.commands.forward <= 1
            ),
            "observation.map_cells, patch_cells and critic_cells must be odd, to have a centre": all(
                cells % 2 for cells in (*seen.map_cells, *seen.patch_cells, *seen.critic_cells)
            ),
            f"observation.gait_period must be a multiple of {2 * STEP_DT}": abs(half_period - round(half_period))
            < 1e-6,
            "rewards.gait and rewards.clearance need a clock: set observation.gait_period, or set them to 0": (
                seen.gait_period > 0 or self.rewards.gait == self.rewards.clearance == 0
            ),
            "ppo.mirror_augmentation needs observation.gait_period=0: a clock mirrors the policy already": not (
                self.ppo.mirror_augmentation and seen.gait_period
            ),
            f"ppo.robots x ppo.rollout_steps must be between 2 x ppo.minibatches and {MAX_ROLLOUT_SAMPLES:,}": (
                2 * self.ppo.minibatches <= samples <= MAX_ROLLOUT_SAMPLES
            ),
            "ppo.robots x ppo.rollout_steps x the cells observed is over the limit of 500 million": (
                samples * (math.prod(seen.critic_cells) + max(2 * math.prod(seen.patch_cells), 693)) <= 5e8
            ),
            "ppo.hidden and fpm.hidden are each limited to 100 million weights": all(
                sum(map(math.prod, itertools.pairwise(part.hidden))) <= 1e8 for part in (self.ppo, self.fpm)
            ),
            "every weight in rewards is zero": any(getattr(self.rewards, name) for name in NO_REWARDS),
        }
        for message, holds in rules.items():
            if not holds:
                raise InputError(message + ".")

    @property
    def steps_per_iteration(self) -> int:
        return self.ppo.robots * self.ppo.rollout_steps

    @classmethod
    def from_preset(cls, name: str) -> Config:
        """Return the `lab` or the `paper` preset."""
        key = str(name).strip().lower()
        if key not in PRESETS:
            raise unknown("preset", name, PRESETS)
        return cls().override(PRESETS[key])

    @classmethod
    def load(cls, path: str | Path, preset: str | None = None, base: Config | None = None) -> Config:
        """Read a YAML file. What it leaves out comes from `base`, `preset`, its own `preset:` line or else `lab`."""
        changes = read_yaml(Path(path).expanduser())
        named = changes.pop("preset", "lab")
        try:
            return (base or cls.from_preset(preset or named)).override(changes)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def to_yaml(self) -> str:
        return yaml.safe_dump(dataclasses.asdict(self), sort_keys=False, default_flow_style=None, width=100)


NO_REWARDS = {name: 0.0 for name, hint in RewardConfig.__annotations__.items() if hint == "Weight"}

# fmt: off
PAPER: dict[str, Any] = {
    "steps": 8192 * 24 * 40_000,
    "robot": {"body": "full", "driven": "all", "motors": "paper", "substeps": 4, "step_lift": 0.0,
              "actions": "joint", "pace": 0.0, "catch_speed": 0.0, "hold_course": 0.0},
    "terrain": {"kinds": ("train",), "warmup_levels": 0, "promote_distance": 4.0, "promote_after_fall": True},
    "commands": {"hold_s": 10.0, "stand": 0.02, "pause": 0.0, "turn": 0.02, "forward": 0.0, "hurry": 0.0},
    "episode": {"length_s": 20.0, "max_tilt": 0.7, "min_height": 0.0, "hole_depth": 100.0},
    "rewards": NO_REWARDS | {
        "track_velocity": 1.0, "track_yaw_rate": 1.0, "stand_pose": 2.5, "upright": 0.25,
        "vertical_velocity": -0.5, "roll_pitch_rate": -0.05, "torque": -1e-5, "acceleration": -2.5e-8,
        "action_rate": -0.01, "hip_deviation": -1.0, "waist_deviation": -1.0, "arm_deviation": -0.1,
        "body_contact": -1.0, "termination": -20.0,
        "velocity_width": 0.25, "yaw_rate_width": 0.25, "steep_speed": 0.0, "floor_at_zero": False,
    },
    "noise": {
        "lin_vel": 0.15, "gravity": 0.05, "joint_vel": 1.5, "heights": 0.1, "map_drift": 0.05, "unknown_cells": 0.0,
        "faulty_every": 0,
    },
    "randomisation": {
        "friction": (0.3, 1.6), "link_mass": 0.2, "torso_mass": 0.0, "torso_com": 0.05, "leg_gains": 0.05,
        "max_delay": 0.0, "push_speed": 0.5, "push_every_s": 4.0, "steady_force": 7.0, "assist": 0.5,
    },
    "observation": {
        "gait_period": 0.0, "encoding": "base", "map_cells": (33, 21), "footing": False,
        "critic_cells": (33, 21), "critic_resolution": 0.05,
    },
    "fpm": {"refit_every": 500, "samples": 500_000, "epochs": 25, "cosine_decay": False, "noise_free": True},
    "ppo": {
        "robots": 8192, "rollout_steps": 24, "hidden": (512, 256, 128), "epochs": 5, "minibatches": 4,
        "desired_kl": 0.01, "gamma": 0.99, "lam": 0.95, "entropy": 0.005, "initial_std": 1.0, "activation": "elu",
        "optimizer": "adam", "mirror_augmentation": True, "settle_by": 0, "clip_value": True,
    },
}
# fmt: on
PRESETS: dict[str, dict[str, Any]] = {"lab": {}, "paper": PAPER}
