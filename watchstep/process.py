"""State that belongs to the whole process, borrowed and given back: signals and threads."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def available_cores() -> int:
    """The cores this process may use, which on a cluster is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(asked: int) -> int:
    """Resolve the `threads` setting, where 0 means every core up to 16."""
    return asked or min(available_cores(), 16)


def keep_freed_memory() -> None:
    """Once glibc has freed so large a block, it stops handing smaller ones back to the system, to fault in again."""
    bytes(31 << 20)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Run torch on `count` threads inside the block."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _Deferral:
    def __init__(self) -> None:
        self.requested, self.number = threading.Event(), 0

    def __call__(self, number: int, frame: object) -> None:
        self.number = number
        self.requested.set()


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Hold back Ctrl-C and SIGTERM until the block ends, then deliver them.

    The event is set when one arrives, so that a loop can stop at a point where its work can be saved. Inside
    another such block it is never set: the outer one chooses where to stop.
    """
    deferral = _Deferral()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    nested = any(isinstance(handler, _Deferral) for handler in before.values())
    if nested or threading.current_thread() is not threading.main_thread():
        before = {}
    before = {number: handler for number, handler in before.items() if handler not in (None, signal.SIG_IGN)}
    for number in before:
        signal.signal(number, deferral)
    try:
        yield deferral.requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if deferral.number:
        signal.raise_signal(deferral.number)
        raise KeyboardInterrupt  # its handler returned, but the work was cut short all the same
