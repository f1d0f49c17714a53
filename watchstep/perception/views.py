"""The perception methods: each says where the actor looks, and what network reads the result."""

from __future__ import annotations

import math
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from watchstep.config import Config
from watchstep.errors import InputError
from watchstep.perception.groups import ObservationGroup, check_stateless
from watchstep.perception.model import FootholdModel, model_class
from watchstep.perception.raibert import raibert_footholds
from watchstep.perception.sampler import grid_offsets
from watchstep.perception.sensors import Sensors
from watchstep.registry import METHODS
from watchstep.robot import robot_of, symmetry
from watchstep.robot.gait_clock import gait_period

Encoder = Literal["mlp", "cnn", "attention", "glad"]
PAPER_MAP = (33, 21)
RINGS = {0.08: 6, 0.16: 8, 0.26: 10, 0.36: 12, 0.48: 16}


def mirrored_command(sensors: Sensors) -> Tensor:
    """The command [N, 3] as the actor sees it: in the mirror, where the gait clock says so."""
    return torch.cat([sensors.command[:, :1], sensors.command[:, 1:] * symmetry.side(sensors.mirrored)[:, None]], dim=1)


class Body:
    """The robot as a view sees it. In the gait clock's second half, all but `sensors` and `fpm_inputs` is mirrored."""

    def __init__(self, sensors: Sensors, fpm_inputs: Tensor, mirror: symmetry.Mirror) -> None:
        self.sensors, self.fpm_inputs, self._mirror = sensors, fpm_inputs, mirror

    @property
    def state(self) -> Tensor:
        """The values [N, inputs] of the terms in `observation.fpm`, with their histories."""
        return self._mirror(self.fpm_inputs, self.sensors.mirrored)

    @property
    def command(self) -> Tensor:
        """The commanded vx, vy and yaw rate [N, 3]."""
        return mirrored_command(self.sensors)

    @property
    def phase(self) -> Tensor:
        """The gait clock's phase [N], in [0, 0.5)."""
        return self.sensors.step_phase

    def feet_h(self) -> Tensor:
        """The xy [N, 2, 2] of the feet in the heading frame."""
        return self.mirror(self.sensors.level(self.sensors.feet_pos_b))

    def velocity_h(self) -> Tensor:
        """The base's velocity [N, 2] in the heading frame."""
        return self.mirror(self.sensors.level(self.sensors.base_lin_vel_b[:, None]))[:, 0]

    def mirror(self, points_h: Tensor) -> Tensor:
        """Bring points [N, K, 2] from the true left and right into this body's."""
        return symmetry.mirror_feet(points_h, self.sensors.mirrored)


class View(nn.Module):
    """A method. The actor sees the cells at `offsets` around each of the points that `centres` returns.

    To add one, subclass this and enter it in `METHODS`. Work only from `body`: where the gait clock mirrors the
    robot, it is mirrored already. Use torch operations that ONNX can export, and keep no state. Weights are stored
    with the run, but are not trained.
    """

    count = 2
    """How many patches: one per foot, left then right, or one, or none."""
    anticipates = True
    """Whether two patches lie where the feet are expected to land, so that the footing there is worth a look."""
    fpm: FootholdModel | None
    fitted: Tensor

    def __init__(self, config: Config, inputs: int, encoder: Encoder = "mlp") -> None:
        super().__init__()
        self.config, self.encoder, self.fpm = config, encoder, None
        self.shape: tuple[int, int] = config.observation.patch_cells
        self.register_buffer("fitted", torch.tensor(False))  # whether `fpm` has been fitted yet

    def offsets(self) -> Tensor:
        """The pattern [P, 2] of a patch, in whole cells."""
        return grid_offsets(*self.shape)

    def centres(self, body: Body) -> Tensor:
        """Where to look [N, K, 2], in the heading frame. Of more than `count` points, the last are used."""
        raise NotImplementedError


