"""The twenty exercises, four to a lab: their inputs, a reference, and what the common slips give."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from scipy import special, stats

from watchstep.config import Config

Array = np.ndarray
Case = dict[str, Any]
NAN = float("nan")


@dataclass(frozen=True)
class Exercise:
    """`case(rng, n)` gives the arguments of the n-th try, which the `reference` and the `slips` take by name."""

    start: str  # the hint for one who has not begun
    case: Callable[[Generator, int], Case]
    reference: Callable[..., Any] | None
    slips: dict[str, Callable[..., Any]]  # by their hints
    dtype: type | None = float  # of the array that an experiment gets; None for a class
    within: float = 1e-5
    builds_on: str = ""
    call: Callable[..., Any] = field(default=lambda answer, **case: answer(*case.values()))
    fault: Callable[..., str] = field(default=lambda answer, result, **case: "")  # what values alone do not show


def _draw(rng: Generator, *shape: int, size: float = 1.0) -> Array:
    return rng.uniform(-size, size, shape).round(2)


def _complex(points: Array) -> Array:
    return points[..., 0] + 1j * points[..., 1]


def _of_kind(kinds: str, fault: str) -> Callable[..., str]:
    return lambda answer, result, **case: "" if result.dtype.kind in kinds else fault


def _signal(rng: Generator, n: int) -> Case:
    lengths = rng.integers(1, 7, 1 + n // 3)
    return {"signal": np.repeat((np.arange(len(lengths)) + n) % 2 == 1, lengths)}


def _runs(signal: Array) -> list[tuple[int, int]]:
    lengths = [len(list(run)) for _, run in itertools.groupby(signal)]
    return list(zip(itertools.accumulate(lengths, initial=0), lengths, strict=False))


def _steady(signal: Array, rules: tuple[tuple[bool, int], ...] = ((False, 4), (True, 3))) -> Array:
    for value, shortest in rules:
        lengths = [length for _, length in _runs(signal)]
        signal = signal ^ ((signal == value) & (np.repeat(lengths, lengths) < shortest))
    return signal


def _next_touchdown(signal: Array, after: int = 1, early: int = 0, clean: bool = True, mask: bool = True) -> list[int]:
    down = _steady(signal) if clean else signal
    landings = [start - early for start, _ in _runs(down) if start and down[start]]
    last = -1 if mask or not landings else landings[-1]
    return [next((at for at in landings if at >= frame + after), last) for frame in range(len(signal))]


def _to_heading_frame(points: Array, base: Array, yaw: Array) -> Array:
    turned = _complex(points - base) * np.exp(-1j * yaw)
    return np.column_stack([turned.real, turned.imag])


def _walking(rng: Generator, n: int) -> Case:
    rows, gains = 1 + n // 4, {"stance": rng.integers(3, 7) / 10, "k": rng.integers(1, 9) / 20}
    return {"velocity": _draw(rng, rows, 2), "command": _draw(rng, rows, 2), "wait": abs(_draw(rng, rows)), **gains}


def _raibert(velocity: Array, command: Array, wait: Array, stance: float, k: float) -> Array:
    return (velocity.T * (wait + stance / 2 + k)).T - k * command + [0, 0.1]


def _best_constant(values: Array, loss: Callable[[Array], Array]) -> float:
    return min(np.linspace(values.min(), values.max(), 2001), key=lambda guess: loss(values - guess).sum())


def _overshoot(error: Array) -> Array:
    """A loss that is not symmetric."""
    return np.where(error > 0, 1, 3) * error**2


def _episodes(rng: Generator, n: int) -> Case:
    numbers = rng.choice(90, 5 + n // 2, replace=False)
    episode = np.repeat(numbers, rng.integers(1, 4, len(numbers)))
    return {"episode": rng.permutation(episode), "share": (0.2, 0.3, 0.7)[n % 3], "rng": np.random.default_rng(n)}


def _unfair_split(answer: Any, result: Array, episode: Array, share: float, rng: Generator) -> str:
    if result.shape != episode.shape:
        return "Return one value for each frame."
    if result.dtype != bool:
        return "Return booleans. With 0 and 1, `~` gives -1 and -2, and indexing picks the first two frames."
    held, count = set(episode[result]), len(set(episode))
    if held & set(episode[~result]):
        return "No episode may have frames on both sides."
    if len(held) != round(share * count):
        return f"{round(share * count)} of these {count} episodes must be true, not {len(held)}."
    splits = [tuple(answer(episode, share, each)) for each in map(copy.deepcopy, [rng] * 6 + rng.spawn(12))]
    if len(set(splits[:6])) > 1:
        return "The same `rng` gave different splits. Draw from `rng`, not from `np.random`."
    return "" if len(set(splits)) > 1 else "Every `rng` gave the same split. Choose at random, with `rng`."


def _to_world(x: Array, y: Array, base: tuple[float, float], yaw: float) -> tuple[Array, Array]:
    point = (x + 1j * y) * np.exp(1j * yaw) + complex(*base)
    return point.real, point.imag


def _cell_of(point: Array, rounding: Callable[[Array], Array] = np.round) -> Array:
    return rounding(np.add(point, (0.8, 0.5)) * 20).astype(int)


def _point(rng: Generator, n: int) -> Array:
    """Further out as `n` grows, and never on the border of two cells."""
    return (_draw(rng, 2, size=0.3 + n / 40) + 0.002).round(3)


def _map_and_point(rng: Generator, n: int) -> Case:
    numbered = np.add.outer(100.0 * np.arange(33), np.arange(21))
    numbered[rng.random(numbered.shape) < 0.1 * (n > 40)] = NAN
    return {"heights": numbered, "point": _point(rng, n)} | ({"size": 3 + 2 * (n > 30)} if n < 50 else {})


def _patch(heights: Array, point: Array, size: int = 7, wrap: bool = False, inside: bool = False) -> Array:
    first = _cell_of(point) - size // 2
    for axis, start in enumerate(first.clip(0, np.subtract(heights.shape, size)) if inside else first):
        cells = np.minimum(start + np.arange(size), heights.shape[axis] - 1)
        heights = heights.take(cells, axis, mode="wrap" if wrap else "clip")
    return heights


def _cells(rng: Generator, n: int) -> Case:
    kinds = [0.1, 0.9, -0.3, -0.6, -0.65, -0.7, -2, NAN][5 * (n % 10 == 9) :]
    return {"cells": rng.choice(kinds, (7, 7) if n > 40 else (2, 2 + n // 20))}


def _encode(cells: Array, top: float = 0.5, empty: float = 0.0, unknown: int = -1) -> tuple[Array, Array]:
    flags = np.select([np.isnan(cells), cells < -0.65], [unknown, 1])
    ground = cells[flags == 0].clip(-top, top)
    return np.where(flags, ground.mean() if len(ground) else empty, cells.clip(-0.5, 0.5)), flags


def _grid(rng: Generator, n: int, least: int) -> Array:
    heights = _draw(rng, *((49, 33) if n > 50 else (least + 2 + 2 * (n // 20), least)))
    return np.where(rng.random(heights.shape) < 0.1, NAN, heights).astype(np.float32)


def _blindfold(heights: Array, average: Callable[[Array], Any] = np.nanmedian, reach: int = 2) -> Array:
    rows, columns = (abs(np.arange(cells) - cells // 2) <= reach for cells in heights.shape)
    return np.full(heights.shape, average(heights[rows][:, columns]))


def _shift(heights: Array, cells: int, fill: float = NAN) -> Array:
    return np.pad(heights, [(3, 3), (0, 0)], constant_values=fill)[3 - cells :][: len(heights)]


def _wilson(successes: int, trials: int) -> tuple[float, float]:
    return stats.binomtest(successes, trials).proportion_ci(method="wilson")


def _textbook_interval(successes: int, trials: int) -> Array:
    share = successes / trials
    return share + np.array([-1.96, 1.96]) * np.sqrt(share * (1 - share) / trials)


def _robots(rng: Generator, n: int) -> Case:
    feet, command = (torch.tensor(_draw(rng, 2 + n // 20, *shape)).float() for shape in ((2, 2), (3,)))
    return {"feet": feet, "command": command, "lead": 0.4 if n < 30 else 0.25}


def _centres(view_class: Any, feet: torch.Tensor, command: torch.Tensor, lead: float) -> Any:
    view = view_class(Config(), inputs=0)
    view.lead = lead
    return view.centres(SimpleNamespace(feet_h=lambda: feet, command=command))


def _ahead(feet: torch.Tensor, command: torch.Tensor, lead: float) -> torch.Tensor:
    return torch.stack([foot + lead * command[:, :2] for foot in feet.unbind(1)], dim=1)


def _lookup_error(foothold: Array, slip: Array, twist: float) -> float:
    return abs(_complex(foothold) * (np.exp(1j * twist) - 1) + _complex(slip))


def _pushed(delay_class: Any, steps: int, pushed: list[int]) -> list[Any] | None:
    """Long lists are pushed as the experiment's readings are: in dictionaries."""
    line = delay_class(steps)
    results = [line.push({"reading": value} if len(pushed) > 8 else value) for value in pushed]
    return [each["reading"] if isinstance(each, dict) else each for each in results] if any(results) else None


