"""The commands that train and score runs: `train`, `evaluate` and `sweep`."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import watchstep
from watchstep.cli.parser import RUN_HELP, Parser, check_figure, pairs, terrain_settings
from watchstep.cli.viewing import draw
from watchstep.errors import InputError, TrainingError

if TYPE_CHECKING:
    from watchstep.config import Config


def add_commands(root: Parser) -> None:
    train = root.command("train", _train, "Co-train a policy and its foothold model.")
    train.add_argument("--perception", metavar="M", help="the method, such as fpm, hm or blind")
    train.add_argument("--seed", metavar="N")
    train.add_argument("--resume", action="store_true", help="continue the run in DIR, with its own settings")

    evaluate = root.command("evaluate", _evaluate, "Score a run or an exported policy on a benchmark.")
    evaluate.add_argument("run", metavar="RUN", help=f"{RUN_HELP}; for the last three suites, also a policy.onnx")
    suites = "locomotion (the default), corridor or footholds; obstacles, margins or gait"
    evaluate.add_argument("--suite", default="locomotion", help=suites)
    evaluate.add_argument("--map", default="true", help="true (the default) or blank; for the last three, also camera")
    evaluate.add_argument("--only", nargs="+", default=[], metavar="NAME", help="some obstacles or margins, as gap_55")
    evaluate.add_argument("--mjcf", metavar="FILE", help="for the last three: another model of the robot")
    evaluate.add_argument(
        "--figure", metavar="FILE", help="of the last three; default: outputs/<RUN>_<suite>_<map>.png"
    )
    evaluate.add_argument("--seed", default=0, metavar="N", help="of the terrain, the starts and the commands")
    evaluate.add_argument("--threads", default=0, metavar="N")
    evaluate.add_argument("--out", metavar="FILE", help="the CSV of episodes; default: in RUN/evaluation")

    sweep = root.command("sweep", _sweep, "Train and evaluate methods x settings x seeds, locally or on Slurm.")
    sweep.add_argument("--methods", nargs="+", default=["fpm", "hm", "blind"], metavar="M", help="or `all`")
    sweep.add_argument("--seeds", nargs="+", default=["0", "1", "2"], metavar="N", help="default: 0 1 2")
    sweep.add_argument(
        "--vary",
        nargs="+",
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="a setting's values; repeatable",
    )
    sweep.add_argument("--suites", nargs="*", default=["locomotion", "corridor", "footholds"], metavar="S")
    sweep.add_argument("--score-every", default=0, metavar="N", help="steps between short benchmarks in training")
    sweep.add_argument("--workers", default=0, metavar="N", help="runs at once; default: one per core")
    sweep.add_argument("--slurm", nargs="*", metavar="KEY=VALUE", help="run on Slurm, e.g. partition=cpu time=240")

    for parser in (train, sweep):
        parser.add_argument("--out", required=parser is train, default="outputs/sweep", metavar="DIR")
        parser.add_argument("--preset", metavar="P", help="lab (the default) or paper")
        parser.add_argument("--config", metavar="FILE", help="a YAML file of settings")
        parser.add_argument("--init", metavar="RUN", help="start from this run's networks, levels and settings")
        parser.add_argument("--fpm", metavar="FILE", help="a fitted foothold model, which is kept frozen")
        parser.add_argument("--steps", metavar="N", help="a run's total of environment steps")
        parser.add_argument("--threads", metavar="N", help="for each run")
        parser.add_argument("--device", metavar="D", help="auto (the default), cpu or cuda")
        parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="any setting")
        parser.epilog = "Any setting also works as an option, as in --ppo.robots 256. See docs/configuration.md."
    for parser in (train, sweep, evaluate):
        parser.takes_imports()
        parser.add_argument("--sim", metavar="NAME", help="the simulator: mujoco (the default) or isaac")
        parser.takes_terrain()
    for parser in (evaluate, sweep):
        parser.add_argument(
            "--episodes", metavar="N", help="per terrain, obstacle or value; or `paper` for the paper's count"
        )
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")


def _changes(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that options name."""
    options = ("perception", "init", "fpm", "steps", "seed", "threads", "sim", "device")
    named = {name: getattr(args, name, None) for name in options}
    return {key: value for key, value in named.items() if value is not None} | terrain_settings(args) | pairs(args.set)


def _config(args: argparse.Namespace) -> Config | None:
    """What --config and --preset name. Bad settings are refused here, before torch is loaded."""
    from watchstep.config import Config
    from watchstep.settings import read_yaml

    resume, init = getattr(args, "resume", False), _changes(args).get("init")
    if resume and args.config and not args.preset and (config := _over_the_runs_own(args.config, args.out)):
        return config
    if args.config and not init:
        init = read_yaml(Path(args.config).expanduser()).get("init")
    if init and not args.preset:
        from watchstep.learning.warm_start import inherited_config

        return Config.load(args.config, base=inherited_config(init)) if args.config else None
    config = Config.load(args.config, args.preset) if args.config else args.preset and Config.from_preset(args.preset)
    if config or not resume:
        (config or Config()).override(_changes(args))
    return config or None


