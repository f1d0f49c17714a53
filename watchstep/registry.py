"""The registries of named parts, to which users add their own: terms, methods, terrains and foothold models.

A run records the module that each of a user's parts came from. It never stores or imports the code.
"""

from __future__ import annotations

import importlib
import sys
from collections import UserDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from watchstep.errors import InputError, unknown

Part = TypeVar("Part")
IMPORT_HINT = "If it is your own, import its module first: --import MODULE."


class Registry(UserDict[str, Part]):
    """Parts by name. `modules` says which module registered each, and `find` ignores letter case."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.modules: dict[str, str] = {}

    def __setitem__(self, name: str, part: Part) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("collections"):  # inside `update`
            frame = frame.f_back
        self.data[name], self.modules[name] = part, frame.f_globals.get("__name__", "__main__")

    def define(self, name: str, part: Part, module: str) -> None:
        """Register a part of `module`, which may replace its own earlier definition but no other module's."""
        if name in self and self.modules[name] != module:
            raise InputError(f"{self.modules[name]} has a {self.kind} called {name!r} already. Choose another name.")
        self.data[name], self.modules[name] = part, module

    def spelling(self, name: str, others: Sequence[str] = ()) -> str:
        """The registered name that `name` means. `others` are further names that the caller takes."""
        known = [*others, *self]
        matches = [key for key in known if key == name] or [key for key in known if key.lower() == name.strip().lower()]
        if not matches:
            raise InputError(f"{unknown(self.kind, name, known)} {IMPORT_HINT}")
        return matches[0]

    def find(self, name: str) -> Part:
        return self[self.spelling(name)]

    def source(self, name: str) -> str | None:
        """`module:name` for a user's part, and None for one of ours or one that is not registered."""
        module = self.modules[name] if name in self else "watchstep"
        return None if module.partition(".")[0] == "watchstep" else f"{module}:{name.rpartition(':')[2]}"


REWARDS: Registry[Any] = Registry("reward term")
TERMINATIONS: Registry[Any] = Registry("termination term")
OBSERVATIONS: Registry[Any] = Registry("observation term")
METHODS: Registry[Any] = Registry("perception")
TERRAINS: Registry[Any] = Registry("terrain")
FOOTHOLD_MODELS: Registry[Any] = Registry("foothold model")
REGISTRIES = {each.kind: each for each in (REWARDS, TERMINATIONS, OBSERVATIONS, METHODS, TERRAINS, FOOTHOLD_MODELS)}


def snapshot() -> dict[str, dict[str, tuple[Any, str]]]:
    """The user's parts with their modules, by kind and name: for another process to `restore`."""
    return {
        kind: {name: (part, each.modules[name]) for name, part in each.items() if each.source(name)}
        for kind, each in REGISTRIES.items()
    }


def restore(parts: Mapping[str, Mapping[str, tuple[Any, str]]]) -> None:
    for kind, named in parts.items():
        for name, (part, module) in named.items():
            REGISTRIES[kind].data[name], REGISTRIES[kind].modules[name] = part, module


def require(sources: Mapping[str, Sequence[str]], where: object) -> None:
    """Refuse to go on without the user's parts that a run recorded: `module:name`, by the kind of part."""
    for kind, recorded in sources.items():
        registry = REGISTRIES[kind]
        for source in recorded:
            module, _, name = source.partition(":")
            if registry.source(name) or registry.source(source):
                continue
            remedy = f"Add --import {module}; in Python, `import {module}`."
            if module == "__main__":
                remedy = "Run its definition again, or move it into a module and add --import MODULE."
            origin = "a notebook or a script" if module == "__main__" else f"the module {module}"
            raise InputError(f"{where} uses the {kind} {name!r}, from {origin}. {remedy}")


def import_modules(modules: str | Sequence[str]) -> None:
    """Import users' modules, so that their parts are registered. Each is a name, or the path of a .py file."""
    for module in modules.split(",") if isinstance(modules, str) else modules:
        if not str(module).strip():
            continue
        path = Path(module := str(module).strip()).expanduser()
        folder, name = (path.resolve().parent, path.stem) if path.suffix == ".py" else (Path.cwd(), module)
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the module is there, and something that it imports is not
            raise InputError(f"There is no module {module!r}, here or on Python's path.") from None
