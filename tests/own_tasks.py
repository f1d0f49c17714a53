"""Isaac Lab's stock velocity task with `foothold_patches` in place of `height_scan`, and no remote assets."""

import gymnasium
import mujoco
from isaaclab.actuators import ImplicitActuatorCfg
from isaaclab.managers import ObservationTermCfg, SceneEntityCfg
from isaaclab.utils import configclass
from isaaclab_tasks.core.velocity.config.g1.agents.rsl_rl_ppo_cfg import G1RoughPPORunnerCfg
from isaaclab_tasks.core.velocity.velocity_env_cfg import LocomotionVelocityRoughEnvCfg
from mujoco_usd_converter import Converter

from watchstep.sim.isaac.assets import g1_cfg
from watchstep.sim.isaac.terms import foothold_patches

BASE = "{ENV_REGEX_NS}/Robot/Geometry/pelvis"


@configclass
class BipedCfg(LocomotionVelocityRoughEnvCfg):
    def __post_init__(self):
        super().__post_init__()
        self.sim.physics = self.sim.physics.newton_mjwarp
        scene, ground = self.scene, self.scene.terrain.terrain_generator
        scene.robot, scene.sky_light, scene.terrain.visual_material = g1_cfg(), None, None
        ground.num_rows, ground.num_cols, ground.border_width = 1, 2, 1.0
        scene.height_scanner.prim_path, scene.contact_forces.prim_path = BASE, BASE + "(/.*_link)?"
        self.commands.base_velocity.debug_vis = False
        self.events.add_base_mass = self.events.base_com = self.events.base_external_force_torque = None
        self.rewards.feet_air_time = self.rewards.undesired_contacts = None
        self.terminations.base_contact.params["sensor_cfg"].body_names = "pelvis"
        self.observations.policy.height_scan = ObservationTermCfg(
            func=foothold_patches,
            params={
                "sensor_cfg": SceneEntityCfg("height_scanner"),
                "contact_cfg": SceneEntityCfg("contact_forces", body_names=".*_ankle_roll_link"),
                "fpm_settings": {"refit_every": 2, "samples": 1000, "epochs": 2},
            },
        )


def quadruped_cfg(folder):
    """The same task on a box with four straight legs, 0.6 m by 0.4 m apart."""
    spec = mujoco.MjSpec()
    spec.modelname, trunk = "dog", spec.worldbody.add_body(name="pelvis")
    trunk.add_freejoint()
    trunk.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.3, 0.15, 0.05], mass=8)
    for name, x, y in (("a", 0.3, 0.2), ("b", 0.3, -0.2), ("c", -0.3, 0.2), ("d", -0.3, -0.2)):
        leg = trunk.add_body(name=f"{name}_foot_link", pos=[x, y, -0.3])
        leg.add_joint(name=name, type=mujoco.mjtJoint.mjJNT_SLIDE, axis=[0, 0, 1], range=[-0.1, 0.1])
        leg.add_geom(size=[0.05, 0, 0], mass=1)
    spec.compile()
    (folder / "dog.xml").write_text(spec.to_xml())
    cfg = BipedCfg()
    robot = cfg.scene.robot
    robot.spawn.usd_path = Converter(scene=False).convert(str(folder / "dog.xml"), str(folder / "dog")).path
    robot.init_state.pos, robot.init_state.joint_pos = (0, 0, 0.36), {".*": 0.0}
    robot.actuators = {"legs": ImplicitActuatorCfg(joint_names_expr=[".*"], stiffness=2000.0, damping=50.0)}
    cfg.observations.policy.height_scan.params["contact_cfg"].body_names = ".*_foot_link"
    return cfg


@configclass
class AgentCfg(G1RoughPPORunnerCfg):
    def __post_init__(self):
        self.experiment_name, self.device, self.num_steps_per_env = "own", "cpu", 60
        self.algorithm.class_name = "watchstep.sim.isaac.terms:CoTrainingPPO"


def register():
    entry_points = {"env_cfg_entry_point": "own_tasks:BipedCfg", "rsl_rl_cfg_entry_point": "own_tasks:AgentCfg"}
    gymnasium.register("Own", "isaaclab.envs:ManagerBasedRLEnv", disable_env_checker=True, kwargs=entry_points)
