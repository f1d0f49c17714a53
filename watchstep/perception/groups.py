"""Observation groups: a list of terms as one vector, with its scales, its mirror and its history."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from watchstep.errors import InputError
from watchstep.perception.sensors import Sensors, random_sensors
from watchstep.perception.terms import ObservationTerm
from watchstep.registry import OBSERVATIONS
from watchstep.robot import symmetry

MAX_VALUES = 10_000


@dataclass(frozen=True)
class Layout:
    """The columns of a group's vector: its terms in order, how many values each has, and the vector's mirror."""

    terms: list[str]
    sizes: list[int]
    order: list[int]
    sign: list[int]

    def columns(self, term: str) -> slice:
        at = self.terms.index(term)
        return slice(sum(self.sizes[:at]), sum(self.sizes[: at + 1]))

    def mirror(self) -> symmetry.Mirror:
        return symmetry.Mirror(symmetry.Permutation(self.order, self.sign))


class ObservationGroup(nn.Module):
    """Joins the named terms' values, scaled and in the true left and right, into a vector [N, `size`].

    The caller keeps the history [N, `history_size`]: the earlier values of the terms that have one.

    Args:
        names: the terms.
        example: sensors or an env, on which to find each term's size.
        normalisation: a further gain and a centre, for some terms; `for_network` applies them.
    """

    scale: Tensor
    gain: Tensor
    shift: Tensor

    def __init__(
        self, names: Sequence[str], example: Sensors, normalisation: Mapping[str, tuple[float, Tensor]] | None = None
    ) -> None:
        super().__init__()
        self.terms: dict[str, ObservationTerm] = {name: OBSERVATIONS[name] for name in names}
        mirrors, self.remembered, constants = [], [], []
        for name, term in self.terms.items():
            try:
                size, mirror = _measure(term, example, check=bool(OBSERVATIONS.source(name)))
            except InputError as error:
                raise InputError(f"The observation term `{name}` cannot be used: {error}") from None
            mirrors.append(symmetry.joined([mirror] * term.history))
            self.remembered.append(size * (term.history - 1))
            gain, centre = (normalisation or {}).get(name, (1.0, torch.zeros(size * term.history)))
            constants.append([torch.full_like(centre, term.scale), torch.full_like(centre, gain), -gain * centre])
        self.mirror = symmetry.Mirror(*mirrors)
        self.layout = Layout(list(names), [len(part.order) for part in mirrors], *self.mirror.permutation)
        self.size, self.history_size = sum(self.layout.sizes), sum(self.remembered)
        for key, parts in zip(("scale", "gain", "shift"), zip(*constants, strict=True), strict=True):
            self.register_buffer(key, torch.cat(parts), persistent=False)

    def forward(
        self, source: Sensors, history: Tensor, known: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the vector and the next history. Groups that read the same `source` may share the `known` values."""
        known, parts, kept = {} if known is None else known, [], [history[:, :0]]
        ends = itertools.accumulate(self.remembered)
        for (name, term), count, end in zip(self.terms.items(), self.remembered, ends, strict=True):
            values = known[name] = known[name] if name in known else term(source)
            if count:
                values = torch.cat([history[:, end - count : end], values], dim=1)
                kept.append(values[:, -count:])
            parts.append(values)
        return torch.cat(parts, dim=1) * self.scale, torch.cat(kept, dim=1) if self.history_size else history

    def for_network(self, values: Tensor, mirrored: Tensor) -> Tensor:
        """The vector as the actor or the critic gets it: in the mirror where `mirrored` [N], and normalised."""
        return torch.addcmul(self.shift, self.mirror(values, mirrored), self.gain)


def _measure(term: ObservationTerm, example: Sensors, check: bool) -> tuple[int, symmetry.Permutation]:
    """A term's size and mirror. With `check`, refuse one that could not be trained or exported as it is written."""
    if check and type(example) is Sensors:
        check_stateless(lambda sensors: called(term, sensors), example.config)
    size = (called(term, example) if check else term(example)).shape[1]
    if not 0 < size * term.history <= MAX_VALUES:
        raise InputError(f"with its history it has {size * term.history:,} values, and the limit is {MAX_VALUES:,}.")
    if term.mirror is not None:
        stated = term.mirror(example.config) if callable(term.mirror) else term.mirror
        return size, symmetry.stated(stated, example.robot, size)
    try:
        mirror = symmetry.inferred(*(called(term, sensors) for sensors in random_sensors(example.config)))
    except InputError:  # it reads the simulator's truth
        mirror = None
    if mirror is None:
        raise InputError(
            "how it changes when left and right do could not be worked out. Give values for both sides, or state "
            f"`mirror=` as a list of signs or one of {', '.join(symmetry.NAMED)}."
        )
    return size, mirror


def called(term: Any, source: Sensors) -> Tensor:
    """Call a user's term of any kind, and refuse it if it reads what `source` lacks, writes to it or gives no rows."""
    before = {name: values._version for name, values in vars(source).items() if isinstance(values, Tensor)}
    try:
        values = getattr(term, "function", term)(source)
    except AttributeError as error:
        if error.obj is not source:
            raise
        fields = ", ".join(name for name in dir(source) if not name.startswith("_"))
        if type(source) is Sensors:
            raise InputError(
                f"it reads `{error.name}`, which a robot's sensors do not have. Only the critic's terms, rewards and "
                f"terminations may read the simulator's truth. The sensors have: {fields}."
            ) from None
        raise InputError(f"it reads `{error.name}`, which the env does not have. It has: {fields}.") from None
    if changed := [name for name, version in before.items() if getattr(source, name)._version != version]:
        raise InputError(f"it changes `{changed[0]}` in place, which other terms read too.")
    if not isinstance(values, Tensor) or values.shape[:1] != (source.num_envs,):
        got = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise InputError(f"it must return a tensor with a row for each of the {source.num_envs} envs, not {got}.")
    if values.requires_grad:
        raise InputError("it has trainable weights, which nothing would train or store.")
    return values.reshape(source.num_envs, -1).float()


def check_stateless(function: Callable[[Sensors], Tensor], config: Any) -> None:
    """Refuse a function of the sensors whose rows depend on anything but that environment's sensors, or hold NaN."""
    sensors, other = random_sensors(config)[0], random_sensors(config, seed=1)[0]
    first, _, again = (function(each).clone() for each in (sensors, other, sensors))
    if not first.isfinite().all():
        raise InputError("it returns values that are not finite. Unknown cells of the map are NaN: use nan_to_num.")
    if not torch.equal(first, again):
        raise InputError(
            "it keeps state or draws random numbers, which the exported file would not. "
            "For earlier values, use an observation term with a `history`."
        )
    alone: dict[str, Any] = {name: x[:1] for name, x in vars(sensors).items() if isinstance(x, Tensor)}
    if not torch.allclose(function(replace(sensors, **alone)), first[:1], atol=1e-4):
        raise InputError("its values depend on the other envs of the batch, and a robot is alone.")
