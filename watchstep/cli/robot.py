"""The commands that lead to the robot: `export`, `map` and `deploy`."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import watchstep
from watchstep.cli.parser import RUN_HELP, Parser, check_figure
from watchstep.errors import InputError, unknown

FRAMES = ("pelvis", "torso", "mid360")


def add_commands(root: Parser) -> None:
    export = root.command("export", _export, "Write policy.onnx, the one file that drives the robot.")
    export.add_argument("run", metavar="RUN", help=RUN_HELP)
    export.takes_imports()
    export.add_argument("--out", required=True, metavar="DIR")

    drawn = root.command("map", _map, "Draw the last elevation map in a ROS 1 or ROS 2 bag, or probe it.")
    drawn.add_argument("file", metavar="FILE", help="a .bag file; a ROS 2 bag's folder, or its .db3 or .mcap file")
    drawn.add_argument("--at", nargs=2, type=float, metavar=("X", "Y"), help="print only the height there, or nan")
    drawn.add_argument("--topic", metavar="NAME", help="if the bag has maps on several")
    drawn.add_argument("--out", metavar="FILE", help="the picture; default: outputs/<the bag's name>.png")

    deploy = root.command("deploy", _deploy, "Drive a G1 with an exported policy, or rehearse on a simulated one.")
    deploy.add_argument("folder", metavar="DIR", help="what `watchstep export` wrote")
    deploy.add_argument("--interface", metavar="NAME", help="the network interface that reaches the robot")
    deploy.add_argument("--domain", type=int, metavar="N", help="of DDS; default: 0, and 77 in a rehearsal")
    deploy.add_argument("--odometry-topic", default="rt/odom", metavar="NAME", help="default: %(default)s")
    tracked = "what the odometry tracks: pelvis, torso, mid360, or X Y Z ROLL PITCH YAW on torso_link"
    deploy.add_argument("--odometry-frame", nargs="+", metavar="FRAME", help=f"{tracked}; default: its child_frame_id")
    deploy.add_argument("--map-topic", default="rt/elevation_map", metavar="NAME", help="default: %(default)s")
    deploy.add_argument("--max-speed", type=float, default=0.8, metavar="M/S", help="at full stick; default: 0.8")
    deploy.add_argument("--mode-machine", type=int, metavar="N", help="vouch that this unknown one fits the policy")
    deploy.add_argument("--logs", metavar="DIR", help="default: DIR/logs")
    deploy.add_argument(
        "--rehearse", nargs="?", const="boxes", metavar="TERRAIN", help="simulate the robot on loopback"
    )
    deploy.add_argument("--difficulty", type=float, default=0.0, metavar="D", help="of a rehearsal's terrain")
    deploy.add_argument("--fault", metavar="NAME", help="to inject into a rehearsal, such as odometry-jump or map-dead")
    deploy.add_argument("--fault-at", type=float, metavar="S", help="seconds into the walk at which it sets in")
    for parser in (drawn, deploy):
        parser.add_argument("--layer", default="elevation", metavar="NAME", help="of the map; default: %(default)s")


def _export(args: argparse.Namespace) -> None:
    print(watchstep.export(args.run, args.out))


def _map(args: argparse.Namespace) -> None:
    from watchstep.deploy.bags import read_maps

    check_figure("--out", args.out)
    (ground,) = read_maps(args.file, args.topic, args.layer, last=True)
    if args.at:
        print(f"{float(ground.height(*args.at)):.6g}")
        return

    from watchstep.deploy.picture import draw_map

    path = Path(args.out or f"outputs/{Path(args.file).resolve().stem}.png").expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    draw_map(ground).savefig(path, dpi=130, bbox_inches="tight")
    print("{}: x from {:.2f} to {:.2f} m, y from {:.2f} to {:.2f} m".format(path, *ground.bounds))


def _deploy(args: argparse.Namespace) -> None:
    if not (args.interface or args.rehearse):
        raise InputError("Name the network interface that reaches the robot, as in --interface eth0; or --rehearse.")
    if not args.rehearse and (args.fault or args.fault_at is not None):
        raise InputError("--fault and --fault-at are for --rehearse only.")

    from watchstep.deploy import Runtime
    from watchstep.deploy.controller import Controller

    runtime = Runtime(Path(args.folder).expanduser())
    controller = Controller(runtime, args.max_speed, args.mode_machine, _frame(args.odometry_frame))

    from watchstep.deploy.dds import LOOPBACK, Network
    from watchstep.deploy.driver import drive

    logs, topics = args.logs or runtime.policy.path.parent / "logs", (args.odometry_topic, args.map_topic)
    if not args.rehearse:
        drive(controller, Network(args.interface, args.domain or 0, *topics, args.layer), logs)
        return

    from watchstep.rehearsal.realtime import DOMAIN, rehearse
    from watchstep.rehearsal.robot import Script

    interface = args.interface or LOOPBACK[sys.platform == "darwin"]
    network = Network(interface, DOMAIN if args.domain is None else args.domain, *topics, args.layer)
    script = Script(fault=args.fault, fault_at=args.fault_at)
    print(json.dumps(rehearse(controller, network, logs, script, args.rehearse, args.difficulty)))


def _frame(words: list[str] | None) -> str | list[float] | None:
    """The value of --odometry-frame: a name, or numbers."""
    if not words:
        return None
    try:
        return [float(word) for word in words]
    except ValueError:
        if (name := " ".join(words).lower()) not in FRAMES:
            raise unknown("odometry frame", name, FRAMES) from None
        return name
