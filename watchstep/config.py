"""Every setting of a run, in SI units. The defaults are the `lab` preset; presets.py has how the paper's differs.

Values are for a robot of the G1's size. docs/robots.md says which are scaled for another.
"""

from __future__ import annotations

import itertools
import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml

from watchstep.errors import InputError, unknown
from watchstep.presets import PRESETS
from watchstep.registry import IMPORT_HINT, REWARDS
from watchstep.settings import Settings, Within, convert, read_yaml

STEP_DT = 0.02
"""The control period, in seconds. One environment step is one such period of one environment."""
TOP_LEVEL = 9
MAX_ENVS = 16_384
MAX_ROLLOUT_SAMPLES = 500_000

Share = Annotated[float, Within(0, 1)]
Size = Annotated[float, Within(0, 100)]
Weight = Annotated[float, Within(-10_000, 10_000)]
Seconds = Annotated[float, Within(0.1, 3600)]
Speed = Annotated[float, Within(0, 3)]
Difficulty = Annotated[float, Within(-1, 1)]
Count = Annotated[int, Within(1, 100_000)]
Robots = Annotated[int, Within(1, MAX_ENVS)]
Seed = Annotated[int, Within(0, 2**31 - 1)]
Steps = Annotated[int, Within(1, 10**12)]
Threads = Annotated[int, Within(0, 1024)]
Horizon = Annotated[int, Within(1, 8)]
Cells = Annotated[int, Within(1, 101)]
Rate = Annotated[float, Within(1e-6, 1)]
Sim = Literal["mujoco", "isaac"]
Layers = tuple[Annotated[int, Within(1, 4096)], ...]
Names = tuple[str, ...]
Model = Annotated[str, pydantic.AfterValidator(lambda name: name if Path(name).suffix else name.strip().lower())]
STORED_ROBOT = "robot.description"
"""What a run keeps of the robot in a YAML file. It follows from `robot.model`, so it is neither shown nor compared."""


class RobotConfig(Settings):
    """The simulated body, and how actions become joint targets."""

    prefix = "robot."
    model: Model = "g1"  # or g1-locked-waist, g1-23, or your robot's YAML file: docs/robots.md
    description: str = pydantic.Field(default="", repr=False)  # `train` fills this in
    body: Literal["lab", "full"] = "lab"  # lab: arms fused, only feet and shins collide
    driven: Literal["legs", "all"] = "legs"  # the other joints hold the default pose
    motors: Literal["lab", "paper"] = "lab"  # default pose, gains and action scale: see robot/g1.py
    substeps: Annotated[int, Within(2, 40)] = 2  # decimation: physics steps per control step
    step_lift: Share = 0.5  # radians by which the gait clock itself bends the swinging knee; the action adds to it
    actions: Literal["leg", "joint"] = "leg"  # leg: they swing, spread and shorten a whole leg; see robot/actions.py
    pace: Share = 0.5  # one more action runs the gait clock exp(pace x action) times as fast; 0 for none
    catch_speed: Speed = 0.25  # told to stand, it steps while it moves faster than this; 0 for never
    hold_course: Size = 1.0  # the gain, per second, of robot/course_holding.py; 0 for none. Training does not use it
    smoothing: Annotated[float, Within(0, 0.95)] = 0.0  # the share of each action that is the one before: a low-pass
    ankle_torque: Annotated[float, Within(1, 200)] = 35.0  # N m, of a G1's ankles and its waist's roll and pitch
    legs_collide: bool = True  # with each other, on the lab body


