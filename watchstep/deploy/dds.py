"""DDS on one named interface, and the G1's commands with their checksum."""

from __future__ import annotations

import socket
import struct
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from xml.sax.saxutils import quoteattr

import numpy as np

from watchstep.deploy.controller import MotorCommand
from watchstep.errors import InputError, check_range, unknown

try:
    from cyclonedds.builtin import BuiltinDataReader, BuiltinTopicDcpsPublication
    from cyclonedds.core import DDSException, Policy, Qos
    from cyclonedds.domain import Domain, DomainParticipant
    from cyclonedds.pub import DataWriter
    from cyclonedds.sub import DataReader
    from cyclonedds.topic import Topic

    from watchstep.deploy import messages
except ImportError:
    raise InputError(
        "Driving and rehearsing need cyclonedds. Run `pip install cyclonedds`. Where it has no wheel, as on a Jetson "
        "or under Python 3.14, build its C library first: an export's STEPS.md has the commands."
    ) from None

LOOPBACK = ("lo", "lo0")
_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_LOW_CMD = struct.Struct("<2B2x" + "B3x5fI" * messages.MOTOR_SLOTS + "4I")


@dataclass(frozen=True)
class Network:
    """Where the robot is. A topic may have its ROS 2 name, such as /odom, or its DDS name, rt/odom."""

    interface: str
    domain: int = 0
    odometry_topic: str = "rt/odom"
    map_topic: str = "rt/elevation_map"
    layer: str = "elevation"

    def __post_init__(self) -> None:
        check_range("domain", self.domain, 0, 232)
        if self.interface not in (names := [name for _, name in socket.if_nameindex()]):
            raise unknown("network interface", self.interface, names)


class Bus:
    """A DDS participant. On loopback it sends nothing, discovery included, to any other address."""

    def __init__(self, network: Network) -> None:
        local = network.interface in LOOPBACK
        peers = '<ParticipantIndex>auto</ParticipantIndex><Peers><Peer address="127.0.0.1"/></Peers>' if local else ""
        config = f"""<CycloneDDS><Domain id="any"><General>
            <Interfaces><NetworkInterface name={quoteattr(network.interface)}/></Interfaces>
            </General>
            <Discovery>{peers}</Discovery><Tracing><Verbosity>severe</Verbosity></Tracing></Domain></CycloneDDS>"""
        try:
            self.domain = Domain(network.domain, config)
            self.participant = DomainParticipant(network.domain)
        except DDSException as error:
            raise InputError(f"DDS cannot start on {network.interface}. Is it up, with an address? {error}") from None

    def find_robot(self, give_up: Callable[[], bool]) -> str | None:
        """Wait until something offers rt/lowstate, and return the dialect in which to answer it."""
        publications = BuiltinDataReader(self.participant, BuiltinTopicDcpsPublication)
        newer = messages.DIALECTS["11"].LowState.__idl__.get_type_id()
        while not give_up():
            for writer in publications.take(64):
                if getattr(writer, "topic_name", None) == "rt/lowstate":
                    return "11" if writer.type_id == newer else "0.10"
            time.sleep(0.01)
        return None

    def reader(self, topic: str, kind: Any, reliable: bool = False) -> DataReader:
        """A reader of the newest message from other participants. Unless `reliable`, it hears every kind of writer."""
        reliability = Policy.Reliability.Reliable(0) if reliable else Policy.Reliability.BestEffort
        qos = Qos(reliability, Policy.History.KeepLast(1), Policy.IgnoreLocal.Participant)
        return DataReader(self.participant, self._topic(topic, kind), qos)

    def writer(self, topic: str, kind: Any) -> DataWriter:
        return DataWriter(self.participant, self._topic(topic, kind), Qos(Policy.History.KeepLast(1)))

    def _topic(self, name: str, kind: Any) -> Topic:
        try:
            return Topic(self.participant, name if name.startswith("rt/") else f"rt/{name.lstrip('/')}", kind)
        except DDSException:
            raise InputError(f"{name!r} cannot be the name of a topic.") from None


def newest(reader: DataReader) -> Any:
    """The message that has come since the last call, or None."""
    return next((sample for sample in reader.take(1) if sample.sample_info.valid_data), None)


def crc(command: Any) -> int:
    """Unitree's checksum of a LowCmd: CRC-32/MPEG-2 over the little-endian words of its C layout.

    zlib has the same polynomial with the bits in the other order, so they are reversed going in and coming out.
    """
    motors = (value for m in command.motor_cmd for value in (m.mode, m.q, m.dq, m.tau, m.kp, m.kd, m.reserve))
    words = np.frombuffer(_LOW_CMD.pack(command.mode_pr, command.mode_machine, *motors, *command.reserve), "<u4")
    reflected = zlib.crc32(words.astype(">u4").tobytes().translate(_REVERSED)) ^ 0xFFFFFFFF
    return int.from_bytes(reflected.to_bytes(4, "little").translate(_REVERSED), "big")


def low_command(motors: MotorCommand, mode_machine: int, types: Any = messages.UNITREE) -> Any:
    """The LowCmd for `motors`, with ankles and waist as pitch and roll. Spare slots stay disabled."""
    used = [types.MotorCmd(1, q, 0.0, 0.0, kp, kd, 0) for q, kp, kd in np.transpose(motors).tolist()]
    spare = [types.MotorCmd(0, 0.0, 0.0, 0.0, 0.0, 0.0, 0)] * (messages.MOTOR_SLOTS - len(used))
    command = types.LowCmd(0, mode_machine, used + spare, [0] * 4, 0)
    command.crc = crc(command)
    return command
