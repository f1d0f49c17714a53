"""The notebooks: handing them out, and running them in batch."""

from __future__ import annotations

import asyncio
import signal
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from watchstep.errors import InputError
from watchstep.files import bundled, guarded_outputs, is_users, write_atomically
from watchstep.notebook_run import NotebookRun, check_parameters, results
from watchstep.process import deferred_interrupt

__all__ = ["NotebookRun", "check_parameters", "copy_notebooks", "demo", "execute", "results"]
EXECUTED = b'"input_path"'
"""In the metadata of a notebook that papermill wrote."""


def sources() -> list[Path]:
    return sorted(bundled("notebooks").glob("[0-9][0-9]_*.ipynb"))


def lab_sources() -> list[Path]:
    return sorted(bundled("notebooks").glob("labs/lab[0-9]_*.ipynb"))


def copy_notebooks(folder: str | Path, solutions: bool = False) -> list[Path]:
    """Write the notebooks and the students' labs into `folder`, and with `solutions` the teacher's too.

    Nothing is written if one of them is there already and was changed: that is somebody's work.
    """
    from watchstep.labs import NBGRADER_CONFIG, student_copy

    folder = Path(folder).expanduser()
    files = {folder / source.name: source.read_bytes() for source in sources()}
    files |= {folder / "labs" / source.name: student_copy(source) for source in lab_sources()}
    if solutions:
        files |= {folder / "solutions" / source.name: source.read_bytes() for source in lab_sources()}
        files[folder / "nbgrader_config.py"] = NBGRADER_CONFIG
    for path, content in files.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} exists and was changed. Move it, or choose another folder.")
    for path, content in files.items():
        write_atomically(path, content)
    return list(files)


def execute(source: Path, folder: Path, parameters: Mapping[str, Any]) -> Path:
    """Run a notebook through papermill, in `folder` and on this very Python, and leave the executed copy there."""
    import papermill
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager

    kernels: list[Any] = []
    executing = threading.Event()

    class ThisPython(AsyncKernelManager):
        """With no folders to search, "python3" is this interpreter, whatever kernels the user has installed."""

        def __init__(self, **options: Any) -> None:
            specs = KernelSpecManager(kernel_dirs=[])
            super().__init__(**options, kernel_spec_manager=specs, transport_encryption="auto")
            kernels.append(self)

    folder.mkdir(parents=True, exist_ok=True)
    target = folder.resolve() / source.name
    options = {"cwd": folder, "progress_bar": False, "kernel_manager_class": ThisPython}
    options["on_cell_execute"] = lambda **_: executing.set()
    # In the main thread, nbclient would answer Ctrl-C by killing the kernel, with whatever it had not saved.
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(papermill.execute_notebook, source, target, dict(parameters), **options)
        try:
            running.result()
        except papermill.PapermillExecutionError as error:
            raise InputError(f"{source.name} stopped: {error.evalue} (see {target})") from None
        except KeyboardInterrupt:
            with deferred_interrupt():
                while not running.done():  # a kernel ignores an interrupt that comes between two cells
                    if executing.is_set() and kernels[-1].has_kernel:  # and dies of one while it starts
                        asyncio.run(kernels[-1].provisioner.send_signal(signal.SIGINT))
                    wait([running], timeout=0.5)
            raise
    return target


def demo(out: str | Path, changes: Mapping[str, Mapping[str, Any]] | None = None) -> None:
    """Run notebooks 01 to 05, each on what the one before made. `changes` holds more parameters, by number.

    A folder of edited handouts is refused. An earlier demo's output that was edited is kept under another name.
    """
    folder = Path(out).expanduser()
    if folder.resolve() == bundled("notebooks").resolve():
        raise InputError(f"{folder} holds the notebooks themselves. Choose another folder.")
    chain: dict[str, dict[str, Any]] = {
        "01": {"out": "footholds.npz"},
        "02": {"data": "footholds.npz"},
        "03": {"out": "run"},
        "04": {"run": "run"},
        "05": {"run": "run", "out": "export"},
    }
    notebooks = {source.name[:2]: source for source in sources() if source.name[:2] in chain}
    for source in notebooks.values():
        path = folder / source.name
        if is_users(path) and (content := path.read_bytes()) != source.read_bytes() and EXECUTED not in content:
            raise InputError(f"{path} exists and was changed. Move it, or choose another folder.")
    for number, source in notebooks.items():
        started = time.monotonic()
        watch = f"; a few minutes, see {folder / 'run' / 'metrics.csv'}" if number == "03" else ""
        print(f"{source.stem}{watch} ... ", end="", flush=True, file=sys.stderr)
        if (folder / source.name).is_file() and (folder / source.name).read_bytes() == source.read_bytes():
            (folder / source.name).unlink()  # as handed out, so there is nothing to keep
        with guarded_outputs(folder, source.name):
            execute(source, folder, chain[number] | {"figures": "figures"} | dict((changes or {}).get(number, {})))
        print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)