class TerrainConfig(Settings):
    """The terrain mix and its curriculum."""

    prefix = "terrain."
    kinds: Names = ("lab", "courses")  # names from terrain/catalog.py; these two are our mixes, and "train" the paper's
    variants: Annotated[int, Within(1, 8)] = 2  # random tiles per kind and level
    warmup_levels: Annotated[int, Within(0, 8)] = 4  # levels below the paper's 0
    promote_distance: Annotated[float, Within(0.5, 4)] = 2.4  # an episode that gets this far moves up a level
    promote_after_fall: bool = False  # even if it then falls
    file: str = ""  # a PNG, NPY or CSV of heights, or an OBJ, STL or PLY mesh: the kind named "file"
    cell_size: Annotated[float, Within(0, 10)] = 0.0  # of the file, in metres; for a mesh, 0.04 unless stated
    height_scale: Annotated[float, Within(0, 1000)] = 0.0  # metres per unit of a table, or from black to white
    black_is_unknown: bool = False  # in a PNG
    mesh_scale: Annotated[float, Within(0, 1000)] = 0.0  # metres per unit of a mesh
    up: Literal["", "x", "y", "z"] = ""  # a mesh's vertical axis
    unknown: Literal["auto", "hole", "fill"] = (
        "auto"  # cells without a height; auto: a mesh's are holes, and a height map's are filled in
    )
    met_unseen: bool = False  # whether the run named by `init` trained on an unseen kind; `train --init` sets this


class CommandConfig(Settings):
    """The velocity commands. The shares are of all commands drawn."""

    prefix = "commands."
    max_vx: Speed = 1.0  # forwards and backwards
    max_vy: Speed = 0.5  # to either side
    max_yaw_rate: Speed = 1.0  # rad/s
    heading_gain: Size = 0.5  # yaw rate per radian of heading error
    hold_s: Seconds = 7.0  # between two draws
    stand: Share = 0.04  # zero velocity
    pause: Share = 0.3  # broken by a short stand: it learns to stop, wherever it is
    turn: Share = 0.06  # on the spot
    forward: Share = 0.25  # straight ahead, holding the heading
    hurry: Share = 0.75  # of the commands slower than `hurry_speed`, those sped up to it
    hurry_speed: Speed = 0.48


class EpisodeConfig(Settings):
    """When an episode ends."""

    prefix = "episode."
    terminations: Names = ("default",)  # terms of task/terminations.py, or your own; -name takes one out
    length_s: Seconds = 10.0  # until the time-out
    max_tilt: Annotated[float, Within(0.1, 3.14)] = 0.925  # radians from upright
    min_height: Share = 0.45  # of the pelvis over the lower foot
    hole_depth: Size = 0.15  # a foot this far down a hole is a fall


class RewardConfig(Settings):
    """Weights, per second, of the terms in task/rewards.py and of your own. A term of weight zero is not computed."""

    model_config = pydantic.ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Weight] = pydantic.Field(init=False)
    prefix = "rewards."
    track_velocity: Weight = 2.0
    track_yaw_rate: Weight = 0.7
    progress: Weight = 3.5
    turning: Weight = 2.0
    stand_pose: Weight = 0.8
    restless: Weight = -1.5
    upright: Weight = 0.5
    gait: Weight = 0.5
    clearance: Weight = 1.2
    tilt: Weight = -8.0
    roll_pitch_rate: Weight = -0.03
    vertical_velocity: Weight = 0.0
    crouch: Weight = -20.0
    hip_twist: Weight = -2.0
    hip_deviation: Weight = 0.0
    waist_deviation: Weight = 0.0
    arm_deviation: Weight = 0.0
    action_rate: Weight = -0.02
    near_stop: Weight = -0.1
    past_stop: Weight = -2.0
    action_acc: Weight = -0.1
    power: Weight = -0.002
    landing: Weight = -2.0
    high_step: Weight = -10.0
    pace: Weight = -0.3
    torque: Weight = 0.0
    acceleration: Weight = 0.0
    slip: Weight = -0.3
    overhang: Weight = -2.0
    stumble: Weight = -0.5
    feet_close: Weight = -5.0
    body_contact: Weight = 0.0
    termination: Weight = -40.0
    velocity_width: Annotated[float, Within(0.001, 100)] = 0.2  # w in exp(-error^2 / w)
    yaw_rate_width: Annotated[float, Within(0.001, 100)] = 0.8  # likewise
    overspeed: Share = 0.3  # what `progress` loses by going too fast, as a share of that for too slow
    clearances: tuple[Annotated[float, Within(-1, 0)], Annotated[float, Within(0.01, 1)]] = (-0.15, 0.07)  # metres
    early_share: Share = 0.1  # of the weights from `action_acc` to `high_step`, until annealing brings in the rest
    uneven_share: Share = 0.1  # of the same weights, where the terrain along the command is not level
    steep_speed: Speed = 0.56  # on stairs, speed beyond this (half of it, backwards) is not asked for; 0 for any
    floor_at_zero: bool = True  # of the sum, so that falling never beats carrying on. Fall penalties come on top

    def weights(self) -> dict[str, float]:
        """The weights that are not zero, by term."""
        return {name: x for name, x in self if x and (name in NO_REWARDS or name not in RewardConfig.model_fields)}