class Footholds(View):
    """The paper's method: a patch at each foot's last predicted touchdown within the horizon."""

    stance: Tensor

    def __init__(self, config: Config, inputs: int, encoder: Encoder = "mlp", horizon: int = 2) -> None:
        super().__init__(config, inputs, encoder)
        stance = robot_of(config.robot).nominal_footholds
        self.fpm = model_class(config.fpm)(inputs, horizon, config=config.fpm).fix(stance).requires_grad_(False).eval()
        self.register_buffer("stance", torch.tensor(stance).repeat(self.fpm.slots // 2, 1), persistent=False)

    def centres(self, body: Body) -> Tensor:
        assert self.fpm is not None
        return torch.where(self.fitted, body.mirror(self.fpm(body.fpm_inputs)), self.stance)


class Background(Footholds):
    """Where training takes its hints, for a method whose patches are not at footholds. The actor never sees it."""

    def __init__(self, config: Config, inputs: ObservationGroup, method: View) -> None:
        with torch.random.fork_rng(devices=[]):
            super().__init__(config, inputs.size, horizon=method.fpm.horizon if method.fpm is not None else 2)
        assert self.fpm is not None
        self.fpm.name_inputs(inputs.layout)
        if method.fpm is not None:
            self.fpm, self.fitted = method.fpm, method.fitted


class Raibert(View):
    """Patches where Raibert's heuristic puts the feet."""

    def centres(self, body: Body) -> Tensor:
        stance = body.sensors.robot.stance.tolist()
        return raibert_footholds(body.velocity_h(), body.command, body.phase, gait_period(self.config), stance)


class Rings(View):
    """Rings of points around where each foot is now."""

    anticipates = False

    def offsets(self) -> Tensor:
        angles = torch.cat([torch.arange(points) * 2 * math.pi / points for points in RINGS.values()]).double()
        radii = torch.tensor([radius for radius, points in RINGS.items() for _ in range(points)])
        cells = torch.stack([angles.cos(), angles.sin()], dim=-1) * radii[:, None] / self.config.observation.resolution
        return cells.round(decimals=3).round().float()  # twice, so that mirror images round alike

    def centres(self, body: Body) -> Tensor:
        return body.feet_h()


class WholeMap(View):
    """The paper's 1.6 x 1.0 m map, whole."""

    count = 1

    def __init__(self, config: Config, inputs: int, encoder: Encoder = "mlp") -> None:
        super().__init__(config, inputs, encoder)
        rows, columns = map(min, PAPER_MAP, config.observation.map_cells)
        self.shape = (rows, columns)

    def centres(self, body: Body) -> Tensor:
        return torch.zeros_like(body.command[:, None, :2])


class Blind(WholeMap):
    """No map: the floor for every comparison."""

    count = 0


METHODS.update(
    {
        "fpm": Footholds,
        "fpm1": partial(Footholds, horizon=1),
        "fpm3": partial(Footholds, horizon=3),
        "fpm-cnn": partial(Footholds, encoder="cnn"),
        "fpm1-cnn": partial(Footholds, encoder="cnn", horizon=1),
        "hm": WholeMap,
        "hm-cnn": partial(WholeMap, encoder="cnn"),
        "wild": Rings,
        "naive": Raibert,
        "ame2": partial(WholeMap, encoder="attention"),
        "glad": partial(WholeMap, encoder="glad"),
        "blind": Blind,
    }
)


def build(config: Config, inputs: ObservationGroup) -> View:
    """The view that `config.perception` names."""
    view = METHODS.find(config.perception)(config, inputs.size)
    if view.fpm is not None:
        view.fpm.name_inputs(inputs.layout)
    return view


def check(view: View, inputs: ObservationGroup) -> None:
    """Try a view and its foothold model on random sensors, and refuse what could not be trained or exported."""
    config = view.config
    if view.fpm is None and config.fpm.class_name:
        raise InputError(f"The method {config.perception!r} has no foothold model, so fpm.class_name has no use.")
    if view.fpm is None and config.observation.fpm != ("default",) and not METHODS.source(config.perception):
        raise InputError(f"The method {config.perception!r} has no foothold model, so observation.fpm has no use.")

    def centres(sensors: Sensors) -> Tensor:
        values = inputs(sensors, torch.zeros(sensors.num_envs, inputs.history_size))[0]
        points = view.centres(Body(sensors, values, inputs.mirror))
        shapes = [points.shape, *([view.fpm(values).shape] if view.fpm is not None else [])]
        for shape in shapes:
            if len(shape) != 3 or shape[::2] != (sensors.num_envs, 2) or shape[1] < view.count:
                raise InputError(f"it must give points [envs, {view.count} or more, 2]; got {list(shape)}.")
        return torch.cat([points, view.fpm(values)], dim=1) if view.fpm is not None else points

    try:
        if trainable := [name for name, weight in view.named_parameters() if weight.requires_grad]:
            raise InputError(
                f"nothing would train its weight `{trainable[0]}`. To learn where to look, subclass FootholdModel; to "
                "keep the weights as they are, call requires_grad_(False) on them."
            )
        check_stateless(centres, config)
    except InputError as error:
        model = f", with {config.fpm.class_name}," if config.fpm.class_name else ""
        raise InputError(f"The method {config.perception!r}{model} cannot be used: {error}") from None
