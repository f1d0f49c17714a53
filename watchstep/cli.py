"""The command line: a thin layer over the package's functions, which are imported only when needed."""

from __future__ import annotations

import argparse
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import watchstep
from watchstep.errors import InputError, TrainingError, unknown

if TYPE_CHECKING:
    from watchstep.config import Config

RUN_HELP = "a run folder, or the word pretrained"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def options(self) -> list[str]:
        return [name for action in self._actions for name in action.option_strings]


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    root = _Parser(prog="watchstep", description="Teach a Unitree G1 to walk by watching its step.", allow_abbrev=False)
    root.add_argument("--version", action="version", version=f"watchstep {watchstep.__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Any:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    demo = command("demo", "Run notebooks 01 to 05: train a policy from nothing, and export it.")
    demo.add_argument("--out", default="outputs/demo", metavar="DIR", help="default: %(default)s")

    notebooks = command("notebooks", "Copy the notebooks and the students' labs into a folder.")
    notebooks.add_argument("out", metavar="DIR")
    notebooks.add_argument("--solutions", action="store_true", help="add the teacher's labs, in DIR/solutions")

    train = command("train", "Co-train a policy and its foothold model.")
    train.add_argument("--perception", metavar="M", help="the method, such as fpm, hm or blind")
    train.add_argument("--seed", metavar="N")
    train.add_argument("--resume", action="store_true", help="continue the run in DIR, with its own settings")

    evaluate = command("evaluate", "Score a run on a benchmark.")
    evaluate.add_argument("run", metavar="RUN", help=RUN_HELP)
    evaluate.add_argument("--suite", default="locomotion", help="locomotion (the default), corridor or footholds")
    evaluate.add_argument("--seed", default=0, metavar="N", help="of the terrain, the starts and the commands")
    evaluate.add_argument("--threads", default=0, metavar="N")
    evaluate.add_argument("--out", metavar="FILE", help="the CSV of episodes; default: in RUN/evaluation")

    export = command("export", "Write policy.onnx, the one file that drives the robot.")
    export.add_argument("run", metavar="RUN", help=RUN_HELP)
    export.add_argument("--out", required=True, metavar="DIR")

    drawn = command("map", "Draw the last elevation map in a ROS 1 or ROS 2 bag, or probe it.")
    drawn.add_argument("file", metavar="FILE", help="a .bag file; a ROS 2 bag's folder, or its .db3 or .mcap file")
    drawn.add_argument("--at", nargs=2, type=float, metavar=("X", "Y"), help="print only the height there, or nan")
    drawn.add_argument("--topic", metavar="NAME", help="if the bag has maps on several")
    drawn.add_argument("--out", metavar="FILE", help="the picture; default: outputs/<the bag's name>.png")

    deploy = command("deploy", "Drive a G1 with an exported policy, or rehearse on a simulated one.")
    deploy.add_argument("folder", metavar="DIR", help="what `watchstep export` wrote")
    deploy.add_argument("--interface", metavar="NAME", help="the network interface that reaches the robot")
    deploy.add_argument("--domain", type=int, metavar="N", help="of DDS; default: 0, and 77 in a rehearsal")
    deploy.add_argument("--odometry-topic", default="rt/odom", metavar="NAME", help="default: %(default)s")
    deploy.add_argument("--map-topic", default="rt/elevation_map", metavar="NAME", help="default: %(default)s")
    deploy.add_argument("--max-speed", type=float, default=0.8, metavar="M/S", help="at full stick; default: 0.8")
    deploy.add_argument("--mode-machine", type=int, metavar="N", help="vouch that this unknown one has 29 joints")
    deploy.add_argument("--logs", metavar="DIR", help="default: DIR/logs")
    deploy.add_argument(
        "--rehearse", nargs="?", const="boxes", metavar="TERRAIN", help="simulate the robot on loopback"
    )
    deploy.add_argument("--difficulty", type=float, default=0.0, metavar="D", help="of a rehearsal's terrain")
    for parser in (drawn, deploy):
        parser.add_argument("--layer", default="elevation", metavar="NAME", help="of the map; default: %(default)s")

    sweep = command("sweep", "Train and evaluate methods x seeds, locally or on Slurm.")
    sweep.add_argument("--methods", nargs="+", default=["fpm", "hm", "blind"], metavar="M", help="or `all`")
    sweep.add_argument("--seeds", nargs="+", default=["0", "1", "2"], metavar="N", help="default: 0 1 2")
    sweep.add_argument("--suites", nargs="*", default=["locomotion", "corridor", "footholds"], metavar="S")
    sweep.add_argument("--score-every", default=0, metavar="N", help="steps between short benchmarks in training")
    sweep.add_argument("--workers", default=0, metavar="N", help="runs at once; default: one per core")
    sweep.add_argument("--slurm", nargs="*", metavar="KEY=VALUE", help="run on Slurm, e.g. partition=cpu time=240")

    bench = command("bench", "Time every feature, small and large.")
    parts = "training, processes, paper, methods, features, runtime, widgets or unilab"
    bench.add_argument("--only", nargs="+", metavar="PART", help=parts)
    bench.add_argument("--threads", default=2, metavar="N", help="default: %(default)s")

    for parser in (train, sweep):
        parser.add_argument("--out", required=parser is train, default="outputs/sweep", metavar="DIR")
        parser.add_argument("--preset", metavar="P", help="lab (the default) or paper")
        parser.add_argument("--config", metavar="FILE", help="a YAML file of settings")
        parser.add_argument("--steps", metavar="N", help="a run's total of environment steps")
        parser.add_argument("--threads", metavar="N", help="for each run")
        parser.add_argument("--device", metavar="D", help="auto (the default), cpu or cuda")
        parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="any setting")
        parser.epilog = "Any setting also works as an option, as in --ppo.robots 256. See docs/configuration.md."
    for parser in (train, sweep, evaluate):
        parser.add_argument("--sim", metavar="NAME", help="the simulator: mujoco (the default) or isaac")
        parser.add_argument("--terrain", metavar="FILE", help="your own ground: a PNG, NPY or CSV of heights")
        parser.add_argument("--cell-size", metavar="M", help="of that file, in metres")
        parser.add_argument("--height-scale", metavar="M", help="metres per unit of a table, or from black to white")
        parser.add_argument("--black-is-unknown", action="store_true", default=None, help="in that image")
    for parser in (evaluate, sweep):
        parser.add_argument("--episodes", metavar="N", help="per terrain, or `paper` for the paper's count")
    for parser in (evaluate, bench):
        parser.add_argument("--json", action="store_true", help="print one JSON object")
    return root, commands.choices


