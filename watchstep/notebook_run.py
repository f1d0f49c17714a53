"""One execution of a numbered notebook: its parameters, what it takes from the one before, and what it leaves."""

from __future__ import annotations

import ast
import contextlib
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from watchstep import config, registry
from watchstep.errors import InputError, unknown
from watchstep.files import write_output
from watchstep.settings import convert, flatten

OUTPUTS = Path("outputs")
SAVED = {"01": OUTPUTS / "footholds.npz", "03": OUTPUTS / "run", "05": OUTPUTS / "export", "07": OUTPUTS / "idea"}
"""Where a notebook saves its work, unless its `out` says otherwise."""
DEFAULTS, INJECTED = "# The notebook's parameters", "# Parameters\n"
"""How the cell of parameters begins, and the one that papermill adds."""
TYPES: dict[str, Any] = {
    **dict.fromkeys(["run", "out", "log", "data", "init", "fpm", "preset", "perception", "terrain"], str),
    **dict.fromkeys(["imports", "figures"], str),
    **dict.fromkeys(["terrains", "runs"], tuple[str, ...]),
    **dict.fromkeys(["horizon", "longest_horizon"], config.Horizon),
    **dict.fromkeys(["epochs", "trials", "episodes"], config.Count),
    **{"robots": config.Robots, "seconds": config.Seconds, "difficulty": config.Difficulty, "seed": config.Seed},
    **{"sim": config.Sim, "steps": config.Steps, "speed": config.Speed, "gait_period": config.Size},
    **{"huber_delta": config.Rate, "by_episode": bool, "settings": dict, "weights": tuple[config.Weight, ...]},
}
"""Of the notebooks' parameters. One that a user adds may have any type."""


class Stopped(Exception):
    """Ends a cell, and those after it, with a line and no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def _assigned(cell: str) -> list[str]:
    nodes = ast.walk(ast.parse(cell))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _injected(namespace: dict[str, Any]) -> list[str]:
    return [name for cell in namespace.get("In", []) if cell.startswith(INJECTED) for name in _assigned(cell)]


def check_parameters(namespace: dict[str, Any], **types: Any) -> None:
    """Convert and range-check a notebook's parameters in place, and refuse any other that papermill set.

    papermill itself only warns about a misspelt name, and then runs with the default. A parameter left at None
    is passed over.
    """
    if strange := [name for name in _injected(namespace) if name not in types]:
        raise unknown("parameter", strange[0], types)
    for name, hint in types.items():
        if namespace[name] is not None:
            namespace[name] = convert(name, namespace[name], hint)


class NotebookRun:
    """Checks the parameters in a notebook's `globals()`, imports its `imports`, and sets the figures' style.

    `key` is the notebook's `number` and a checksum of its parameters. Under papermill, it names the figures' folder.
    """

    def __init__(self, number: str, namespace: dict[str, Any]) -> None:
        from watchstep.viz import use_style

        cells = [cell for cell in namespace.get("In", []) if cell.startswith(DEFAULTS)]
        if not cells:
            raise InputError(f"Run the first code cell, which must begin with the line: {DEFAULTS}")
        check_parameters(namespace, **{name: TYPES.get(name, Any) for name in _assigned(cells[-1])})
        self.number, self.parameters = number, {name: namespace[name] for name in _assigned(cells[-1])}
        self.batch, self.notes = bool(_injected(namespace)), dict[str, str]()
        self.figures = Path(self.parameters.get("figures") or OUTPUTS / "figures" / (self.key if self.batch else ""))
        registry.import_modules(self.parameters.get("imports", ""))
        use_style()

    @property
    def key(self) -> str:
        return f"{self.number}_{_checksum(self.parameters | self.notes)}"

    def input(self, name: str, before: str, fallback: str | None) -> str | None:
        """The parameter `name`; or else what the notebook numbered `before` saved last; or else `fallback`."""
        saved = [path for path in (SAVED[before], *results(before).get("out", [])) if Path(path).exists()]
        if source := self.parameters[name]:
            print(f"Using {source}.")
        elif saved:
            print(f"Using {(source := str(max(saved, key=_changed_at)))}, which notebook {before} saved.")
        else:
            source = fallback
            print(f"Notebook {before} has saved nothing here, so this uses the pretrained run.")
        self.notes[name] = str(source)
        return source

    def output(self, is_anothers: Callable[[Path], bool] = lambda path: False) -> Path:
        """The parameter `out`, or else the usual place. In a batch, only the first parameters get that."""
        path, owner = Path(self.parameters["out"] or SAVED[self.number]), OUTPUTS / f".{self.number}.owner"
        if self.batch and not self.parameters["out"]:
            mine = _checksum(self.parameters | {"steps": 0})  # so that more steps resume
            OUTPUTS.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError), owner.open("x", encoding="ascii") as file:
                file.write(mine)
            if owner.read_text(encoding="ascii") != mine or is_anothers(path):
                path = path.with_stem(f"{path.stem}_{mine}")
        self.notes["out"] = str(path)
        return path

    def save(self, figure: Any, name: str) -> None:
        """Write a figure as PNG and PDF, and say where."""
        from watchstep.viz import save

        save(figure, name, self.figures)
        print(f"Figure: {self.figures / name}.png")

    def record(self, **values: Any) -> None:
        """Write the notebook's results beside its parameters, for `results`."""
        row = dict(flatten(self.parameters | self.notes | values))
        text = json.dumps(
            row, indent=1, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
        )
        print(f"Results: {write_output(OUTPUTS / 'results' / f'{self.key}.json', text.encode())}")

    @contextlib.contextmanager
    def interruptible(self, what_is_kept: str) -> Iterator[None]:
        """Answer an interrupt in the block with that sentence."""
        try:
            yield
        except KeyboardInterrupt:
            raise Stopped(f"Interrupted. {what_is_kept}") from None


def results(number: str | int, folder: str | Path = OUTPUTS) -> pd.DataFrame:
    """A row for each set of parameters with which a notebook has run to its end, with its results."""
    rows = {}
    for path in sorted(Path(folder).glob(f"results/{int(number):02}_????????.json"), key=_changed_at):
        try:
            rows[path.stem] = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and run notebook {number} again.") from None
    return pd.DataFrame.from_dict(rows, orient="index")


def _checksum(values: dict[str, Any]) -> str:
    return f"{zlib.crc32(repr(values).encode()):08x}"


def _changed_at(path: str | Path) -> float:
    """A run's folder changes when it is only read, but its table of metrics does not."""
    metrics = Path(path) / "metrics.csv"
    return (metrics if metrics.exists() else Path(path)).stat().st_mtime
