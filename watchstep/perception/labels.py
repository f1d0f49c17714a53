"""From contacts to foothold labels.

Recordings are tensors [T, N, ...]: T frames of N robots, with `first` [T, N] marking each episode's first frame.

A model of horizon H on F feet has F ceil(H / F) slots, and slot s belongs to foot s mod F. Together the slots
hold the touchdowns up to the H-th from now; slots to spare hold the latest past ones. On a biped:

    horizon 1: steps 0, 1      horizon 2: steps 1, 2      horizon 3: steps 0, 1, 2, 3

Step 1 is the sooner touchdown, and step 0 the latest one. The last F slots are where the policy looks.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

MIN_AIR = 4
MIN_STANCE = 3
"""A shorter time in the air, or on the ground, is chatter. In frames."""
MAX_WAIT = 50
"""Step k counts only if it comes within k times this many frames: past that the robot was standing."""


class Labels(NamedTuple):
    """For each frame, robot and slot: [T, N, S]."""

    frame: Tensor  # when the slot's touchdown happens
    step: Tensor  # its rank in time
    observed: Tensor  # False where the recording does not show it; the other two mean nothing there


def slot_count(horizon: int, feet: int = 2) -> int:
    return feet * -(-horizon // feet)


def _frames(like: Tensor) -> Tensor:
    return torch.arange(len(like), device=like.device).view(-1, *[1] * (like.ndim - 1)).expand_as(like)


def _latest(event: Tensor) -> Tensor:
    """The last frame up to and including each frame at which `event` holds, or -1."""
    return torch.where(event, _frames(event), -1).cummax(0).values


def _following(event: Tensor) -> Tensor:
    """The first frame strictly after each frame at which `event` holds, or T."""
    later = torch.where(event, _frames(event), len(event)).roll(-1, 0)
    later[-1] = len(event)
    return later.flip(0).cummin(0).values.flip(0)


def _runs(contact: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """For the run of equal values that each frame is in: its length, and whether it opens an episode."""
    starts = first | (contact != contact.roll(1, 0))
    begin = _latest(starts)
    return _following(starts) - begin, first.gather(0, begin)


def _episode_starts(first: Tensor, like: Tensor) -> Tensor:
    return first[..., None].expand_as(like) | (_frames(like) == 0)


def find_touchdowns(contact: Tensor, first: Tensor) -> Tensor:
    """Mark the frames [T, N, F] at which a foot lands after a real swing and stays down."""
    first = _episode_starts(first, contact)
    contact = contact | (_runs(contact, first)[0] < MIN_AIR)
    contact = contact & (_runs(contact, first)[0] >= MIN_STANCE)
    return contact & ~contact.roll(1, 0) & ~first


def label_touchdowns(contact: Tensor, first: Tensor, horizon: int) -> Labels:
    """Find, for every frame, the touchdown that each slot should predict."""
    length, _, feet = contact.shape
    slots = slot_count(horizon, feet)
    past = slots - horizon
    touchdown, first = find_touchdowns(contact, first), _episode_starts(first, contact)
    begin, end = _latest(first), _following(first)
    latest, following = _latest(touchdown), _following(touchdown)

    # The `past` feet that landed last start from that touchdown, and the others from their next one.
    recency = latest.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    looks_back = recency < past
    rounds = [torch.where(looks_back, latest, following)]
    while len(rounds) < slots // feet:
        rounds.append(following.gather(0, rounds[-1].clamp(0, length - 1)))
    frame = torch.cat(rounds, dim=-1)
    step = frame.argsort(dim=-1, stable=True).argsort(dim=-1) + 1 - past

    # A foot first seen in the air for only a moment may have landed unnoticed, so its count is unsure.
    run, opening = _runs(contact, first)
    unsure = (~contact & opening & (run < MIN_AIR)) | (looks_back & (latest < begin))
    timely = frame - _frames(frame) <= MAX_WAIT * step.clamp(min=1)
    observed = (frame < end[..., :1]) & timely & ~unsure.any(-1, keepdim=True)
    return Labels(frame.clamp(0, length - 1), step, observed)