def _pairs(texts: Sequence[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise InputError(f"Expected KEY=VALUE; got {text!r}.")
    return dict(text.split("=", 1) for text in texts)


def _parse(argv: list[str]) -> argparse.Namespace:
    root, commands = _parsers()
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise unknown("command", argv[0], commands)
    if not argv or argv[0] not in commands:
        return root.parse_args(argv or ["--help"])
    options, plain, settings, words = commands[argv[0]].options(), [], [], iter(argv)
    for word in words:
        name = word.partition("=")[0]
        if not word.startswith("--") or name in options or word == "--":
            plain.append(word)
        elif "--set" in options and ("." in name or "_" in name):
            settings.append(word[2:] if "=" in word else f"{word[2:]}={next(words, '')}")
        else:
            raise unknown("option", name, options)
    args = root.parse_args(plain)
    args.set = getattr(args, "set", []) + settings
    return args


def _changes(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that options name."""
    named = {name: getattr(args, name, None) for name in ("perception", "steps", "seed", "threads", "sim", "device")}
    named |= {f"terrain.{name}": getattr(args, name) for name in ("cell_size", "height_scale", "black_is_unknown")}
    if args.terrain:
        named |= {"terrain.file": args.terrain, "terrain.kinds": "file"}
    elif args.cell_size or args.height_scale:
        raise InputError("--cell-size and --height-scale describe the file given with --terrain.")
    return {key: value for key, value in named.items() if value is not None} | _pairs(args.set)


def _config(args: argparse.Namespace) -> Config | None:
    """What --config and --preset name. Bad settings are refused here, before torch is loaded."""
    from watchstep.config import Config

    config = Config.load(args.config, args.preset) if args.config else args.preset and Config.from_preset(args.preset)
    if config or not getattr(args, "resume", False):
        (config or Config()).override(_changes(args))
    return config or None


def _train(args: argparse.Namespace) -> None:
    config = _config(args)
    run = watchstep.train(args.out, config, resume=args.resume, **_changes(args))
    if os.environ.get("RANK", "0") == "0":
        print(f"{args.out}: {run.env_steps:,} steps, mean terrain level {run.terrain_level:.2f}")


def _evaluate(args: argparse.Namespace) -> None:
    config = watchstep.Config().override(_changes(args))
    own = watchstep.HeightMap.from_config(config.terrain) if config.terrain.file else None
    if args.out and Path(args.out).is_dir():
        raise InputError(f"--out names the CSV file of episodes; {args.out} is a folder.")

    from watchstep.evaluation.suites import episode_count, episodes_path
    from watchstep.settings import flatten
    from watchstep.tables import write_table

    run, suite = watchstep.load(args.run), args.suite.lower()
    count = episode_count(suite, args.episodes)
    scores = watchstep.evaluate(
        run, suite, count, seed=config.seed, terrain=own, threads=args.threads, progress=not args.json, sim=config.sim
    )
    print(json.dumps(scores) if args.json else "\n".join(f"{key:<24}{value}" for key, value in flatten(scores)))
    if args.out or args.run != "pretrained":
        path = Path(args.out) if args.out else episodes_path(run, suite, count, config.seed, own, config.sim)
        print(f"Episodes: {write_table(scores.episodes, path)}", file=sys.stderr)


def _sweep(args: argparse.Namespace) -> None:
    config = _config(args)
    methods, seeds, suites = (
        [x for word in words for x in word.split(",") if x] for words in (args.methods, args.seeds, args.suites)
    )
    if methods == ["all"]:
        from watchstep.perception.views import METHODS

        methods = list(METHODS)
    slurm = {key: int(value) if value.isdigit() else value for key, value in _pairs(args.slurm or []).items()}
    table = watchstep.sweep(
        args.out, methods, seeds, config, suite_names=suites, episodes=args.episodes, workers=args.workers,
        executor="local" if args.slurm is None else "slurm", slurm=slurm, score_every=args.score_every,
        **_changes(args),
    )  # fmt: skip
    shown = ["method", "seed", "status", "env_steps", "terrain_level"]
    shown += ["locomotion.train", "locomotion.ood", "corridor.all"]
    print(table.filter(shown).round(2).to_string(index=False))
    if len(crashed := table[table.status == "crashed"]):
        reasons = "; ".join(f"{row.run}: {row.error}" for row in crashed.itertuples())
        raise TrainingError(f"{len(crashed)} of {len(table)} runs crashed. {reasons}")


def _bench(args: argparse.Namespace) -> None:
    from watchstep.bench import bench, report

    results = bench(args.only, args.threads)
    print(json.dumps(results) if args.json else report(results))


def _export(args: argparse.Namespace) -> None:
    print(watchstep.export(args.run, args.out))


def _map(args: argparse.Namespace) -> None:
    from watchstep.deploy.bags import read_maps

    if args.out and Path(args.out).suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--out must end in .png, .pdf or .svg; got {args.out}.")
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

    from watchstep.deploy import Runtime, wire
    from watchstep.deploy.controller import Controller
    from watchstep.deploy.driver import drive

    controller = Controller(Runtime(Path(args.folder).expanduser()), args.max_speed, args.mode_machine)
    logs, topics = args.logs or controller.runtime.policy.path.parent / "logs", (args.odometry_topic, args.map_topic)
    if not args.rehearse:
        drive(controller, wire.Network(args.interface, args.domain or 0, *topics, args.layer), logs)
        return

    from watchstep.sim.mujoco import rehearsal

    interface = args.interface or wire.LOOPBACK[sys.platform == "darwin"]
    network = wire.Network(interface, rehearsal.DOMAIN if args.domain is None else args.domain, *topics, args.layer)
    print(json.dumps(rehearsal.rehearse(controller, network, logs, rehearsal.Script(args.rehearse, args.difficulty))))


def _demo(args: argparse.Namespace) -> None:
    from watchstep.notebook import demo

    demo(args.out)
    print(f"Notebooks, figures, run/ and export/policy.onnx are in {args.out}")


def _notebooks(args: argparse.Namespace) -> None:
    from watchstep.notebook import copy_notebooks

    print(f"Copied {len(copy_notebooks(args.out, args.solutions))} notebooks to {args.out}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code: 2 for bad input, 1 for a failure, 130 after Ctrl-C."""
    logging.basicConfig(format="%(message)s")
    handlers = (_train, _evaluate, _sweep, _bench, _export, _map, _deploy, _demo, _notebooks)
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        {handler.__name__[1:]: handler for handler in handlers}[args.command](args)
    except (InputError, TrainingError, OSError) as error:
        print(f"watchstep: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except ModuleNotFoundError as error:  # on the robot's computer
        print(f"watchstep: this command needs {error.name}, which is not installed.", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("allocate memory|(enough|out of) memory", str(error)):
            raise  # torch's, on any device, are told apart only by their words
        print("watchstep: out of memory. Training needs less with a smaller --ppo.robots.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("watchstep: interrupted. Any training under way was saved.", file=sys.stderr)
        return 130
    return 0
