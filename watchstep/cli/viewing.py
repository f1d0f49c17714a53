"""The commands that show something: `robot` and `play`."""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import watchstep
from watchstep.cli.parser import RUN_HELP, Parser, check_figure, terrain_settings


def add_commands(root: Parser) -> None:
    robot = root.command("robot", _robot, "Check a robot before training, draw it, and say what was worked out.")
    robot.add_argument("model", metavar="MODEL", help="your robot's YAML file; or g1, g1-locked-waist or g1-23")
    robot.add_argument("--out", metavar="FILE", help="the picture; default: outputs/<the robot's name>.png")

    play = root.command("play", _play, "Steer a policy in the browser, in real time.")
    play.add_argument("run", nargs="?", default="pretrained", metavar="RUN", help=f"{RUN_HELP}; or a policy.onnx")
    play.takes_imports()
    play.takes_terrain("to begin on: a name such as stones, or a file of your own")
    play.add_argument("--difficulty", default=0.3, metavar="D", help="from -1 to 1; default: %(default)s")
    play.add_argument("--port", default=8080, metavar="N", help="on 127.0.0.1; default: the first free one from 8080")


def draw(figure_of: Callable[[Any], Any], file: str) -> None:
    """Save the figure that a function makes with `watchstep.viz`, and say where."""
    from watchstep import viz
    from watchstep.files import write_output

    viz.use_style()
    path = Path(file).expanduser()
    figure_of(viz).savefig(content := io.BytesIO(), format=path.suffix[1:].lower())
    print(f"Figure: {write_output(path, content.getvalue())}", file=sys.stderr)


def _robot(args: argparse.Namespace) -> None:
    check_figure("--out", args.out)
    robot = watchstep.read_robot(args.model)

    from watchstep.viz import robot_report

    print(robot_report(robot))
    draw(lambda viz: viz.draw_robot(robot), args.out or f"outputs/{robot.name}.png")


def _play(args: argparse.Namespace) -> None:
    settings, terrain = terrain_settings(args), args.terrain or "stairs_up"
    if Path(terrain).suffix:
        terrain = watchstep.HeightMap.from_config(watchstep.Config().override(settings).terrain)
    with watchstep.play(args.run, terrain, args.difficulty, args.port) as viewer:
        print(f"Open {viewer.url} in a browser. Ctrl-C stops.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            viewer.wait()
