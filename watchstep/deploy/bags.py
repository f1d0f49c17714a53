"""Reading GridMaps from ROS 1 and ROS 2 bags, without ROS."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from watchstep.deploy.maps import ElevationMap
from watchstep.errors import InputError, unknown

GRID_MAP = "grid_map_msgs/msg/GridMap"
DEFINITIONS = {  # older ROS 2 bags do not hold them
    "grid_map_msgs/msg/GridMapInfo": "float64 resolution\nfloat64 length_x\nfloat64 length_y\ngeometry_msgs/Pose pose",
    GRID_MAP: "std_msgs/Header header\nGridMapInfo info\nstring[] layers\nstring[] basic_layers\n"
    "std_msgs/Float32MultiArray[] data\nuint16 outer_start_index\nuint16 inner_start_index",
}


def read_maps(
    path: str | Path, topic: str | None = None, layer: str = "elevation", last: bool = False
) -> Iterator[ElevationMap]:
    """Yield a bag's maps in order, or only the `last`.

    Args:
        path: a ROS 1 .bag file; a ROS 2 bag's folder, or its .db3 or .mcap file.
        topic: needed only if the bag has maps on more than one.
        layer: the one that holds heights.
        last: whether to pass over all but the newest.
    """
    path, types = Path(path).expanduser(), get_typestore(Stores.ROS2_HUMBLE)
    path = path.parent if path.name == "metadata.yaml" else path
    if not path.exists():
        raise InputError(f"There is no bag at {path}.")
    for name, text in DEFINITIONS.items():
        types.register(get_types_from_msg(text, name))
    try:
        with AnyReader([path], default_typestore=types) as bag:
            topics = {c.topic.lstrip("/") for c in bag.connections if c.msgtype == GRID_MAP and c.msgcount}
            if topic and topics and topic.lstrip("/") not in topics:
                raise unknown("topic", topic, sorted(topics))
            if not topics or (len(topics) > 1 and not topic):
                found = f"maps on several topics. Choose one with --topic: {', '.join(sorted(topics))}"
                raise InputError(f"{path} holds {found if topics else 'no GridMap messages'}.")
            wanted = topic.lstrip("/") if topic else topics.pop()
            raw = b""
            for _, _, raw in bag.messages([c for c in bag.connections if c.topic.lstrip("/") == wanted]):
                if not last:
                    yield ElevationMap.from_message(bag.deserialize(raw, GRID_MAP), layer)
            if last:
                yield ElevationMap.from_message(bag.deserialize(raw, GRID_MAP), layer)
    except InputError:
        raise
    except Exception as error:  # rosbags passes on those of sqlite, of the decompressors and of struct
        raise InputError(f"{path} is truncated, damaged or not a ROS bag: {error}") from None