class NoiseConfig(Settings):
    """Half-widths of the uniform noise on the sensors."""

    prefix = "noise."
    lin_vel: Size = 0.1  # m/s
    ang_vel: Size = 0.2  # rad/s
    gravity: Annotated[float, Within(0, 0.5)] = 0.03  # on each component of its direction
    joint_pos: Size = 0.01  # rad
    joint_vel: Size = 1.0  # rad/s
    heights: Size = 0.01  # on each cell of the map
    map_drift: Size = 0.015  # in x, y and z, drawn once per episode
    unknown_cells: Share = 0.04  # each episode loses up to this share of the cells
    faulty_every: Annotated[int, Within(0, 64)] = 3  # one environment in so many has a mapper's faults; 0 for none
    camera: bool = True  # whether those maps also lack what a head camera cannot see


class RandomisationConfig(Settings):
    """The sizes of the events in task/events.py."""

    prefix = "randomisation."
    friction: tuple[Annotated[float, Within(0.05, 5)], Annotated[float, Within(0.05, 5)]] = (0.45, 1.1)  # from, to
    link_mass: Annotated[float, Within(0, 0.9)] = 0.0  # +- this share, for each link
    torso_mass: Annotated[float, Within(0, 0.9)] = 0.125  # likewise, on top
    torso_com: Share = 0.02  # metres along each axis
    leg_gains: Annotated[float, Within(0, 0.9)] = 0.1  # +- this share of each stiffness and damping
    max_delay: Annotated[float, Within(0, STEP_DT)] = 0.01  # of the targets, in whole physics steps, per episode
    push_speed: Size = 0.25  # the most that a push adds, in x and in y
    push_every_s: Seconds = 5.0
    steady_force: Size = 0.0  # newtons on the torso along each axis, per episode
    assist: Share = 0.0  # share of the weight carried at mean level 0; none is at level 4


class ObservationConfig(Settings):
    """What the networks read. The three lists name terms of perception/terms.py, or your own; -name takes one out."""

    prefix = "observation."
    actor: Names = ("default",)  # beside its patches
    critic: Names = ("default",)  # these read the simulator's truth
    fpm: Names = ("default",)  # the foothold model's inputs
    gait_period: Annotated[float, Within(0, 4)] = 0.8  # with a clock, its second half is mirrored; 0 for none
    encoding: Literal["ground", "foot", "base"] = "ground"  # see perception/encoding.py
    resolution: Annotated[float, Within(0.01, 0.5)] = 0.05  # the side of a map cell
    map_cells: tuple[Cells, Cells] = (49, 33)  # along and across
    patch_cells: tuple[Cells, Cells] = (7, 7)  # likewise
    hints: bool = True  # whether the critic is told of the best spots near each prediction: perception/footing.py
    footing: bool = False  # whether the actor is told too, from its own map. That is not the paper's method
    critic_cells: tuple[Cells, Cells] = (9, 7)  # of the critic's height scan
    critic_resolution: Annotated[float, Within(0.01, 0.5)] = 0.15


class FpmConfig(Settings):
    """The foothold prediction model and its fits."""

    prefix = "fpm."
    class_name: str = ""  # module:Class, a subclass of FootholdModel; by default that class itself
    file: str = ""  # a fitted model, which is then never refitted: `train --fpm`
    refit_every: Count = 150  # iterations; until the first refit the footholds are fixed
    samples: Annotated[int, Within(500, 2_000_000)] = 50_000  # frames for each refit
    hidden: Layers = (128, 128)  # units per layer
    learning_rate: Rate = 5e-3  # Adam's
    cosine_decay: bool = True  # of that rate, to zero at the end of a fit
    huber_delta: Rate = 0.01  # metres
    batch_size: Count = 1024
    epochs: Annotated[int, Within(1, 1000)] = 12
    noise_free: bool = False  # whether, in training, it reads the true state and not the noisy sensors


