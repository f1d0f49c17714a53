import contextlib
import importlib.util

import mujoco
import numpy as np
import pytest
import torch

from watchstep import Config, make_tile
from watchstep.evaluation.trials import trial_config
from watchstep.learning import runs
from watchstep.perception.observer import Observer
from watchstep.sim import open_env
from watchstep.sim.mujoco.playback import walk
from watchstep.task.curriculum import TileAssignment
from watchstep.task.task import Task

needs_isaac = pytest.mark.skipif(not importlib.util.find_spec("isaaclab"), reason="Isaac Lab is not installed")
SIMS = ["mujoco", pytest.param("isaac", marks=[needs_isaac, pytest.mark.isaac])]
TINY = Config().override(
    {
        "steps": 8 * 32 * 24,
        "threads": 1,
        "terrain": {"kinds": ["stones", "slope_up"], "variants": 1, "warmup_levels": 1},
        "episode.length_s": 2,
        "ppo": {"robots": 32, "rollout_steps": 24, "hidden": [32, 32], "epochs": 1, "minibatches": 2},
        "fpm": {"refit_every": 4, "samples": 1500, "epochs": 2},
    }
)


@contextlib.contextmanager
def calm_env(tiles, robots=1, config=None, **changes):
    """Robots on the given tiles with no noise, pushes or variation."""
    config = trial_config(config or Config(), threads=1).override(changes)
    task = Task(config, Observer(config), TileAssignment.of({"test": tiles}, robots), seed=0)
    with torch.no_grad(), open_env(task) as env:
        yield env


def stand(env, xy=None, yaw=None):
    """The state of every robot standing, by default in the middle of its tile."""
    xy = torch.zeros(env.num_envs, 2) if xy is None else torch.as_tensor(xy).float()
    return env.task.standing(xy, torch.zeros(env.num_envs) if yaw is None else torch.as_tensor(yaw).float())


def place(env, state):
    """Put every robot into `state`, commanded to stand, and return the observations."""
    env.physics.place(torch.ones(env.num_envs, dtype=torch.bool), state)
    env.task.commands.hold(torch.zeros(env.num_envs, 3))
    return env.observe()


def hold_still(env, steps):
    for _ in range(steps):
        env.advance(torch.zeros(env.num_envs, env.num_actions))


def final_state(folder):
    """All that a run's last checkpoint holds, but for its clock and its step limit."""
    content = runs.read_checkpoint(runs.checkpoints(folder)[-1])
    return {key: value for key, value in content.items() if key not in ("wall_s", "config", "user_parts")}


def assert_same_run(a, b):
    torch.testing.assert_close(final_state(a), final_state(b), rtol=0, atol=0)
    assert runs.read_metrics(a).drop(columns="wall_s").equals(runs.read_metrics(b).drop(columns="wall_s"))


def cast_down(model, data, x, y):
    """The height of the world's shapes under (x, y), by MuJoCo's ray caster."""
    groups = np.array([1, 0, 0, 0, 0, 0], dtype=np.uint8)
    distance = mujoco.mj_ray(model, data, np.array([x, y, 40.0]), np.array([0, 0, -1.0]), groups, 1, -1, None)
    return 40 - distance if distance >= 0 else -np.inf


def assert_parity(run, policy, seconds):
    """Over a closed-loop episode on the 29-joint robot."""
    episode = walk(policy, make_tile("stones", 0.0), seconds=seconds)
    assert len(episode.time) >= 15
    for inputs, outputs in zip(episode.inputs, episode.outputs, strict=True):
        expected = run.policy(**{name: torch.from_numpy(value) for name, value in inputs.items()})
        for got, want in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, rtol=0)
