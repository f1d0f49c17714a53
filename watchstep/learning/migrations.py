"""Bringing a checkpoint of any released format up to the present one, a version at a time."""

from __future__ import annotations

from typing import Any

import torch

from watchstep.config import NEEDED_BY, STEP_DT, Config
from watchstep.errors import InputError, check_format
from watchstep.perception.dataset import default_layout, unmirrored

FORMAT_VERSION = 5
PROGRESS = ("iteration", "env_steps", "terrain_level")
Checkpoint = dict[str, Any]


class DamagedCheckpoint(InputError):
    """The file is there, but is not a checkpoint that can be read safely."""


def upgrade(content: Any, source: object = "The checkpoint") -> Checkpoint:
    """Check what a checkpoint holds, and bring it up to this release's format, in place."""
    check_format(source, content.get("format_version") if isinstance(content, dict) else None, FORMAT_VERSION)
    if not isinstance(content.get("config"), dict) or not content.keys() >= set(PROGRESS):
        raise DamagedCheckpoint(f"{source} is damaged: it holds no settings.")
    try:
        for step in (_to_version_2, _to_version_3, _to_version_4, _to_version_5)[content["format_version"] - 1 :]:
            step(content)
    except (KeyError, TypeError, RuntimeError) as error:
        raise DamagedCheckpoint(f"{source} is damaged: it lacks what its format has ({error}).") from None
    content["format_version"] = FORMAT_VERSION
    return content


def _add(content: Checkpoint, settings: dict[str, dict[str, Any]], buffer: str, like: str = "age") -> None:
    """Give new settings the values with which the run stays what it was, and the task a new buffer."""
    for group, values in settings.items():
        content["config"][group] = content["config"].get(group, {}) | values
    if "env" in content:
        content["env"]["task"][buffer] = torch.zeros_like(content["env"]["task"][like])
        content.setdefault("frames", [])


def _to_version_2(content: Checkpoint) -> None:
    settings: dict[str, dict[str, Any]] = {
        "robot": {"actions": "joint", "pace": 0.0, "catch_speed": 0.0, "hold_course": 0.0, "legs_collide": False},
        "rewards": {"pace": 0.0, "steep_speed": 0.0},
        "noise": {"faulty_every": 0},
        "observation": {"footing": False},
        "ppo": {"settle_by": 0, "clip_value": True},
    }
    _add(content, settings, "steepness")


def _to_version_3(content: Checkpoint) -> None:
    _add(content, {"commands": {"pause": 0.0}, "rewards": {"restless": 0.0}}, "commands.pause_at")


def _to_version_4(content: Checkpoint) -> None:
    """The task's buffers have other names, and the foothold model reads the true left and right."""
    settings = content["config"]
    for needed, keys in NEEDED_BY.items():  # settings that had no effect are now refused
        group, name = needed.split(".")
        for key in () if settings[group].get(name, True) else keys:
            settings[key.partition(".")[0]][key.partition(".")[2]] = 0.0
    if settings["randomisation"]["max_delay"] < STEP_DT / settings["robot"]["substeps"] - 1e-9:
        settings["randomisation"]["max_delay"] = 0.0
    layout, fpm = default_layout(Config(**settings)), content.get("fpm_state_dict")
    content |= {"earlier_steps": 0, "early_refit": False}
    content["view_state_dict"] = {"fitted": fpm["head.weight"].any() if fpm else torch.tensor(False)}
    if fpm and len(fpm["mean"]) < len(layout.order):  # the new input, whose step it is, gets no weight
        for key, value in (("mean", 1.0), ("std", 1.0), ("body.0.weight", 0.0)):
            fpm[key] = torch.nn.functional.pad(fpm[key], (0, 1), value=value)
    if "env" not in content:
        return
    for frame in content["frames"]:
        frame["inputs"] = unmirrored(frame["inputs"], frame["phase"], layout)
    content["skipped_steps"] = content.pop("head_start")
    count, old, physics = len(content["skipped_steps"]), content["env"]["task"], content["env"]["physics"]
    names = {name: f"tracking.{name}" for name in ("steepness", "reach", "covered", "commanded")}
    names |= {"age": "episode_steps", "smooth_error": "tracking.error", "senses.mapper.sizes": "events.map_faults"}
    task = {"events.map_faults": torch.zeros(count, 14)} | dict.fromkeys(
        ["history", "next_history"], torch.zeros(count, 0)
    )
    content["random_states"] = [[content.pop("random_state"), old.pop("_extra_state")]]
    for key, value in old.items():
        if key.startswith("observer.view.") and not key.startswith("observer.view.fpm."):
            content["view_state_dict"][key.removeprefix("observer.view.")] = value
        if "observer." not in key:
            task[names.get(key, key).replace("disturbances.", "events.").replace("course.", "terrain.")] = value
    content["env"]["task"] = task
    if "sensors" in physics:  # MuJoCo's
        positions = (state := physics.pop("state")).shape[1] // 2  # after the time, one more than velocities
        physics["qpos"], physics["qvel"] = state[:, 1 : 1 + positions], state[:, 1 + positions :]
        physics["sensors"] = physics["sensors"][:, [1, 2, 3, 5, 6, 7]]  # the forces on the feet


def _to_version_5(content: Checkpoint) -> None:
    settings: dict[str, dict[str, Any]] = {
        "robot": {"model": "g1", "smoothing": 0.0, "ankle_torque": 50.0},
        "rewards": dict.fromkeys(["action_acc", "near_stop", "past_stop", "power", "landing", "high_step"], 0.0),
        "noise": {"camera": False},
        "observation": {"hints": False},
        "ppo": {"hint_loss": 0.0, "smoothness": 0.0},
    }
    settings["rewards"] |= {"overspeed": 1.0, "clearances": (0.0, 0.07), "early_share": 1.0, "uneven_share": 1.0}
    _add(content, settings, "previous_action", like="action")
    content.get("env", {}).get("physics", {}).pop("warm_start", None)