class PpoConfig(Settings):
    """PPO, and the actor's and the critic's networks."""

    prefix = "ppo."
    robots: Robots = 512  # the number of environments
    rollout_steps: Annotated[int, Within(2, 1024)] = 16  # per environment and iteration
    hidden: Layers = (256, 128)  # units per layer, of both networks
    activation: Literal["swish", "elu"] = "swish"  # on a CPU, ELU costs as much as the matrix product before it
    epochs: Annotated[int, Within(1, 100)] = 2  # passes over a rollout
    minibatches: Annotated[int, Within(1, 256)] = 4  # per pass
    learning_rate: Rate = 1e-3  # at the start; it then follows the KL target
    desired_kl: Rate = 0.03  # the KL target
    gamma: Share = 0.98  # the discount
    lam: Share = 0.9  # GAE's lambda
    clip: Share = 0.2  # of the probability ratio
    entropy: Share = 0.005  # the weight of the entropy bonus
    settle_by: Annotated[int, Within(0, 10**12)] = 12_000_000  # steps by which annealing ends; 0 for no annealing
    fall_cost: Size = 4.0  # what a fall costs by then: the reward term `fall_cost`
    hint_loss: Size = 2.0  # the weight of the auxiliary loss, by which the actor learns to predict `observation.hints`
    smoothness: Size = 5.0  # once annealed, the weight of a loss on how much the sensors' noise changes the action
    clip_value: bool = False  # whether the value loss is clipped too
    initial_std: Annotated[float, Within(0.01, 10)] = 0.5  # of the actions
    optimizer: Literal["muon", "adam"] = "muon"  # of the hidden layers
    mirror_augmentation: bool = False  # whether each minibatch is doubled by its mirror image
    bfloat16: bool = True  # hidden layers in bfloat16 while training, where the processor has it


NO_REWARDS = {name: 0.0 for name, hint in RewardConfig.__annotations__.items() if hint == "Weight"}
NEEDED_BY = {
    "observation.gait_period": ("robot.pace", "robot.step_lift", "robot.catch_speed"),
    "ppo.settle_by": ("ppo.fall_cost", "ppo.smoothness"),
    "observation.hints": ("ppo.hint_loss",),
}
"""Settings, and those that mean nothing while they are 0. Overriding one with 0 zeroes the others too."""


