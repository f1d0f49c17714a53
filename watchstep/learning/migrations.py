"""Bringing a checkpoint of any released format up to the present one."""

from __future__ import annotations

from typing import Any

import torch

from watchstep.errors import InputError, check_format

FORMAT_VERSION = 3
ADDED_SETTINGS: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "robot": {"actions": "joint", "pace": 0.0, "catch_speed": 0.0, "hold_course": 0.0, "legs_collide": False},
        "rewards": {"pace": 0.0, "steep_speed": 0.0},
        "noise": {"faulty_every": 0},
        "observation": {"footing": False},
        "ppo": {"settle_by": 0, "clip_value": True},
    },
    3: {"commands": {"pause": 0.0}, "rewards": {"restless": 0.0}},
}
"""What the settings that each version added must be, for an older run to stay what it was."""
ADDED_BUFFERS = {2: "steepness", 3: "commands.pause_at"}
PROGRESS = ("iteration", "env_steps", "terrain_level")


class DamagedCheckpoint(InputError):
    """The file is there, but is not a checkpoint that can be read safely."""


def upgrade(content: Any, source: object = "The checkpoint") -> dict[str, Any]:
    """Check what a checkpoint holds, and bring it up to this release's format, in place."""
    check_format(source, content.get("format_version") if isinstance(content, dict) else None, FORMAT_VERSION)
    if not isinstance(content.get("config"), dict) or not content.keys() >= set(PROGRESS):
        raise DamagedCheckpoint(f"{source} is damaged: it holds no settings.")
    for version in range(content["format_version"] + 1, FORMAT_VERSION + 1):
        for group, values in ADDED_SETTINGS[version].items():
            content["config"][group] = content["config"].get(group, {}) | values
        if "env" in content:
            content["env"]["task"][ADDED_BUFFERS[version]] = torch.zeros_like(content["head_start"])
            content.setdefault("frames", [])
    content["format_version"] = FORMAT_VERSION
    return content
