"""The argument parser, which raises `InputError` and names the nearest valid option."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from watchstep.errors import InputError, unknown

RUN_HELP = "a run folder, or the word pretrained"


class Parser(argparse.ArgumentParser):
    """The root parser. `command` adds a subcommand with the function that runs it."""

    commands: Any = None

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def command(self, name: str, handler: Callable[[argparse.Namespace], None], summary: str) -> Parser:
        self.commands = self.commands or self.add_subparsers(dest="command", required=True, metavar="COMMAND")
        parser = self.commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parser._negative_number_matcher = re.compile(r"-\.?\d")  # or argparse takes -1e-5 for an option
        parser.set_defaults(handler=handler)
        return parser

    def takes_imports(self) -> None:
        """Add `--import`, which `main` carries out before the command runs."""
        self.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module with your terms, method, terrain or foothold model; repeatable",
        )

    def takes_terrain(
        self, summary: str = "your own: a PNG, NPY or CSV of heights, or an OBJ, STL or PLY mesh"
    ) -> None:
        """Add `--terrain` and the options that describe its file, which `terrain_settings` reads."""
        self.add_argument("--terrain", metavar="FILE", help=summary)
        self.add_argument("--cell-size", metavar="M", help="of that file, in metres; for a mesh, 0.04 by default")
        self.add_argument("--height-scale", metavar="M", help="metres per unit of a table, or from black to white")
        self.add_argument("--black-is-unknown", action="store_true", default=None, help="in that image")
        self.add_argument("--mesh-scale", metavar="M", help="metres per unit of a mesh")
        self.add_argument("--up", metavar="AXIS", help="a mesh's vertical axis: x, y or z")
        self.add_argument("--unknown", metavar="HOW", help="cells without a height: hole (a mesh's default) or fill")

    def read(self, argv: list[str]) -> argparse.Namespace:
        """Parse `argv`. An option that names a setting, such as `--ppo.robots 64`, is added to `set`."""
        commands = self.commands.choices
        if argv and not argv[0].startswith("-") and argv[0] not in commands:
            raise unknown("command", argv[0], commands)
        if not argv or argv[0] not in commands:
            return self.parse_args(argv or ["--help"])
        options = [name for action in commands[argv[0]]._actions for name in action.option_strings]
        plain, settings, words = [], [], iter(argv)
        for word in words:
            name = word.partition("=")[0]
            if not word.startswith("--") or name in options or word == "--":
                plain.append(word)
            elif "--set" in options and ("." in name or "_" in name):
                settings.append(word[2:] if "=" in word else f"{word[2:]}={next(words, '')}")
            else:
                raise unknown("option", name, options)
        args = self.parse_args(plain)
        args.set = getattr(args, "set", []) + settings
        return args


def check_figure(option: str, path: str | None) -> None:
    if path and Path(path).suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"{option} must end in .png, .pdf or .svg; got {path}.")


def terrain_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that `--terrain` and its options name."""
    options = ("cell_size", "height_scale", "black_is_unknown", "mesh_scale", "up", "unknown")
    named = {f"terrain.{name}": getattr(args, name) for name in options if getattr(args, name) is not None}
    if named and not args.terrain:
        option = next(iter(named)).removeprefix("terrain.").replace("_", "-")
        raise InputError(f"--{option} describes the file given with --terrain.")
    return named | ({"terrain.file": args.terrain, "terrain.kinds": "file"} if args.terrain else {})


def pairs(texts: Sequence[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise InputError(f"Expected KEY=VALUE; got {text!r}.")
    return dict(text.split("=", 1) for text in texts)
