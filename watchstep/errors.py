"""The two errors that users meet, and the wording of "did you mean"."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """An option, a setting or a file is wrong. The message says which, and what to do."""


class TrainingError(RuntimeError):
    """Training cannot go on. The last checkpoint is untouched."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `valid`, naming the nearest that is."""
    choices = list(valid)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.0)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = f" Valid: {', '.join(choices)}." if 1 < len(choices) <= 16 else ""
    return InputError(f"Unknown {kind} {name!r}.{hint}{listed}")


def check_range(name: str, value: float, low: float, high: float) -> None:
    """Refuse a value outside [low, high]. NaN is outside every range."""
    if not low <= value <= high:
        raise InputError(f"{name} must be between {low:,} and {high:,}; got {value}.")


def check_format(source: object, found: object, newest: int) -> None:
    """Refuse a stored file that has no format version, or one from a later release."""
    if not isinstance(found, int):
        raise InputError(f"{source} was not written by watchstep: it has no format version.")
    if found > newest:
        raise InputError(
            f"{source} has format version {found}, newer than this release reads ({newest}). Upgrade watchstep."
        )
