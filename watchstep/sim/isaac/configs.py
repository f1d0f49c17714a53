"""Isaac Lab's configurations of our task. The task's own settings travel inside, as `env.watchstep`."""

from __future__ import annotations

import json
from typing import Any

import isaaclab.sim as sim_utils
from isaaclab.envs import DirectRLEnvCfg
from isaaclab.scene import InteractiveSceneCfg
from isaaclab.utils import configclass
from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg, NewtonCollisionPipelineCfg, NewtonShapeCfg
from isaaclab_rl.rsl_rl import RslRlBaseRunnerCfg

from watchstep.config import STEP_DT, Config
from watchstep.learning import ranks
from watchstep.registry import REWARDS

LAB, PAPER = Config(), Config.from_preset("paper")


def _plain(config: Config) -> dict[str, Any]:
    return json.loads(json.dumps(config.override({"sim": "isaac"}).model_dump()))


def newton_cfg() -> NewtonCfg:
    """Physics that needs no Isaac Sim, and runs on a CPU too."""
    return NewtonCfg(
        solver_cfg=MJWarpSolverCfg(njmax=400, nconmax=100, integrator="implicitfast", use_mujoco_contacts=False),
        collision_cfg=NewtonCollisionPipelineCfg(max_triangle_pairs=2_500_000),
        default_shape_cfg=NewtonShapeCfg(ke=160_000.0, kd=1100.0),
    )


@configclass
class LabEnvCfg(DirectRLEnvCfg):
    """`G1Env` fills in the time step, the sizes and the scene's assets, once overrides have been applied."""

    watchstep: dict[str, Any] = _plain(LAB)
    playing: bool = False
    scene: InteractiveSceneCfg = InteractiveSceneCfg(num_envs=LAB.ppo.robots, env_spacing=0.0)
    sim: sim_utils.SimulationCfg = sim_utils.SimulationCfg(device=ranks.device("auto"), physics=newton_cfg())
    decimation: int = 4
    episode_length_s: float = STEP_DT
    observation_space: int = 0
    action_space: int = 0
    ui_window_class_type: None = None

    def __post_init__(self) -> None:
        """Give each of the user's reward terms a key, so that the command line can set its weight."""
        self.watchstep["rewards"] = dict.fromkeys(filter(REWARDS.source, REWARDS), 0.0) | self.watchstep["rewards"]

    def play_mode(self) -> None:
        super().play_mode()
        self.playing = True


@configclass
class PaperEnvCfg(LabEnvCfg):
    watchstep: dict[str, Any] = _plain(PAPER)
    scene: InteractiveSceneCfg = InteractiveSceneCfg(num_envs=PAPER.ppo.robots, env_spacing=0.0)


@configclass
class AlgorithmCfg:
    """PPO's settings are under `env.watchstep.ppo`."""

    class_name: str = "watchstep.sim.isaac.agent:RunnerAdapter"
    rnd_cfg: None = None


@configclass
class LabAgentCfg(RslRlBaseRunnerCfg):
    class_name: str = "OnPolicyRunner"
    experiment_name: str = "watchstep_g1_lab"
    algorithm: AlgorithmCfg = AlgorithmCfg()
    device: str = ranks.device("auto")
    seed: int = LAB.seed
    max_iterations: int = -(-LAB.steps // LAB.steps_per_iteration)
    num_steps_per_env: int = 0  # taken from env.watchstep.ppo.rollout_steps
    save_interval: int = 100
    obs_groups: dict[str, list[str]] = {"actor": ["policy"], "critic": ["critic"]}  # noqa: RUF012
    empirical_normalization: bool = False
    init_at_random_ep_len: bool = False  # our runner does both itself, and waits for the GPU only once a rollout
    check_for_nan: bool = False


@configclass
class PaperAgentCfg(LabAgentCfg):
    experiment_name: str = "watchstep_g1"
    max_iterations: int = PAPER.steps // PAPER.steps_per_iteration