def _over_the_runs_own(file: str, out: str) -> Config | None:
    """The settings of the run in `out`, with what the file changes. None with no run, or if it names another preset."""
    from watchstep.config import Config
    from watchstep.learning import runs
    from watchstep.training import resumed_config

    with contextlib.suppress(InputError):  # the file may be sound only with the run's settings under it
        if Config.load(file) != Config.load(file, "lab"):
            return None
    folder = Path(out).expanduser()
    return Config.load(file, base=resumed_config(runs.inspect(folder)[0])) if runs.checkpoints(folder) else None


def _train(args: argparse.Namespace) -> None:
    config = _config(args)
    run = watchstep.train(args.out, config, resume=args.resume, **_changes(args))
    if os.environ.get("RANK", "0") == "0":
        print(f"{args.out}: {run.env_steps:,} steps, mean terrain level {run.terrain_level:.2f}")


def _evaluate(args: argparse.Namespace) -> None:
    config = watchstep.Config().override(_changes(args))
    own = watchstep.HeightMap.from_config(config.terrain) if config.terrain.file else None
    out, suite = _episodes_file(args.out) if args.out else None, args.suite.strip().lower()
    check_figure("--figure", args.figure)

    from watchstep.evaluation.episodes import episodes_path, save_episodes
    from watchstep.evaluation.suites import SUITES, episode_count
    from watchstep.evaluation.walks import is_export
    from watchstep.learning.runs import PRETRAINED
    from watchstep.settings import flatten
    from watchstep.tables import write_table

    if args.figure and suite in SUITES:
        raise InputError("--figure is for the suites obstacles, margins and gait.")
    run, kind = args.run if is_export(args.run) else watchstep.load(args.run), args.map.strip().lower()
    options = {"seed": config.seed, "terrain": own, "threads": args.threads, "sim": config.sim, "mjcf": args.mjcf}
    scores = watchstep.evaluate(
        run, suite, args.episodes, progress=not args.json, map=kind, only=",".join(args.only), **options
    )
    print(json.dumps(scores) if args.json else "\n".join(f"{key:<24}{value}" for key, value in flatten(scores)))
    if out:
        print(f"Episodes: {write_table(scores.episodes, out)}", file=sys.stderr)
    elif suite in SUITES and kind == "true" and not run.folder.samefile(PRETRAINED):
        path = episodes_path(run, suite, episode_count(suite, args.episodes), config.seed, own, config.sim)
        print(f"Episodes: {save_episodes(scores.episodes, path)}", file=sys.stderr)
    if suite not in SUITES:
        source = Path(args.run).resolve()
        name = source.parent.name if source.name == "policy.onnx" else source.stem
        draw(lambda viz: viz.suite_plot(suite, scores), args.figure or f"outputs/{name}_{suite}_{kind}.png")


def _episodes_file(out: str) -> Path:
    """The path that `evaluate --out` names. It may replace nothing but a table of episodes, or an empty file."""
    from watchstep.evaluation.episodes import LABELS
    from watchstep.tables import read_table

    path = Path(out).expanduser()
    if path.exists() and not path.is_file():
        raise InputError(f"--out names the CSV file of episodes; {out} is a folder or a device.")
    if path.exists() and path.stat().st_size:
        try:
            read_table(path, LABELS)
        except InputError:
            raise InputError(f"{out} exists, and is not a table of episodes. Choose another --out.") from None
    return path


def _sweep(args: argparse.Namespace) -> None:
    config = _config(args)
    methods, seeds, suites = (
        [x for word in words for x in word.split(",") if x] for words in (args.methods, args.seeds, args.suites)
    )
    if methods == ["all"]:
        from watchstep.perception.views import METHODS

        methods = list(METHODS)
    slurm = {key: int(value) if value.isdigit() else value for key, value in pairs(args.slurm or []).items()}
    vary: dict[str, list[str]] = {}
    for key, *values in args.vary:
        vary.setdefault(key, []).extend(values)
    table = watchstep.sweep(
        args.out,
        methods,
        seeds,
        config,
        vary=vary,
        suite_names=suites,
        episodes=args.episodes,
        workers=args.workers,
        executor="local" if args.slurm is None else "slurm",
        slurm=slurm,
        score_every=args.score_every,
        **_changes(args),
    )

    from watchstep.evaluation.variants import setting_columns

    shown = ["method", "seed", *setting_columns(table), "status", "env_steps", "terrain_level"]
    shown += ["locomotion.train", "locomotion.ood", "locomotion.all_falls.train", "locomotion.all_falls.ood"]
    rounded = table.filter([*shown, "corridor.all"]).round({"terrain_level": 2})
    print(rounded.to_string(index=False))
    if "locomotion.train" in table:
        print("all_falls counts every fall; the authors' protocol, beside it, drops those in the first 3 s.")
    if len(crashed := table[table.status == "crashed"]):
        reasons = "; ".join(f"{row.run}: {row.error}" for row in crashed.itertuples())
        raise TrainingError(f"{len(crashed)} of {len(table)} runs crashed. {reasons}")
