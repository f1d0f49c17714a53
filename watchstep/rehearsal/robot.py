"""The mock robot: a simulated G1 with an operator at its remote, which gives its messages as plain objects."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace as Message
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from watchstep.deploy import ElevationMap
from watchstep.deploy.controller import DAMPING, L2, MODE_MACHINES, R2, RAMP_S, REMOTE, UP, A, B
from watchstep.deploy.kinematics import G1_MOTORS
from watchstep.deploy.leg_odometry import GRAVITY
from watchstep.errors import check_range, unknown
from watchstep.sim.mujoco.camera import FRAME_PERIOD
from watchstep.sim.mujoco.simulated import MAP_PERIOD, SimulatedRobot

STATE_PERIOD = 0.004
TICKS_PER_FRAME = round(FRAME_PERIOD / STATE_PERIOD)
"""Each tick casts its share of a camera frame's rays, so that none holds up the state."""
STAND_AT = 0.1
WALK_AT = STAND_AT + RAMP_S + 0.3
FAULTS = {
    "zero-twist": False,
    "world-twist": False,
    "odometry-stall": True,
    "odometry-dead": True,
    "odometry-jump": True,
    "odometry-late": False,
    "lidar-odometry": False,
    "head-odometry": False,
    "map-stall": True,
    "map-dead": True,
    "map-empty": False,
    "map-turned": False,
    "sensor-dead": True,
    "remote-lost": True,
    "accelerometer-dead": False,
    "rival": False,
    "motor-hot": True,
    "motor-error": True,
}
"""Each fault, and whether it sets in during the walk or is there from the start. docs/hardware.md describes them."""


@dataclass(frozen=True)
class Script:
    """The operator stands the robot, starts the policy, walks for `seconds`, lets go of the stick, and presses L2+B."""

    seconds: float = 6.0
    stick: float = 0.75
    fault: str | None = None
    fault_at: float | None = None  # seconds after the stick is pushed; by default 3, or from the very start
    odometry_period: float = 0.1

    def __post_init__(self) -> None:
        if self.fault is not None and self.fault not in FAULTS:
            raise unknown("fault", self.fault, FAULTS)
        if self.fault_at is not None:
            check_range("fault_at", self.fault_at, -WALK_AT - 1, self.seconds)

    @property
    def end(self) -> float:
        return WALK_AT + 1 + self.seconds + 2

    @property
    def onset(self) -> float:
        if self.fault_at is not None:
            return WALK_AT + 1 + self.fault_at
        return WALK_AT + 4 if FAULTS.get(self.fault or "") else 0


