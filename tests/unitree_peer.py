"""Run by test_dds.py in a Python that has Unitree's SDK. It answers each LowCmd with a LowState made of it."""

import sys

from unitree_sdk2py.core.channel import ChannelFactoryInitialize, ChannelPublisher, ChannelSubscriber
from unitree_sdk2py.idl import default
from unitree_sdk2py.idl.nav_msgs.msg.dds_ import Odometry_
from unitree_sdk2py.idl.unitree_hg.msg.dds_ import LowCmd_, LowState_
from unitree_sdk2py.utils.crc import CRC

ChannelFactoryInitialize(int(sys.argv[2]), sys.argv[1])
commands = ChannelSubscriber("rt/lowcmd", LowCmd_)
states, odometry = ChannelPublisher("rt/lowstate", LowState_), ChannelPublisher("rt/odom", Odometry_)
for channel in (commands, states, odometry):
    channel.Init()
state, moved = default.unitree_hg_msg_dds__LowState_(), default.nav_msgs_msg_dds__Odometry_()
state.imu_state.quaternion, state.imu_state.gyroscope = [1, 2, 3, 4], [5, 6, 7]
state.wireless_remote[2:4] = [0b100000, 0b10000]  # L2 and Up
moved.header.frame_id, moved.pose.pose.orientation.w, moved.twist.twist.linear.y = "odom", 4, 6
while command := commands.Read():
    state.tick, state.mode_machine = CRC().Crc(command), command.mode_machine
    for motor, told in zip(state.motor_state, command.motor_cmd, strict=True):
        motor.q, motor.dq, motor.tau_est = told.q, told.kp, told.kd
    states.Write(state)
    odometry.Write(moved)
