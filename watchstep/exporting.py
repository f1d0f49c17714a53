"""`export`: one ONNX file from raw readings to joint targets. docs/formats.md has its contract."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import onnx

from watchstep.config import STEP_DT
from watchstep.deploy.kinematics import G1_MOTORS
from watchstep.deploy.runtime import CHECKSUM_KEY, EXPORT_FORMAT, with_checksum
from watchstep.errors import InputError
from watchstep.files import set_aside, write_atomically
from watchstep.graph import check_parity, to_graph
from watchstep.learning.policy import Policy
from watchstep.learning.runs import Run, load
from watchstep.robot import robot_of

PACKAGE = Path(__file__).parent
DRIVER = ("__init__.py", "cli/*.py", "errors.py", "frames.py", "deploy/*.py", "robot/g1_links.csv")
TEXTS = ("STEPS.md", "requirements.txt")
TEXTS_OF_0_3 = {
    "291f3e71c95f11a9be18806f7ec0e5b2107c460d4bb43bfad3ce3022495770e8",
    "af09becdfa9c530de3455fae814b972ff1cc0f97ad7e4b91ed707fa3bcf2327f",
}
"""The SHA-256 of the texts that releases up to 0.3.1 wrote. Later exports list theirs in watchstep.pyz's comment."""


def export(run: str | Path | Run, out: str | Path) -> Path:
    """Write `policy.onnx` into the folder `out`, with what the robot's computer needs, and return its path.

    Another policy there, or a file of one of our names that somebody else wrote or edited, is renamed with a warning.
    """
    run, folder = load(run), Path(out).expanduser()
    if folder.is_file() or folder.suffix.lower() == ".onnx":
        raise InputError(f"{folder} must be a folder; policy.onnx is written inside it.")
    _write_folder(folder, policy_file(run.policy, run.env_steps))
    return folder / "policy.onnx"


def policy_file(policy: Policy, env_steps: int) -> bytes:
    """The content of `policy.onnx`, once it has been checked against `policy`."""
    settings, robot = policy.config.robot, robot_of(policy.config.robot)
    model, motors, sampler = to_graph(policy), robot.motors[settings.motors], policy.observer.sampler
    metadata = {
        "checksum": CHECKSUM_KEY,
        "format_version": EXPORT_FORMAT,
        "joint_names": robot.joint_names,
        "stiffness": motors.stiffness.tolist(),
        "damping": motors.damping.tolist(),
        "default_joint_pos": motors.default_pos.tolist(),
        "step_dt": STEP_DT,
        "heights_origin": np.round(sampler.origin, 9).tolist(),
        "heights_resolution": sampler.resolution,
        "perception": policy.config.perception,
        "env_steps": env_steps,
    }
    if settings.model != "g1":
        metadata["robot"] = settings.model if settings.model in G1_MOTORS else json.loads(robot.to_json())
        metadata["joint_limits"] = robot.joint_limits.tolist()
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    content = with_checksum(model.SerializeToString())
    check_parity(policy, content)
    return content


def _write_folder(folder: Path, policy: bytes) -> None:
    texts = {name: (PACKAGE / "deploy" / name).read_bytes() for name in TEXTS}
    driver = _driver(comment=" ".join(_digest(text) for text in texts.values()))
    unedited = _unedited(folder / "watchstep.pyz")
    for name, content in (texts | {"watchstep.pyz": driver, "policy.onnx": policy}).items():
        path = folder / name
        old = path.read_bytes() if path.exists() else content
        if old != content and _digest(old) not in unedited:
            set_aside(path)
        write_atomically(path, content)


def _unedited(driver: Path) -> set[str]:
    """The digests of the driver and the texts that an earlier export wrote, as it wrote them."""
    try:
        with zipfile.ZipFile(driver) as archive:
            digests = TEXTS_OF_0_3 | set(archive.comment.decode("latin-1").split())
            undated = all(entry.date_time == zipfile.ZipInfo().date_time for entry in archive.infolist())
            if undated and "watchstep/__init__.py" in archive.namelist():  # a tool that changes an entry dates it
                digests.add(_digest(driver.read_bytes()))
            return digests
    except (FileNotFoundError, zipfile.BadZipFile):
        return TEXTS_OF_0_3


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _driver(comment: str) -> bytes:
    """The command line with the part of the package that drives the robot, as one file that Python can run."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = comment.encode()
        archive.writestr(zipfile.ZipInfo("__main__.py"), (PACKAGE / "__main__.py").read_bytes())
        for path in sorted(path for pattern in DRIVER for path in PACKAGE.glob(pattern)):
            archive.writestr(zipfile.ZipInfo(path.relative_to(PACKAGE.parent).as_posix()), path.read_bytes())
    return content.getvalue()
