"""Timing UniLab 1.5.2, the fastest CPU peer, through its own command in an environment of its own."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

from watchstep.errors import InputError
from watchstep.robot import G1

VARIABLE = "WATCHSTEP_UNILAB_PYTHON"
ROBOTS, ITERATIONS = 2048, 2
SAME_WORK = {  # what turns the `paper` preset into UniLab's `g1_walk_flat`
    "perception": "blind",
    "terrain.kinds": "flat",
    "robot.substeps": 3,
    "observation.critic_cells": (1, 1),
    "episode.max_tilt": 0.436,
    "episode.min_height": 0.55,
    "randomisation.assist": 0,
    "randomisation.steady_force": 0,
    "ppo.robots": ROBOTS,
    "ppo.mirror_augmentation": False,
}


def unilab_seconds(scratch: Path, our_shapes: bool) -> tuple[float, float]:
    """The time that its PPO takes on `g1_walk_flat` to collect `ITERATIONS` rollouts, and to learn from them."""
    if not (python := os.environ.get(VARIABLE)):
        raise InputError(f"Set {VARIABLE} to a Python that has `unilab[mujoco]==1.5.2` and `rsl-rl-lib<6`.")
    package = Path(_output([python, "-c", "import unilab; print(unilab.__path__[0])"], scratch).strip())
    settings = {
        "task": "g1_walk_flat/mujoco",
        "algo.num_envs": ROBOTS,
        "algo.max_iterations": ITERATIONS,
        "env.scene.model_file": _scene(package / "assets/robots/g1", scratch, our_shapes),
        "training.no_play": "true",
        "training.device": "cpu",
        "training.log_root": scratch,
    }
    log = _output([python, "-m", "unilab.scripts.train_rsl_rl", *(f"{k}={v}" for k, v in settings.items())], scratch)
    collecting, learning = (re.findall(rf"{name} time: *([\d.]+)s", log) for name in ("Collection", "Learning"))
    return sum(map(float, collecting)), sum(map(float, learning))


def _output(command: list[str], folder: Path) -> str:
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    done = subprocess.run(command, cwd=folder, env=offline, capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(f"UniLab did not run: {done.stderr[-600:]}")
    return done.stdout


def _scene(source: Path, scratch: Path, our_shapes: bool) -> Path:
    """Its scene without the meshes, which are only for show and would be downloaded."""
    robot = ElementTree.parse(source / "g1.xml")
    dropped = ("visual", "collision", "foot", "foot_capsule") if our_shapes else ("visual",)
    for parent in robot.iter():
        parent[:] = [e for e in parent if e.tag != "mesh" and not (e.tag == "geom" and e.get("class") in dropped)]
    shapes = {link.name: link.shapes.tolist() for link in G1.links}
    for body in robot.iter("body") if our_shapes else ():
        name = body.attrib["name"]
        for number, (radius, *ends) in enumerate(shapes.get(name, [])):
            key, kind, at = ("pos", "sphere", ends[:3]) if ends[:3] == ends[3:] else ("fromto", "capsule", ends)
            label = f"{name.replace('ankle_roll_link', 'foot_contact')}_{number}_geom"  # as its sensors expect
            ElementTree.SubElement(body, "geom", {key: " ".join(map(str, at))}, name=label, type=kind, size=str(radius))
    robot.write(scratch / "g1.xml")
    (scratch / "scene.xml").write_bytes((source / "scene_flat.xml").read_bytes())
    return scratch / "scene.xml"
