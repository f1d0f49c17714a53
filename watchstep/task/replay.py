"""Running the task's methods from a recording of their torch operations, without Python in between.

A control step is some 2,000 operations on small tensors, so on a CPU the interpreter costs more than the arithmetic.
A replay runs the same kernels in the same order, and gives the same bits. It needs no compiler.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Slot = tuple[dict[str, Any], str]
"""Where a variable is kept: a dict, such as an object's `vars`, and its key."""
PLAIN_CALLS = 20
"""Recording takes as long as about this many calls."""


class Replayed:
    """A function that runs as it is written at first, is then recorded once, and from there on is replayed.

    It may read, change or replace the tensors in `slots`, and read any other in place. It must do the same operations
    every time: no branch on a value, no numpy, and no state in Python. So a user's code is never put in here.
    """

    def __init__(self, function: Callable[..., Any], slots: list[Slot]) -> None:
        self.function, self.slots, self.calls = function, slots, 0
        self.graph: Any = None

    def __call__(self, *arguments: Any) -> Any:
        self.calls += 1
        if self.calls <= PLAIN_CALLS:
            return self.function(*arguments)
        given = arguments, tuple(place[key] for place, key in self.slots)
        if self.graph is None:
            outputs = self._record(given)
        else:
            with torch.jit.optimized_execution(False):  # which would take the weights for constants
                outputs = self.graph(*_tensors(given, []))
        result, values = _filled(self.template, iter(outputs).__next__)
        for (place, key), value in zip(self.replaced, values, strict=True):
            place[key] = value
        return result

    def _record(self, given: Any) -> list[Tensor]:
        """Run the function under the tracer, and note which slots it replaces."""
        outputs: list[Tensor] = []

        def traced(*inputs: Tensor) -> tuple[Tensor, ...]:
            arguments, before = _filled(given, iter(inputs).__next__)
            for (place, key), value in zip(self.slots, before, strict=True):
                place[key] = value
            result = self.function(*arguments)
            self.replaced = [slot for slot, old in zip(self.slots, before, strict=True) if slot[0][slot[1]] is not old]
            self.template = result, tuple(place[key] for place, key in self.replaced)
            return tuple(values[...] for values in _tensors(self.template, outputs))  # it refuses bare constants

        # Two slots that hold one tensor today may not tomorrow, so the tracer must see two.
        examples = tuple(values[...] for values in _tensors(given, []))
        with warnings.catch_warnings(action="ignore"):  # that shapes become constants
            self.graph = torch.jit.trace(traced, examples, check_trace=False)
        return outputs


def _tensors(tree: Any, found: list[Tensor]) -> list[Tensor]:
    """Add the tensors in nested tuples, dicts and dataclasses to `found`."""
    for part in tree if isinstance(tree, tuple) else (tree if type(tree) is dict else vars(tree)).values():
        if type(part) is Tensor:
            found.append(part)
        elif _is_nested(type(part)):
            _tensors(part, found)
    return found


def _filled(tree: Any, take: Callable[[], Tensor]) -> Any:
    """A copy of `tree` with other tensors, in the order of `_tensors`."""
    named = None if isinstance(tree, tuple) else tree if type(tree) is dict else vars(tree)
    parts = [
        take() if type(part) is Tensor else _filled(part, take) if _is_nested(type(part)) else part
        for part in (tree if named is None else named.values())
    ]
    return tuple.__new__(type(tree), parts) if named is None else type(tree)(**dict(zip(named, parts, strict=True)))


def _nests(kind: type) -> bool:
    return issubclass(kind, tuple) or kind is dict or dataclasses.is_dataclass(kind)


_is_nested: Callable[[type], bool] = functools.cache(_nests)