class MockRobot:
    """Call `step` every `STATE_PERIOD`. A gantry holds the pelvis until the policy is seen to move the legs."""

    def __init__(self, body: SimulatedRobot, script: Script, layer: str = "elevation") -> None:
        self.body, self.script, self.layer = body, script, layer
        self.present, self.mode_machine = G1_MOTORS[body.robot.name], MODE_MACHINES[body.robot.name][0]
        self.ticks, self.now = 0, 0.0
        self.epoch = 0.0  # a stamp is this plus the simulation's time
        self.start, self.hanging, self.targets = body.data.qpos[:7].copy(), True, DAMPING.position
        self.late: deque[Message] = deque(maxlen=round(0.3 / script.odometry_period) + 1)
        self.accelerometer = GRAVITY
        self.fell, self.distance, self.speed = False, 0.0, 0.0
        self.command(*DAMPING)

    def command(self, position: np.ndarray, stiffness: np.ndarray, damping: np.ndarray) -> None:
        if self.now > WALK_AT and stiffness.any() and (position != self.targets).any():
            self.hanging = False
        self.targets = position
        self.body.command(*(values[self.present] for values in (position, stiffness, damping)))

    def step(self, running: bool = True) -> dict[str, Any]:
        """Advance, and return the `state`, `odometry` and `map` that are due. The script waits until `running`."""
        data = self.body.data
        if self.hanging:
            data.qpos[:7], data.qvel[:6] = self.start, 0
        velocity = data.qvel[:3].copy()
        self.body.advance(round(STATE_PERIOD / self.body.model.opt.timestep))
        felt = (data.qvel[:3] - velocity) / STATE_PERIOD * (not self.hanging) + GRAVITY
        self.accelerometer = felt @ data.body("pelvis").xmat.reshape(3, 3) + self.body.rng.normal(0, 0.3, 3)
        self.ticks, self.now = self.ticks + 1, self.now + STATE_PERIOD * running
        if not self.has("sensor-dead"):
            self.body.camera.scan(data, slice(self.ticks % TICKS_PER_FRAME, None, TICKS_PER_FRAME))
        if self.now < self.script.end:
            self.fell |= self.body.fallen()
            self.distance, self.speed = float(data.qpos[0]), math.hypot(*data.qvel[:2])
        messages: dict[str, Any] = {"state": self.state()}
        if self.ticks % round(self.script.odometry_period / STATE_PERIOD) == 0:
            messages["odometry"] = self.odometry()
        if self.ticks % round(MAP_PERIOD / STATE_PERIOD) == 0:
            messages["map"] = self.map()
        return {name: message for name, message in messages.items() if message}

    def has(self, fault: str, lasting: float = math.inf) -> bool:
        return self.script.fault == fault and 0 <= self.now - self.script.onset < lasting

    def remote(self) -> bytes:
        now, script = self.now, self.script
        if self.has("remote-lost"):
            return bytes(REMOTE.size)
        buttons = (L2 | UP) * (0 < now - STAND_AT < 0.2) | (R2 | A) * (0 < now - WALK_AT < 0.2)
        buttons |= (L2 | B) * (now > script.end)
        sticks = (0, -self.body.steering(), script.stick) if 0 < now - WALK_AT - 1 < script.seconds else (0, 0, 0)
        return b"\x55\x51" + REMOTE.pack(buttons, *sticks)[2:]  # a live remote is never all zero

    def state(self) -> Message:
        """A LowState."""
        _, gyro, quat, joint_pos, joint_vel = (values.tolist() for values in self.body.readings())
        idle = {"ddq": 0.0, "tau_est": 0.0, "vol": 48.0, "sensor": [0, 0], "reserve": [0] * 4}
        motors = [Message(mode=1, q=0.0, dq=0.0, temperature=[30, 30], motorstate=0, **idle) for _ in range(35)]
        for motor, q, dq in zip(self.present, joint_pos, joint_vel, strict=True):
            motors[motor].q, motors[motor].dq = q, dq
        if self.has("motor-hot"):
            motors[3].temperature = [82, 100]
        if self.has("motor-error"):
            motors[3].motorstate = 0x200
        accelerometer = (self.accelerometer * (not self.has("accelerometer-dead"))).tolist()
        imu = Message(quaternion=quat, gyroscope=gyro, accelerometer=accelerometer, rpy=[0.0] * 3, temperature=30)
        header = {"version": [0, 0], "mode_pr": 0, "mode_machine": self.mode_machine, "tick": self.ticks}
        return Message(
            **header, imu_state=imu, motor_state=motors, wireless_remote=self.remote(), reserve=[0] * 4, crc=0
        )

    def odometry(self) -> Message | None:
        """An Odometry, with 5 mm of noise."""
        if self.has("odometry-dead") or self.has("odometry-stall", 0.5):
            return None
        data = self.body.data
        frame, position, turn = "pelvis", data.qpos[:3], Rotation.from_quat(data.qpos[3:7], scalar_first=True)
        velocity = data.qvel[:3] if self.has("world-twist") else self.body.velocity()
        if self.has("lidar-odometry") or self.has("head-odometry"):
            torso = data.body("torso_link")
            turn = Rotation.from_quat(torso.xquat, scalar_first=True)
            position = torso.xpos + turn.apply([0.0003, 0, 0.428])
        if self.has("lidar-odometry"):
            frame, turn = "body", turn * Rotation.from_euler("xy", [math.pi, 0.051])
        if self.has("lidar-odometry") or self.has("zero-twist"):
            velocity = np.zeros(3)
        position = position + self.body.rng.normal(0, 0.005, 3) + [0.3 * self.has("odometry-jump"), 0, 0]
        pose = Message(position=_vector(position), orientation=_vector(turn.as_quat()))
        twist = Message(linear=_vector(velocity), angular=_vector(np.zeros(3)))
        self.late.append(
            Message(
                header=_header(self.epoch + data.time),
                child_frame_id=frame,
                pose=Message(pose=pose, covariance=[0.0] * 36),
                twist=Message(twist=twist, covariance=[0.0] * 36),
            )
        )
        return self.late[0 if self.has("odometry-late") else -1]

    def map(self) -> Message | None:
        """A GridMap of what the head's camera has seen."""
        if self.has("map-dead") or self.has("map-stall", 1.5):
            return None
        ground = self.body.map(kind="camera")
        heights = np.where(self.has("map-empty"), np.nan, ground.heights)
        ground = dataclasses.replace(ground, heights=heights, stamp=self.epoch + ground.stamp)
        return map_message(ground, self.layer, yaw=0.5 * self.has("map-turned"))


def map_message(ground: ElevationMap, layer: str, yaw: float) -> Message:
    """As a mapper sends it: the buffer's start has moved along with the map."""
    (rows, columns), (x0, x1, y0, y1) = ground.heights.shape, ground.bounds
    start = -round(x0 / ground.resolution) % rows, -round(y0 / ground.resolution) % columns
    dimensions = [
        Message(label="column_index", size=columns, stride=rows * columns),
        Message(label="row_index", size=rows, stride=rows),
    ]
    cells = np.roll(ground.heights[::-1, ::-1], start, (0, 1)).T.ravel().tolist()
    centre, quat = [(x0 + x1) / 2, (y0 + y1) / 2, 0], [0, 0, math.sin(yaw / 2), math.cos(yaw / 2)]
    pose = Message(position=_vector(centre), orientation=_vector(quat))
    return Message(
        header=_header(ground.stamp),
        info=Message(resolution=ground.resolution, length_x=x1 - x0, length_y=y1 - y0, pose=pose),
        layers=[layer],
        basic_layers=[],
        data=[Message(layout=Message(dim=dimensions, data_offset=0), data=cells)],
        outer_start_index=start[0],
        inner_start_index=start[1],
    )


def _vector(values: Any) -> Message:
    return Message(**dict(zip("xyzw", map(float, values), strict=False)))


def _header(stamp: float) -> Message:
    return Message(stamp=Message(sec=int(stamp), nanosec=int(stamp % 1 * 1e9)), frame_id="odom")