class Config(Settings):
    """A whole run. `Config()` is the `lab` preset; `Config.from_preset("paper")` is the published recipe."""

    perception: str = "fpm"  # the method: a name from perception/views.py
    init: str = ""  # a run to start from: `train --init`
    steps: Steps = 4_000_000  # the run's total, rounded up to whole iterations
    seed: Seed = 0  # of the terrain, the networks and every draw
    threads: Threads = 0  # 0: every core, up to 16
    sim: Sim = "mujoco"  # the simulator
    device: Literal["auto", "cpu", "cuda"] = "auto"  # of the networks, and of Isaac Lab; auto: CUDA if there is any
    checkpoint_every_s: Annotated[float, Within(0, 86_400)] = 30.0
    robot: RobotConfig = RobotConfig()
    terrain: TerrainConfig = TerrainConfig()
    commands: CommandConfig = CommandConfig()
    episode: EpisodeConfig = EpisodeConfig()
    rewards: RewardConfig = RewardConfig()
    noise: NoiseConfig = NoiseConfig()
    randomisation: RandomisationConfig = RandomisationConfig()
    observation: ObservationConfig = ObservationConfig()
    fpm: FpmConfig = FpmConfig()
    ppo: PpoConfig = PpoConfig()

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        observation, samples, flat = self.observation, self.steps_per_iteration, self.flat()
        half_period, physics_dt = observation.gait_period / STEP_DT / 2, STEP_DT / self.robot.substeps
        rules = {
            "Isaac Lab runs only the 29-joint G1 so far, so another robot.model needs sim=mujoco": (
                self.sim == "mujoco" or self.robot.model == "g1"
            ),
            "robot.driven=all needs robot.body=full": self.robot.driven == "legs" or self.robot.body == "full",
            'terrain.file and the name "file" in terrain.kinds go together': (
                bool(self.terrain.file) == ("file" in map(str.lower, self.terrain.kinds))
            ),
            "commands.stand, commands.turn and commands.forward add up to more than 1": (
                self.commands.stand + self.commands.turn + self.commands.forward <= 1
            ),
            "observation.map_cells, patch_cells and critic_cells must be odd, to have a centre": all(
                cells % 2 for cells in (*observation.map_cells, *observation.patch_cells, *observation.critic_cells)
            ),
            f"observation.gait_period must be a multiple of {2 * STEP_DT}": abs(half_period - round(half_period))
            < 1e-6,
            "rewards.gait and rewards.clearance need a clock: set observation.gait_period, or set them to 0": (
                observation.gait_period > 0 or self.rewards.gait == self.rewards.clearance == 0
            ),
            "ppo.mirror_augmentation needs observation.gait_period=0: a clock mirrors the policy already": not (
                self.ppo.mirror_augmentation and observation.gait_period
            ),
            f"ppo.robots x ppo.rollout_steps must be between 2 x ppo.minibatches and {MAX_ROLLOUT_SAMPLES:,}": (
                2 * self.ppo.minibatches <= samples <= MAX_ROLLOUT_SAMPLES
            ),
            "ppo.robots x ppo.rollout_steps x the cells observed is over the limit of 500 million": (
                samples * (math.prod(observation.critic_cells) + max(2 * math.prod(observation.patch_cells), 693))
                <= 5e8
            ),
            "ppo.hidden and fpm.hidden are each limited to 100 million weights": all(
                sum(map(math.prod, itertools.pairwise(part.hidden))) <= 1e8 for part in (self.ppo, self.fpm)
            ),
            "every weight in rewards is zero": bool(self.rewards.weights()),
            f"randomisation.max_delay must be 0, or at least one physics step of {physics_dt:g} s": not (
                0 < self.randomisation.max_delay < physics_dt - 1e-9
            ),
        }
        for needed, keys in NEEDED_BY.items():
            idle = [key for key in keys if flat[key] and not flat[needed]]
            rules[f"With {needed} = 0, set {' and '.join(idle)} to 0 too: it would have no effect"] = not idle
        for message, holds in rules.items():
            if not holds:
                raise InputError(message + ".")
        return self

    def flat(self) -> dict[str, Any]:
        return {key: value for key, value in super().flat().items() if key != STORED_ROBOT}

    def _keys(self) -> list[str]:
        return [*super().flat(), *(f"rewards.{name}" for name in [*(self.rewards.model_extra or {}), *_own_rewards()])]

    def _completed(self, changes: dict[str, Any]) -> dict[str, Any]:
        if changes.get("fpm"):  # short for fpm.file, as --fpm is
            changes["fpm.file"] = changes.pop("fpm")
        if "robot.model" in changes:
            changes.setdefault(STORED_ROBOT, "")
        off = [key for key in NEEDED_BY if key in changes and not convert(key, changes[key], _switch(key))]
        return {key: 0 for needed in off for key in NEEDED_BY[needed]} | changes

    def _unknown(self, key: str, nearby: list[str]) -> InputError:
        error = super()._unknown(key, nearby)
        return InputError(f"{error} {IMPORT_HINT}") if key.startswith("rewards.") else error

    @property
    def steps_per_iteration(self) -> int:
        return self.ppo.robots * self.ppo.rollout_steps

    @classmethod
    def from_preset(cls, name: str) -> Config:
        """Return the `lab` or the `paper` preset."""
        key = str(name).strip().lower()
        if key not in PRESETS:
            raise unknown("preset", name, PRESETS)
        changes = PRESETS[key]
        return cls().override({**changes, "rewards": NO_REWARDS | changes["rewards"]}) if changes else cls()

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
        tree = self.model_dump(exclude={"robot": {"description"}})
        return yaml.safe_dump(tree, sort_keys=False, default_flow_style=None, width=100)


def _switch(key: str) -> type:
    return bool if key == "observation.hints" else float


def _own_rewards() -> list[str]:
    return [name for name in REWARDS if REWARDS.source(name)]
