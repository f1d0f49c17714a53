"""Records what release 0.3.1 (c085ec0) computes along a fixed trajectory. Run it with that release on `PYTHONPATH`."""

from pathlib import Path

import numpy as np
import torch

import watchstep
from watchstep.evaluation.trials import playing, trial_config
from watchstep.learning.networks import Policy
from watchstep.task.curriculum import Course
from watchstep.task.rewards import TERMS
from watchstep.task.task import Task

HERE = Path(__file__).parent
COMMANDS = torch.tensor([[0.7, 0, 0], [0.4, 0.3, -0.3], [-0.5, 0.1, 0.2], [0, 0, 0]])
STEPS = 14


def course():
    return Course.of({name: [watchstep.make_tile(name, 0.5)] for name in ("stairs_up", "stones", "boxes", "ditch")}, 4)


def trajectory():
    """The pretrained policy's states, from the moment it is well out on the terrain. The last environment falls."""
    run, states = watchstep.load("pretrained"), []
    with playing(run, trial_config(run.config, 1), course()) as (env, actor):
        env.task.commands.hold(COMMANDS)
        for step in range(140 + STEPS + 1):
            env.physics.push(torch.tensor([[0, 0]] * 3 + [[0.6, 0.3]]) * (step > 138))
            env.advance(actor.mean(env.observe()["policy"]))
            states.append(env.physics.read())
    return states[140:]


def replay(config, policy, states):
    config = trial_config(config, 1).override(
        {"rewards": dict.fromkeys(TERMS, 1.0)} if policy.observer.drive.period else {}
    )
    task, rng = Task(config, policy.observer, course(), seed=0), torch.Generator().manual_seed(0)
    task.commands.hold(COMMANDS)
    task.tick[:] = torch.tensor([12.0, 33, 3, 17]) * bool(task.drive.period)
    task.observe(states[0])
    rows = []
    for state in states[1:]:
        action = 0.5 * torch.randn(4, task.drive.outputs, generator=rng)
        targets = task.act(action)
        fell = task.judge(state)[0]
        task.reward()
        row = {"action": action, "targets": targets, "fell": fell}
        row |= {f"reward/{name}": term(task) for name, term in TERMS.items()}
        row |= task.observe()
        rows.append(row | {"footholds": policy.observer.true_footholds(task.seen.footholds, task.tick)})
    return {key: torch.stack([row[key] for row in rows]).numpy() for key in rows[0]}


def exported(policy, states):
    """The graph's outputs, with its state carried on, over a map of fixed random heights."""
    heights = torch.rand(4, *policy.observer.sampler.map_cells, generator=torch.Generator().manual_seed(0)) * 0.3 - 0.9
    memory, rows = torch.zeros(4, policy.state_size), []
    for s in states * 3:
        rows.append(policy(s.lin_vel_w, s.ang_vel_b, s.base_quat, COMMANDS, s.joint_pos, s.joint_vel, heights, memory))
        memory = rows[-1][2]
    names = ("export/joint_targets", "export/footholds", "export/next_state")
    return {name: torch.stack([row[k] for row in rows[::3]]).numpy() for k, name in enumerate(names)}


with torch.no_grad():
    states = trajectory()
    np.savez_compressed(HERE / "trajectory.npz", *(torch.stack(field).numpy() for field in zip(*states, strict=True)))
    folders = {path.name: path / "run" for path in (HERE.parent / "stored").glob("v[123]")}
    for name, folder in (folders | {"pretrained": "pretrained"}).items():
        run = watchstep.load(folder)
        np.savez_compressed(
            HERE / f"{name}.npz", **replay(run.config, run.policy, states), **exported(run.policy, states)
        )
    for name in ("paper-fpm", "lab-hm", "lab-wild", "lab-naive"):
        preset, method = name.split("-")
        config = watchstep.Config.from_preset(preset).override({"perception": method})
        np.savez_compressed(HERE / f"{name}.npz", **replay(config, Policy(config), states))
