import ast
import tomllib
from pathlib import Path

import watchstep

LAYERS = [
    "errors frames",
    "deploy",
    "files process settings spreadsheets units tables registry presets config",
    "robot",
    "terrain",
    "perception",
    "task",
    "learning",
    "sim",
    "training evaluation graph exporting sweeps viz rehearsal",
    "labs bench notebook notebook_run cli __main__ __init__",
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}


def test_imports_run_one_way():
    root = Path(watchstep.__file__).parent
    for path in root.rglob("*.py"):
        importer = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("watchstep."):
                assert RANK[node.module.split(".")[1]] <= RANK[importer], f"{path.name} imports {node.module}"


def test_the_wheel_takes_every_notebook():
    root = Path(__file__).parents[1]
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
    included = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    notebooks = [*root.glob("notebooks/*.ipynb"), *root.glob("notebooks/labs/*.ipynb")]
    assert set(included) == {"data", *(path.relative_to(root).as_posix() for path in notebooks)}
