"""The processes that train one policy together under torchrun. A process on its own is rank 0 of 1."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from watchstep.errors import InputError
from watchstep.process import thread_count

Result = TypeVar("Result")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def device(asked: str) -> str:
    """Resolve the `device` setting to this process's own."""
    if asked == "cuda" and not torch.cuda.is_available():
        raise InputError("device is cuda, but torch finds no GPU. Use auto or cpu.")
    if asked == "cpu" or not torch.cuda.is_available():
        return "cpu"
    return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"


def threads(asked: int) -> int:
    """Resolve the `threads` setting: by default the processes of a machine share its cores."""
    return asked or max(thread_count(0) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def backend() -> str:
    """NCCL if each process of this machine has a GPU of its own, since it refuses two on one; otherwise gloo."""
    own_gpus = torch.cuda.is_available() and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    return "cpu:gloo,cuda:nccl" if own_gpus else "gloo"


@contextmanager
def joined() -> Iterator[None]:
    """Join the other processes for the block, if torchrun's variables say that there are any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == count():
        yield
        return
    dist.init_process_group(backend())
    try:
        yield
    finally:
        dist.destroy_process_group()


def on_first(work: Callable[[], Result]) -> Result:
    """Do `work` in the first process. All of them get its result, or its complaint."""
    if count() == 1:
        return work()
    box: list[Any] = [None]
    try:
        box[0] = work() if rank() == 0 else None
    except InputError as error:
        box[0] = error
    dist.broadcast_object_list(box)
    if isinstance(box[0], InputError):
        raise box[0]
    return box[0]


def any_of(flag: bool) -> bool:
    """Whether `flag` is set in any process."""
    flags = torch.tensor(int(flag))
    if count() > 1:
        dist.all_reduce(flags)
    return bool(flags)


def share_weights(module: torch.nn.Module) -> None:
    """Give every process the first one's weights."""
    if count() > 1:
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, src=0)
