"""The command line: a thin layer over the package's functions, which are imported only when needed."""

from __future__ import annotations

import argparse
import json
import logging
import re
import sys
from collections.abc import Sequence

import watchstep
from watchstep.cli import experiments, robot, viewing
from watchstep.cli.parser import Parser
from watchstep.errors import InputError, TrainingError


def _parser() -> Parser:
    root = Parser(prog="watchstep", description="Teach a Unitree G1 to walk by watching its step.", allow_abbrev=False)
    root.add_argument("--version", action="version", version=f"watchstep {watchstep.__version__}")

    demo = root.command("demo", _demo, "Run notebooks 01 to 05: train a policy from nothing, and export it.")
    demo.add_argument("--out", default="outputs/demo", metavar="DIR", help="default: %(default)s")

    notebooks = root.command("notebooks", _notebooks, "Copy the notebooks and the students' labs into a folder.")
    notebooks.add_argument("out", metavar="DIR")
    notebooks.add_argument("--solutions", action="store_true", help="add the teacher's labs, in DIR/solutions")

    experiments.add_commands(root)
    viewing.add_commands(root)
    robot.add_commands(root)

    bench = root.command("bench", _bench, "Time every feature, small and large.")
    parts = "scaling, learning, paper, methods, features, runtime, widgets or unilab"
    bench.add_argument("--only", nargs="+", metavar="PART", help=parts)
    bench.add_argument("--threads", default=0, metavar="N", help="default: every core, up to 16")
    bench.add_argument("--json", action="store_true", help="print one JSON object")
    return root


def _demo(args: argparse.Namespace) -> None:
    from watchstep.notebook import demo

    demo(args.out)
    print(f"Notebooks, figures, run/ and export/policy.onnx are in {args.out}")


def _notebooks(args: argparse.Namespace) -> None:
    from watchstep.notebook import copy_notebooks

    print(f"Copied {len(copy_notebooks(args.out, args.solutions))} notebooks to {args.out}")


def _bench(args: argparse.Namespace) -> None:
    from watchstep.bench import bench, report

    results = bench(args.only, args.threads)
    print(json.dumps(results) if args.json else report(results))


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code: 2 for bad input, 1 for a failure, 130 after Ctrl-C."""
    logging.basicConfig(format="%(message)s")
    try:
        args = _parser().read(list(sys.argv[1:] if argv is None else argv))
        if imports := getattr(args, "imports", None):
            watchstep.import_modules(",".join(imports))
        args.handler(args)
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
