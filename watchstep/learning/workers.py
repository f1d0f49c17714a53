"""Worker processes that share out one run's environments, each from the physics to the gradient, on a core of its own.

The calling process is the first worker. The others are forks of it, so they start at once, have the user's
definitions, and share its terrain in memory. They talk through pipes and shared memory, and open no port.
"""

from __future__ import annotations

import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor

from watchstep.config import Config
from watchstep.errors import InputError, TrainingError

MIN_ENVS = 32
"""A worker with fewer would spend its time in Python's overhead."""
CHUNK = 1 << 20
"""How many values are summed at a time."""
SPLIT_FROM = 1 << 17
"""A sum of more values than this is shared out, which is worth a second wait."""
SPINS = 3000
"""A worker asks this often for the others before it sleeps: waking up takes longer than they usually do."""


def worker_count(config: Config, threads: int) -> int:
    """How many workers share `threads` cores. Forking is safe only on Linux, and not once CUDA is there."""
    if config.sim != "mujoco" or sys.platform != "linux" or torch.cuda.is_available():
        return 1
    most = min(config.ppo.robots // MIN_ENVS, config.steps_per_iteration // (2 * config.ppo.minibatches))
    return max(min(threads, most), 1)


class Workers:
    """One worker's view of all `count`. Worker i has the environments i, i + count, i + 2 count, ...

    But for `call` and `serve`, every worker must call the same methods in the same order.
    """

    def __init__(self, count: int = 1) -> None:
        self.count, self.index, self.parent = count, 0, os.getpid()
        self.pipes: list[Any] = []  # the first worker's to each of the others; in another, that to the first
        self.children: list[int] = []
        if count > 1:
            self.arrivals = [multiprocessing.get_context("fork").Semaphore(0) for _ in range(count)]
            memory = mmap.mmap(-1, 2 * count * CHUNK * 4)
            self.rows, self.turn = torch.frombuffer(memory, dtype=torch.float32).view(2, count, CHUNK), 0

    def sum(self, values: Tensor) -> Tensor:
        """Replace the float32 vector `values` with its sum over the workers, which all get the same bits."""
        for chunk in values.split(CHUNK) if self.count > 1 else ():
            self.turn = 1 - self.turn  # a slower worker may still be reading the other rows
            rows = self.rows[self.turn, :, : len(chunk)]
            rows[self.index] = chunk
            self._meet()
            if self.count * len(chunk) > SPLIT_FROM and self.count > 2:  # each adds up a part, in the first row
                part = rows.tensor_split(self.count, dim=1)[self.index]
                part[0] = part.sum(0)
                self._meet()
                chunk.copy_(rows[0])
            else:
                torch.sum(rows, 0, out=chunk)
        return values

    def share(self, tree: Any) -> Any:
        """This worker's rows of the tensors in `tree`, which have one for each of the run's environments."""
        return _map(lambda values: values[self.index :: self.count].clone(), tree)

    def gather(self, item: Any) -> list[Any]:
        """In the first worker, every worker's `item`; in another, its own."""
        if self.index:
            self._send(item)
        return [item, *(map(self._receive, self.pipes) if not self.index else ())]

    def merge(self, tree: Any) -> Any:
        """The inverse of `share`, in the first worker."""

        def interleave(*parts: Tensor) -> Tensor:
            whole = parts[0].new_empty((sum(map(len, parts)), *parts[0].shape[1:]))
            for index, part in enumerate(parts):
                whole[index :: len(parts)] = part
            return whole

        return _map(interleave, *self.gather(tree)) if self.count > 1 else tree

    def on_first(self, work: Callable[[], Any]) -> Any:
        """Do `work` in the first worker, and give each its result."""
        if self.index:
            return self._receive(self.pipes[0])
        self._send(result := work())
        return result

    def call(self, function: Callable[..., Any], runner: Any, *arguments: Any) -> Any:
        """From the first worker: have each call `function` on its own runner, and return this one's result."""
        self._send((function, arguments))
        return function(runner, *arguments)

    def serve(self, runner: Any) -> NoReturn:
        """In another worker: do what the first one calls for, until it has gone."""
        while True:
            function, arguments = self._receive(self.pipes[0])
            function(runner, *arguments)

    def _meet(self) -> None:
        """Wait until every worker has come this far."""
        own = self.arrivals[self.index]
        for other in self.arrivals:
            if other is not own:
                other.release()
        for _ in range(self.count - 1):
            if any(own.acquire(False) for _ in range(SPINS)):
                continue
            while not own.acquire(timeout=0.1):
                if self.index and os.getppid() != self.parent:
                    raise EOFError
                for pipe in () if self.index else self.pipes:
                    if pipe.poll() and not own.get_value():  # only a worker that has failed writes out of turn
                        self._receive(pipe)

    def _send(self, item: Any) -> None:
        for pipe in self.pipes:
            with suppress(BrokenPipeError):  # reading from it will say why
                pipe.send_bytes(pickle.dumps(item))

    def _receive(self, pipe: Any) -> Any:
        try:
            item = pickle.loads(pipe.recv_bytes())
        except (EOFError, ConnectionError):
            raise TrainingError("A worker process was killed, perhaps for want of memory.") from None
        if isinstance(item, BaseException):
            raise item
        return item

    @contextmanager
    def forked(self) -> Iterator[None]:
        """Start the other workers. Each enters the block too, where it must end up in `serve`."""
        try:
            for index in range(1, self.count):
                ours, theirs = multiprocessing.Pipe()
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about other threads
                    child = os.fork()
                if not child:
                    self._become(index, theirs, [ours, *self.pipes])
                    break
                theirs.close()
                self.pipes.append(ours)
                self.children.append(child)
            yield
        except BaseException as error:
            if self.index:
                known = isinstance(error, InputError | TrainingError | MemoryError)
                self._send(error if known else TrainingError(f"A worker failed.\n{traceback.format_exc()}"))
            raise
        finally:
            if self.index:
                os._exit(0)  # nothing of the first worker's may be closed, flushed or saved from here
            for child in self.children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
            for pipe in self.pipes:
                pipe.close()

    def _become(self, index: int, pipe: Any, inherited: list[Any]) -> None:
        self.index, self.pipes, self.children = index, [pipe], []
        for other in inherited:
            other.close()
        for number in (signal.SIGINT, signal.SIGTERM):  # the first worker chooses where to stop
            signal.signal(number, signal.SIG_IGN)


def _map(function: Callable[..., Tensor], *trees: Any) -> Any:
    """Apply `function` to the corresponding tensors of nested dicts and lists."""
    if isinstance(trees[0], Mapping):
        return {key: _map(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], list):
        return [_map(function, *items) for items in zip(*trees, strict=True)]
    return function(*trees)
