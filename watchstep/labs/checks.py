"""Self-checks. Each gives one verdict, and a hint only where the result is what that very slip gives."""

from __future__ import annotations

import copy
import linecache
import textwrap
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from watchstep.labs.exercises import EXERCISES, Exercise

CASES = 60
"""Inputs for each exercise. They grow, so the first that fails is a small one."""
RUN_ABOVE = "Select this cell, and choose Run > Run All Above Selected Cell."


class NotYet(AssertionError):
    """A self-check failed. Jupyter shows the message in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"Not yet. {self}"]


def verify(name: str, namespace: dict[str, Any]) -> None:
    """Check the exercise `name`, as a notebook's `globals()` define it, against a reference on seeded inputs."""
    _require(name, namespace)
    print("Correct.")


def answers(namespace: dict[str, Any], *names: str) -> SimpleNamespace:
    """The student's functions of those `names`, checked, and made to return arrays. Other names must be defined."""
    for name in names:
        try:
            _require(name, namespace)
        except NotYet as failure:
            raise NotYet(f"This cell needs `{name}`. {failure}") from None

    def converting(answer: Any, dtype: type | None) -> Any:
        return (lambda *args, **options: np.asarray(_listed(answer(*args, **options)), dtype)) if dtype else answer

    ours = [name for name in names if name in EXERCISES]
    return SimpleNamespace(**{name: converting(namespace[name], EXERCISES[name].dtype) for name in ours})


def check(
    attempt: Callable[[], Any], expected: Any, hint: str, *mistakes: tuple[Any, str], within: float = 1e-6
) -> None:
    """Compare what `attempt()` returns with `expected`: the check for an exercise of a teacher's own.

    Each of the `mistakes` is a result that a common slip gives, and the hint for that slip.
    """
    result = _attempt(attempt, hint)
    if not _same(result, expected, within):
        fitting = next((text for wrong, text in mistakes if _same(result, wrong, within)), hint)
        raise NotYet(f"{_shown(expected=expected, got=result)}\nHint: {fitting}")
    print("Correct.")


def repeat(trial: Callable[[int], Any], trials: int) -> list[Any]:
    """The results of `trial(0)`, `trial(1)` and so on. An interrupt, such as a grader's time limit, keeps them."""
    results: list[Any] = []
    try:
        while len(results) < trials:
            results.append(trial(len(results)))
    except KeyboardInterrupt:
        if not results:
            raise
        print(f"Interrupted: going on with {len(results)} of {trials} trials.")
    return results


def _require(name: str, namespace: dict[str, Any]) -> None:
    if "np" not in namespace:
        raise NotYet(f"The first code cell has not run since the kernel started. {RUN_ABOVE}")
    if name not in namespace:
        cell = f"the cell of exercise {list(EXERCISES).index(name) % 4 + 1}" if name in EXERCISES else "its cell"
        raise NotYet(f"`{name}` is not defined: {cell} has not run since the kernel started. {RUN_ABOVE}")
    if name not in EXERCISES:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            _examine(name, namespace[name], EXERCISES[name])
    except NotYet:
        if earlier := EXERCISES[name].builds_on:
            answers(namespace, earlier)  # if that one is wrong too, it comes first
        raise


def _examine(name: str, answer: Any, exercise: Exercise) -> None:
    rng = np.random.default_rng(0)
    cases, results = [exercise.case(rng, number) for number in range(CASES)], []
    for case in cases:
        given = copy.deepcopy(case)
        results.append(_attempt(lambda given=given: exercise.call(answer, **given), exercise.start, case))  # type: ignore[misc]
        for key in (key for key, value in case.items() if hasattr(value, "shape")):
            if not _same(given[key], case[key], 0):
                raise NotYet(f"`{name}` changed its argument `{key}`. Work on a copy: the caller's must stay as it is.")
    if all(result is None for result in results):
        raise NotYet(f"`{name}` returned None. Is a `return` missing?")

    def fits(reference: Callable[..., Any]) -> list[bool]:
        return [_same(result, reference(**case), exercise.within) for case, result in zip(cases, results, strict=True)]

    if exercise.reference and not all(right := fits(exercise.reference)):
        case, result = cases[right.index(False)], results[right.index(False)]
        hints = [f"\nHint: {hint}" for hint, slip in exercise.slips.items() if all(fits(slip))]
        raise NotYet(
            "For this input:\n" + _shown(**case, expected=exercise.reference(**case), got=result) + "".join(hints[:1])
        )
    for case, result in zip(cases, results, strict=True):
        if fault := _attempt(lambda: exercise.fault(answer, np.asarray(result), **case), exercise.start, case):  # noqa: B023
            raise NotYet(f"{fault}\n{_shown(**case, got=result)}")


def _attempt(attempt: Callable[[], Any], start: str, case: dict[str, Any] | None = None) -> Any:
    try:
        return _listed(attempt())
    except NotImplementedError:
        raise NotYet(f"Replace `raise NotImplementedError()` with your code, and run its cell. Hint: {start}") from None
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        own = [
            (frame.f_code.co_filename, line) for frame, line in frames if frame.f_globals.get("__name__") == "__main__"
        ]
        where = f"\nin the line: {linecache.getline(*own[-1]).strip()}" if own else ""
        said = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
        raise NotYet(
            f"Your code raised {said}{where}" + (f"\nfor this input:\n{_shown(**case)}" if case else "")
        ) from None


def _listed(result: Any) -> Any:
    return list(result) if isinstance(result, Iterator) else result


def _same(result: Any, expected: Any, within: float) -> bool:
    try:
        got, wanted = (np.asarray(value).astype(float) for value in (result, expected))
    except (TypeError, ValueError, RuntimeError):
        return False
    return result is not None and got.shape == wanted.shape and np.allclose(got, wanted, 0, within, equal_nan=True)


def _shown(**values: Any) -> str:
    """A line or a few for each value, however large it is."""
    lines = []
    for name, value in values.items():
        try:
            array = np.asarray(getattr(value, "__name__", value))
            text = np.array2string(array, 110, 4, True, ", ", threshold=70, edgeitems=2, formatter={"object": str})
        except (ValueError, TypeError, RuntimeError):
            text = repr(value)
        first, *rest = text[:800].splitlines()[:12] or [""]
        lines += [f"  {name} = {first}", *(" " * (len(name) + 5) + line for line in rest if line)]
    return "\n".join(lines)
