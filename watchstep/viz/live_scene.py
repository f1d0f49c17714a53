"""A playback as a viser scene: the terrain, the robot's shapes, its map, its patches and its predicted footholds."""

from __future__ import annotations

from typing import Any

import numpy as np
import trimesh
from PIL.ImageColor import getrgb
from scipy.spatial.transform import Rotation

from watchstep.deploy import OnnxPolicy
from watchstep.perception.sampler import PatchSampler
from watchstep.sim.mujoco.playback import Playback
from watchstep.terrain.surface import triangles
from watchstep.viz.replay import drawn_dark, in_world, place_patches
from watchstep.viz.style import DARK, FOOT_COLOURS, LIGHT, PREDICTED

TERRAIN, MAP = (140, 128, 100), (60, 60, 60)
LIFT = np.array([0, 0, 0.015])
"""Points are drawn this far over the terrain, or they would sink into it."""


class LiveScene:
    """The world moves under the camera, so the robot stays in view wherever the user has turned that."""

    def __init__(self, scene: Any, playback: Playback, policy: OnnxPolicy, sampler: PatchSampler | None) -> None:
        self.playback, self.sampler, model = playback, sampler, playback.body.model
        self.map_x, self.map_y = policy.map_points()
        scene.reset()
        self.world, self.focus = scene.add_frame("/world", show_axes=False), playback.body.data.qpos[:3].copy()
        plain = {"cast_shadow": False, "receive_shadow": False}
        scene.add_mesh_simple(
            "/world/terrain", *triangles(playback.body.tile), color=TERRAIN, flat_shading=True, **plain
        )
        self.geoms, self.shapes = np.flatnonzero(model.geom_bodyid), []
        for geom, dark in zip(self.geoms, drawn_dark(model)[self.geoms], strict=True):
            radius, half, _ = model.geom_size[geom]
            mesh, colour = trimesh.creation.capsule(2 * half, radius, [12, 12]), getrgb(DARK if dark else LIGHT)
            self.shapes.append(
                scene.add_mesh_simple(f"/world/{geom}", mesh.vertices, mesh.faces, color=colour, **plain)
            )
        clouds = {"map": (MAP, 0.008), "footholds": (getrgb(PREDICTED), 0.06)}
        clouds |= {side: (getrgb(colour), 0.022) for side, colour in FOOT_COLOURS.items()}
        flat = {"point_shape": "circle", "precision": "float32", "point_shading": "flat"}
        self.clouds = {
            name: scene.add_point_cloud(f"/world/{name}", np.zeros((0, 3)), colour, point_size=size, **flat)
            for name, (colour, size) in clouds.items()
        }

    def update(self, frame: tuple) -> None:
        """Show the robot as it is, and what the policy saw in the `frame` that `Playback.step` returned."""
        (_, qpos, _, inputs, outputs), body = frame, self.playback.body
        self.focus += 0.2 * (qpos[:3] - self.focus)
        self.world.position = -self.focus
        turns = Rotation.from_matrix(body.data.geom_xmat[self.geoms].reshape(-1, 3, 3)).as_quat(scalar_first=True)
        for shape, position, quat in zip(self.shapes, body.data.geom_xpos[self.geoms], turns, strict=True):
            shape.position, shape.wxyz = position, quat
        x, y = in_world(self.map_x, self.map_y, qpos[None])[:, 0]
        cells = np.stack([x, y, inputs["heights"][0] + qpos[2]], axis=-1)
        points = {"map": cells[np.isfinite(cells[..., 2])]}
        if not self.playback.blind:
            placed = place_patches(outputs[1][:, -2:], qpos[None], self.sampler, body.ground, body.tile.rim)[0][0]
            points |= dict(zip(FOOT_COLOURS, placed[:, :-1] + LIFT / 2, strict=False)) | {
                "footholds": placed[:, -1] + LIFT
            }
        for name, values in points.items():
            self.clouds[name].points = (values + LIFT).astype(np.float32)
