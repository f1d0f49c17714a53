"""The DDS types: Unitree's `unitree_hg`, and ROS 2's Odometry and GridMap, under their DDS names."""

# mypy: disable-error-code="misc"
from types import SimpleNamespace
from typing import Any

from cyclonedds.idl import make_idl_struct
from cyclonedds.idl.types import array, byte, float32, float64, int16, int32, sequence, uint8, uint16, uint32

MOTOR_SLOTS = 35


def _struct(name: str, **fields: Any) -> Any:
    package, _, kind = name.partition("/")
    return make_idl_struct(kind, f"{package}::msg::dds_::{kind}_", fields)


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


def _unitree(octet: Any) -> SimpleNamespace:
    motor_cmd = _struct("unitree_hg/MotorCmd", mode=octet, **_all(float32, "q dq tau kp kd"), reserve=uint32)
    imu_state = _struct(
        "unitree_hg/IMUState",
        quaternion=array[float32, 4],
        **_all(array[float32, 3], "gyroscope accelerometer rpy"),
        temperature=int16,
    )
    motor_state = _struct(
        "unitree_hg/MotorState",
        mode=octet,
        **_all(float32, "q dq ddq tau_est"),
        temperature=array[int16, 2],
        vol=float32,
        sensor=array[uint32, 2],
        motorstate=uint32,
        reserve=array[uint32, 4],
    )
    modes, tail = _all(octet, "mode_pr mode_machine"), {"reserve": array[uint32, 4], "crc": uint32}
    low_cmd = _struct("unitree_hg/LowCmd", **modes, motor_cmd=array[motor_cmd, MOTOR_SLOTS], **tail)
    low_state = _struct(
        "unitree_hg/LowState",
        version=array[uint32, 2],
        **modes,
        tick=uint32,
        imu_state=imu_state,
        motor_state=array[motor_state, MOTOR_SLOTS],
        wireless_remote=array[octet, 40],
        **tail,
    )
    return SimpleNamespace(
        MotorCmd=motor_cmd, LowCmd=low_cmd, ImuState=imu_state, MotorState=motor_state, LowState=low_state
    )


DIALECTS = {"0.10": _unitree(byte), "11": _unitree(uint8)}
"""The same bytes are sent, but Cyclone DDS 0.10 and 11 describe a uint8 differently, and then never connect."""
UNITREE = DIALECTS["0.10"]
"""That of Unitree's own SDK."""

Time = _struct("builtin_interfaces/Time", sec=int32, nanosec=uint32)
Header = _struct("std_msgs/Header", stamp=Time, frame_id=str)
Point = _struct("geometry_msgs/Point", **_all(float64, "x y z"))
Vector3 = _struct("geometry_msgs/Vector3", **_all(float64, "x y z"))
Quaternion = _struct("geometry_msgs/Quaternion", **_all(float64, "x y z w"))
Pose = _struct("geometry_msgs/Pose", position=Point, orientation=Quaternion)
Twist = _struct("geometry_msgs/Twist", linear=Vector3, angular=Vector3)
PoseWithCovariance = _struct("geometry_msgs/PoseWithCovariance", pose=Pose, covariance=array[float64, 36])
TwistWithCovariance = _struct("geometry_msgs/TwistWithCovariance", twist=Twist, covariance=array[float64, 36])
Odometry = _struct(
    "nav_msgs/Odometry", header=Header, child_frame_id=str, pose=PoseWithCovariance, twist=TwistWithCovariance
)

Dimension = _struct("std_msgs/MultiArrayDimension", label=str, size=uint32, stride=uint32)
Layout = _struct("std_msgs/MultiArrayLayout", dim=sequence[Dimension], data_offset=uint32)
Floats = _struct("std_msgs/Float32MultiArray", layout=Layout, data=sequence[float32])
GridMapInfo = _struct("grid_map_msgs/GridMapInfo", **_all(float64, "resolution length_x length_y"), pose=Pose)
GridMap = _struct(
    "grid_map_msgs/GridMap",
    header=Header,
    info=GridMapInfo,
    **_all(sequence[str], "layers basic_layers"),
    data=sequence[Floats],
    outer_start_index=uint16,
    inner_start_index=uint16,
)
