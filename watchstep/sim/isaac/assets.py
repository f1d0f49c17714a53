"""Our G1 and our tiles as Isaac Lab assets. Both are made on this machine: nothing is downloaded."""

from __future__ import annotations

import hashlib
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import isaaclab.sim as sim_utils
import numpy as np
import platformdirs
import trimesh
from filelock import FileLock
from isaaclab.actuators import ImplicitActuatorCfg
from isaaclab.assets import ArticulationCfg, AssetBaseCfg
from isaaclab.terrains.utils import create_prim_from_mesh
from isaaclab_newton.sim.schemas import NewtonArticulationCfg
from isaaclab_physx.sim.schemas import PhysxArticulationCfg

from watchstep.config import RobotConfig
from watchstep.robot import robot_of
from watchstep.robot.mjcf import build_model
from watchstep.terrain.surface import joined, triangles
from watchstep.terrain.tile import Tile

LONGEST_STEP = 0.005
"""A mesh has no inside, so contacts with it must be stiff, and that needs a short physics step."""
BETWEEN_TILES = 3.0


def g1_usd(robot: RobotConfig) -> Path:
    """Convert the robot to USD, unless this very model is in the user's cache already."""
    spec = build_model(robot_of(robot), robot)
    for motor in list(spec.actuators):  # Isaac Lab adds its own
        spec.delete(motor)
    for geom in spec.geoms:
        geom.contype, geom.solref = 1, [2 * LONGEST_STEP, 1]
    fused, torso = spec.compile().body("torso_link"), spec.body("torso_link")  # the XML would lack fused arms' mass
    torso.mass, torso.ipos, torso.iquat, torso.inertia = fused.mass[0], fused.ipos, fused.iquat, fused.inertia
    text = spec.to_xml()
    folder = (
        platformdirs.user_cache_path("watchstep", ensure_exists=True) / hashlib.sha256(text.encode()).hexdigest()[:16]
    )
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            from mujoco_usd_converter import Converter

            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (source := Path(scratch) / "g1.xml").write_text(text, encoding="utf-8")
                Converter(scene=False).convert(str(source), str(source.with_name("usd")))
                source.with_name("usd").rename(folder)
    return folder / "g1.usda"


def g1_cfg(robot: RobotConfig | None = None) -> ArticulationCfg:
    """The G1 for a scene, by default with all 29 joints. Its links are nested below `Robot/Geometry/pelvis`."""
    robot = robot or RobotConfig(body="full", driven="all")
    g1 = robot_of(robot)
    motors, collides = g1.motors[robot.motors], robot.body == "full" or robot.legs_collide

    def by_joint(values: Sequence[float] | np.ndarray) -> dict[str, float]:
        return dict(zip(g1.joint_names[: g1.simulated_joints(robot)], map(float, values), strict=False))

    return ArticulationCfg(
        prim_path="{ENV_REGEX_NS}/Robot",
        spawn=sim_utils.UsdFileCfg(
            usd_path=str(g1_usd(robot)),
            activate_contact_sensors=True,
            articulation_props=[
                PhysxArticulationCfg(enabled_self_collisions=collides),
                NewtonArticulationCfg(self_collision_enabled=collides),
            ],
            joint_drive_props=[sim_utils.UsdPhysicsDriveCfg(drive_type="force")],
            ensure_drives_exist=True,  # or PhysX leaves the robot limp
        ),
        init_state=ArticulationCfg.InitialStateCfg(pos=(0, 0, 0.8), joint_pos=by_joint(motors.default_pos)),
        actuators={
            "motors": ImplicitActuatorCfg(
                joint_names_expr=[".*"],
                stiffness=by_joint(motors.stiffness),
                damping=by_joint(motors.damping),
                armature=by_joint([link.armature for link in g1.links[1:]]),
                joint_effort_limit=by_joint(g1.torque_limits),
            )
        },
    )


def tile_origins(tiles: Sequence[Tile]) -> np.ndarray:
    """Where the centre of each tile lies [tiles, 3] in Isaac Lab's one world: on a square grid."""
    side = math.ceil(math.sqrt(len(tiles)))
    row, column = np.divmod(np.arange(len(tiles)), side)
    return np.stack([row - side // 2, column - side // 2, 0 * row], axis=1) * (tiles[0].extent + BETWEEN_TILES)


def ground_cfg(tiles: Sequence[Tile], friction: float) -> AssetBaseCfg:
    """The ground for a scene. A contact takes the greater friction of its two sides."""
    material = sim_utils.RigidBodyMaterialCfg(
        static_friction=friction, dynamic_friction=friction, friction_combine_mode="max"
    )

    def spawn(prim_path: str, cfg: sim_utils.SpawnerCfg, **pose: object) -> object:  # keeps the mesh out of env.yaml
        create_prim_from_mesh(prim_path, ground_mesh(tiles), physics_material=material)
        return sim_utils.get_current_stage().GetPrimAtPath(prim_path)

    return AssetBaseCfg(prim_path="/World/ground", spawn=sim_utils.SpawnerCfg(func=spawn), collision_group=-1)


def ground_mesh(tiles: Sequence[Tile]) -> trimesh.Trimesh:
    """Every tile at its origin, as one mesh."""
    corners, faces = joined([triangles(tile, origin) for tile, origin in zip(tiles, tile_origins(tiles), strict=True)])
    return trimesh.Trimesh(corners, faces, process=False)
