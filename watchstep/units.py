"""Units in the headings of users' tables: `base_x [mm]`, `Base X (mm)`, `base_x_mm`."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import NamedTuple

TIME = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0}
LENGTH = {"m": 1.0, "dm": 0.1, "cm": 0.01, "mm": 1e-3, "km": 1e3, "in": 0.0254, "ft": 0.3048}
ANGLE = {"rad": 1.0, "mrad": 1e-3, "deg": math.pi / 180}


def _per_second(units: dict[str, float]) -> dict[str, float]:
    return {unit + ending: factor for unit, factor in units.items() for ending in ("s", "ps")}


SPEED = _per_second(LENGTH) | {"kmh": 1 / 3.6, "kmph": 1 / 3.6, "kph": 1 / 3.6, "mph": 0.44704}
ANGULAR_SPEED = _per_second(ANGLE) | {"dps": math.pi / 180, "rpm": math.pi / 30}
"""Each table gives SI units per unit, under its symbol without punctuation: km/h is `kmh`."""

SYMBOLS = TIME | LENGTH | ANGLE | SPEED | ANGULAR_SPEED
SPELLINGS = {
    "°|degrees?": "deg",
    "radians?": "rad",
    "met(er|re)s?": "m",
    "sec(ond)?s?": "s",
    "minutes?": "min",
    "hours?|hr": "h",
    "inch(es)?": "in",
    "feet|foot": "ft",
    "kilo": "k",
    "centi": "c",
    "millis?$": "ms",
    "milli": "m",
    "micro|\N{GREEK SMALL LETTER MU}": "u",
    "nanos?$": "ns",
    "nano": "n",
    r"^in\W|per|[\W_]|1$": "",
}


class Heading(NamedTuple):
    """A column's name, in lower case with underscores, and the units that it states, as they were typed."""

    name: str
    units: list[str]
    suffixed: bool  # whether a unit was taken off the end of the name


def symbol(unit: str) -> str:
    """The key of a unit in the tables: `Degrees/sec` is `degs`."""
    unit = unicodedata.normalize("NFKC", unit).lower().strip()
    for spelling, short in SPELLINGS.items():
        unit = re.sub(spelling, short, unit)
    return unit


def parse_heading(text: str) -> Heading:
    """Split a heading into its name and its units, which stand in brackets or at its end."""
    units = [unit for unit in re.findall(r"[(\[]([^)\]]*)", text) if symbol(unit)]
    words = re.findall(r"[^\W_]+|°", re.sub(r"[(\[].*", "", text.lower()))
    for split in range(max(len(words) - 4, 1), len(words)):
        suffix = " ".join(words[split:])
        if symbol(suffix) in SYMBOLS:
            return Heading("_".join(words[:split]), [suffix, *units], suffixed=True)
    return Heading("_".join(words), units, suffixed=False)