def _delayed(steps: int, pushed: list[int], first: int | None = None) -> list[int]:
    return ([pushed[0] if first is None else first] * steps + pushed)[: len(pushed)]


def _joints(rng: Generator, n: int) -> Case:
    names = tuple("abcdefghijklm"[: 3 + n // 6])
    wanted = rng.permutation(names).tolist()
    return {"values": _draw(rng, len(names)).astype(np.float32), "names": names, "wanted": wanted}


def _reorder(values: Array, names: Any, wanted: Any) -> list[float]:
    return list(map(dict(zip(names, values, strict=True)).__getitem__, wanted))


def _situation(rng: Generator, n: int) -> Case:
    """One thing at a time is just past its limit, on it, or NaN."""
    lower, upper, joint = -0.1 - abs(_draw(rng, 3)), 0.1 + abs(_draw(rng, 3)), rng.integers(3)
    case = {"state_age": 0.02, "tilt": 0.3, "targets": np.zeros(3), "lower": lower, "upper": upper}
    beyond = (0.005, 0, -0.005, NAN)[n // 4 % 4]
    if n % 4 < 2:
        return case | ({"state_age": 0.06 + beyond}, {"tilt": 0.8 + beyond})[n % 4]
    return case | {"targets": np.where(np.arange(3) == joint, (lower - beyond, upper + beyond)[n % 2], 0)}


def _margins(state_age: float, tilt: float, targets: Array, lower: Array, upper: Array) -> Array:
    return np.r_[0.06 - state_age, 0.8 - tilt, targets - lower, upper - targets]


EXERCISES = {
    "runs": Exercise(
        "A run starts wherever a value differs from the one before.",
        _signal,
        _runs,
        {
            "The last run ends with the signal, though nothing changes there.": lambda signal: _runs(signal)[:-1],
            "Give each run's length, not where it ends.": lambda signal: np.cumsum(_runs(signal), axis=1),
            "Time in the air makes runs too.": lambda signal: [run for run in _runs(signal) if signal[run[0]]],
        },
        dtype=int,
        fault=_of_kind("iu", "Starts and lengths must be integers, since they index the signal."),
    ),
    "steady": Exercise(
        "Use `runs`, once for each rule.",
        _signal,
        _steady,
        {
            "The order matters: fill the short gaps first.": partial(_steady, rules=((True, 3), (False, 4))),
            "A run of just 4, or 3, frames is not shorter than that.": partial(_steady, rules=((False, 5), (True, 4))),
            "Three frames in the air are shorter than four.": partial(_steady, rules=((False, 3), (True, 3))),
        },
        dtype=bool,
        builds_on="runs",
        fault=_of_kind("b", "Return booleans. With 0 and 1, `~` gives -1 and -2."),
    ),
    "next_touchdown": Exercise(
        "List the touchdowns first. `np.searchsorted` then finds the next one for every frame at once.",
        _signal,
        _next_touchdown,
        {
            "At a touchdown itself, the label is already the one after it.": partial(_next_touchdown, after=0),
            "After the last touchdown there is no label: mask with -1.": partial(_next_touchdown, mask=False),
            "A touchdown is the first frame down, not the last in the air.": partial(_next_touchdown, early=1),
            "A scuff is not a touchdown: use `steady`.": partial(_next_touchdown, clean=False),
        },
        dtype=int,
        builds_on="steady",
    ),
    "to_heading_frame": Exercise(
        "Draw it. Subtract the base first, and then turn.",
        lambda rng, n: {"points": _draw(rng, 1 + n, 2), "base": _draw(rng, 1 + n, 2), "yaw": _draw(rng, 1 + n, size=3)},
        _to_heading_frame,
        {
            "You turned by +yaw, from the robot to the world. Go the other way.": (
                lambda points, base, yaw: _to_heading_frame(points, base, -yaw)
            ),
            "Subtract the base before you turn, not after.": (
                lambda points, base, yaw: _to_heading_frame(points, 0 * base, yaw) - base
            ),
            "That offset still has to be turned.": lambda points, base, yaw: points - base,
        },
    ),
    "raibert": Exercise(
        "Add the four terms. `wait[:, None]` lines the times up with the rows.",
        _walking,
        _raibert,
        {
            "A robot that is too fast steps further ahead. Check the sign.": lambda k, **case: _raibert(**case, k=-k),
            "Only half of the stance's travel lies ahead.": lambda stance, **case: _raibert(**case, stance=2 * stance),
            "The foot lands under its hip, not under the pelvis.": lambda **case: _raibert(**case) - [0, 0.1],
        },
    ),
    "huber": Exercise(
        "`np.where` picks between the two pieces.",
        lambda rng, n: {"error": _draw(rng, 3 + n // 10) / (1 + 9 * (n % 2)), "delta": (0.5, 0.01)[n % 2]},
        lambda error, delta: special.huber(delta, error),
        {
            "A large negative error is large too: compare |e| with delta.": (
                lambda error, delta: np.where(error < 0, error**2 / 2, special.huber(delta, error))
            ),
            "The two pieces must meet at |e| = delta.": (
                lambda error, delta: special.huber(delta, error) + (abs(error) > delta) * delta**2 / 2
            ),
        },
        within=1e-7,
    ),
    "best_constant": Exercise(
        "`np.linspace` makes the guesses, and `np.argmin` finds the best.",
        lambda rng, n: {"values": _draw(rng, 3 + n // 20 * 2) + n % 5, "loss": (np.square, np.abs, _overshoot)[n % 3]},
        _best_constant,
        {
            "Use the `loss` that you are given.": lambda values, loss: values.mean(),
            "Return the guess, not its loss.": lambda values, loss: loss(values - _best_constant(values, loss)).mean(),
            "The error is `values - guess`.": lambda values, loss: -_best_constant(-values, loss),
        },
        within=2e-3,
    ),
    "hold_out_episodes": Exercise(
        "Choose among `np.unique(episode)`, without replacement.", _episodes, None, {}, dtype=bool, fault=_unfair_split
    ),
    "to_world": Exercise(
        "Draw it. Turn first, and then add the base.",
        lambda rng, n: {
            **{axis: _draw(rng, 1 + n // 4) for axis in "xy"},
            "base": tuple(_draw(rng, 2).tolist()),
            "yaw": _draw(rng, size=3).item(),
        },
        _to_world,
        {
            "You turned by -yaw, from the world to the robot.": lambda yaw, **case: _to_world(**case, yaw=-yaw),
            "Turn first, and then add the base.": (
                lambda x, y, base, yaw: _to_world(x + base[0], y + base[1], (0, 0), yaw)
            ),
        },
    ),
    "cell_of": Exercise(
        "Solve point = ORIGIN + index x RESOLUTION, and round.",
        lambda rng, n: {"point": _point(rng, n)},
        _cell_of,
        {
            "`floor` gives the cell below: take the nearest.": partial(_cell_of, rounding=np.floor),
            "`int` cuts the fraction off: take the nearest.": partial(_cell_of, rounding=np.trunc),
            "Index (0, 0) is at `ORIGIN`, not under the robot.": lambda point: _cell_of(point) - [16, 10],
            "Do not clamp yet.": lambda point: _cell_of(point).clip(0, [32, 20]),
        },
        dtype=int,
        fault=_of_kind("iu", "The values are right, but indices must be integers."),
    ),
    "patch": Exercise(
        "Make the row indices and the column indices, and combine them with `np.ix_`.",
        _map_and_point,
        _patch,
        {
            "Two index arrays are paired off, to a diagonal. Use `np.ix_`.": lambda **case: _patch(**case).diagonal(),
            "Rows run along x. Yours is transposed.": lambda **case: _patch(**case).T,
            "To numpy, -1 is the far side. Clamp at 0 too.": partial(_patch, wrap=True),
            "Clamp each cell, not the middle: the patch must not shift.": partial(_patch, inside=True),
        },
        builds_on="cell_of",
    ),
    "encode": Exercise(
        "Make a mask of the ground first. Every comparison with NaN is false.",
        _cells,
        _encode,
        {
            "Find the holes before you clip, or none is left.": lambda cells: _encode(cells.clip(-0.5, 0.5)),
            "Take the mean after clipping.": partial(_encode, top=np.inf),
            "The mean of nothing is NaN. Use 0.": partial(_encode, empty=NAN),
            "An unknown cell is not a hole.": partial(_encode, unknown=1),
        },
    ),
    "blindfold": Exercise(
        "Slice out the middle square, and take `np.nanmedian`.",
        lambda rng, n: {"heights": _grid(rng, n, least=5)},
        _blindfold,
        {
            "One unknown cell spoils `np.median`.": partial(_blindfold, average=np.median),
            "One hole drags a mean down. Use the median.": partial(_blindfold, average=np.nanmean),
            "Use the square under the robot, not the whole map.": partial(_blindfold, reach=99),
        },
    ),
    "shift": Exercise(
        "What was in row i goes to row i + cells. Mind 0: `heights[:-0]` is empty.",
        lambda rng, n: {"heights": _grid(rng, n, least=2), "cells": (1, -1, 0, 3, -2)[n % 5]},
        _shift,
        {
            "`np.roll` brings the far edge round. It is unknown.": lambda heights, cells: np.roll(heights, cells, 0),
            "That shows things nearer than they are.": lambda heights, cells: _shift(heights, -cells),
            "0 is a height. Unknown is NaN.": partial(_shift, fill=0),
        },
    ),
    "wilson": Exercise(
        "The denominator divides all of the top line.",
        lambda rng, n: {"successes": int(rng.integers(2 + n)), "trials": 1 + n},
        _wilson,
        {
            "That is p ± z sqrt(p (1 - p) / n), which claims certainty at 8 of 8.": _textbook_interval,
            "The low end comes first.": lambda **case: _wilson(**case)[::-1],
        },
        within=1e-3,
    ),
    "AheadOfTheFeet": Exercise(
        "Leave out the yaw rate, and give the command an axis for the feet.",
        _robots,
        _ahead,
        {
            "Use `self.lead`.": lambda feet, command, lead: _ahead(feet, command, 0.4),
            "That looks behind the feet.": lambda feet, command, lead: _ahead(feet, command, -lead),
        },
        dtype=None,
        call=_centres,
    ),
    "lookup_error": Exercise(
        "Turn the foothold, and then add the slip.",
        lambda rng, n: {"foothold": _draw(rng, 2), "slip": _draw(rng, 2), "twist": _draw(rng, size=2).item()},
        _lookup_error,
        {
            "The twist is anticlockwise.": lambda twist, **case: _lookup_error(**case, twist=-twist),
            "The slip is not turned.": lambda foothold, slip, twist: _lookup_error(foothold, -slip, -twist),
            "The two errors are vectors, and may cancel. Add them before you take the length.": (
                lambda foothold, slip, twist: _lookup_error(foothold, 0 * slip, twist) + np.hypot(*slip)
            ),
        },
    ),
    "Delay": Exercise(
        "Append on the right, and take from the left.",
        lambda rng, n: {"steps": (2, 0, 1, 3)[n % 4], "pushed": rng.integers(1, 99, 5 + n // 8).tolist()},
        _delayed,
        {
            "That is one step too few.": lambda steps, pushed: _delayed(max(steps - 1, 0), pushed),
            "That is one step too many.": lambda steps, pushed: _delayed(steps + 1, pushed),
            "Readings of zero say that the robot is in free fall. Repeat the first.": partial(_delayed, first=0),
        },
        dtype=None,
        call=_pushed,
    ),
    "reorder": Exercise(
        "For each wanted name, find where it is in `names`.",
        _joints,
        _reorder,
        {
            "That is the inverse. On a mere swap of two joints, both agree.": (
                lambda values, names, wanted: _reorder(values, wanted, names)
            ),
            "Return the values, not their indices.": lambda values, **case: _reorder(np.arange(len(values)), **case),
        },
        dtype=np.float32,
    ),
    "must_stop": Exercise(
        "One bad target is enough, on either side.",
        _situation,
        lambda **case: not _margins(**case).min() >= 0,
        {
            "Every comparison with NaN is false. So ask whether all is well.": lambda **case: any(_margins(**case) < 0),
            "A value on its limit is within it.": lambda **case: not _margins(**case).min() > 0,
            "True means stop.": lambda **case: _margins(**case).min() >= 0,
        },
        dtype=bool,
    ),
}
