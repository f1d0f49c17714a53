"""Tiles as MuJoCo shapes: whole, for one robot, or only the part near each robot of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from watchstep.frames import rotate
from watchstep.terrain.tile import THICKNESS, Tile, half_extents

BOX, FIELD = mujoco.mjtGeom.mjGEOM_BOX, mujoco.mjtGeom.mjGEOM_HFIELD
PARKED = np.array([[0, 0, 0.01, 0.01, -500.0, -500.01, 0]])
CELL = 0.1
FIELD_REACH = 1.0
FIELD_STRIDE = 0.3


def box_geoms(boxes: np.ndarray) -> np.ndarray:
    """For each box: position (3), half-sizes (3), quaternion (4) and bounding radius."""
    x, y, length, width, top, bottom, yaw = boxes.T
    size, zero = np.stack([length, width, top - bottom]) / 2, np.zeros_like(x)
    quat = [np.cos(yaw / 2), zero, zero, np.sin(yaw / 2)]
    return np.stack([x, y, (top + bottom) / 2, *size, *quat, np.linalg.norm(size, axis=0)], axis=1)


def _unit_field(heights: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Heights as MuJoCo stores them, [y, x] and within 0 to 1, with the lowest height and the range."""
    low, span = float(heights.min()), max(float(np.ptp(heights)), 1e-6)
    return ((heights.T - low) / span).astype(np.float32, order="C"), low, span


def add_tile(spec: mujoco.MjSpec, tile: Tile) -> None:
    """Add a whole tile to the world of `spec`."""
    for row in box_geoms(tile.solids):
        spec.worldbody.add_geom(type=BOX, pos=row[:3], size=row[3:6], quat=row[6:10])
    if tile.heights is not None:
        data, low, span = _unit_field(tile.heights)
        size = [tile.extent / 2, tile.extent / 2, span, THICKNESS]
        spec.add_hfield(name="ground", nrow=len(data), ncol=len(data), size=size, userdata=data.ravel())
        spec.worldbody.add_geom(type=FIELD, hfieldname="ground", pos=[0, 0, low])


class Zone(NamedTuple):
    """Some of the robot's shapes, which collide with up to `slots` boxes within `reach` of a point that they follow."""

    geoms: list[str]
    slots: int
    reach: float


def nearest_boxes(tile: Tile, slots: int, reach: float) -> np.ndarray:
    """For each 10 cm cell of a tile [cells x cells, slots]: the nearest boxes within reach, sorted; -1 for none."""
    boxes, cells = tile.solids, round(tile.extent / CELL)
    centres = (np.arange(cells) + 0.5 - cells / 2) * CELL
    first, last = (np.searchsorted(centres, boxes[:, :2] + side * (half_extents(boxes) + reach)) for side in (-1, 1))
    counts = (last - first).prod(axis=1)
    which = np.repeat(np.arange(len(boxes)), counts)
    i, j = np.divmod(np.arange(len(which)) - (np.cumsum(counts) - counts)[which], (last - first)[which, 1])
    i, j = i + first[which, 0], j + first[which, 1]
    x, y, length, width, _, _, yaw = boxes.T
    along, across = rotate(centres[i] - x[which], centres[j] - y[which], np.cos(yaw)[which], -np.sin(yaw)[which])
    distance = np.hypot(np.maximum(abs(along) - length[which] / 2, 0), np.maximum(abs(across) - width[which] / 2, 0))
    near = distance <= reach
    cell, which = (i * cells + j)[near], which[near]
    order = np.argsort(cell + distance[near] / (2 * reach), kind="stable")
    cell, which = cell[order], which[order]
    rank = np.arange(len(cell)) - np.searchsorted(cell, cell)
    table = np.full((cells * cells, slots), -1, dtype=np.int32)
    table[cell[rank < slots], rank[rank < slots]] = which[rank < slots]
    return np.sort(table, axis=1)


class NearbyGround:
    """Keeps, in each robot's own model, only the ground that it could touch.

    A model has a few box slots and one small height field, which are rewritten as the robot moves. So a step
    costs the same on a 30 m terrain as on an 8 m one. What a model holds depends only on where its robot is now,
    which is what makes a resumed run exact.
    """

    def __init__(self, spec: mujoco.MjSpec, tiles: Sequence[Tile], zones: Sequence[Zone]) -> None:
        """Add the slots, and their contact pairs, to `spec`."""
        most = max(1, *(len(tile.solids) for tile in tiles))
        zones = [zone._replace(slots=min(zone.slots, most)) for zone in zones]
        self.tiles, self.zones, self.extent = tiles, zones, tiles[0].extent
        self.cells = round(self.extent / CELL)
        self.fields = {index: _unit_field(tile.heights) for index, tile in enumerate(tiles) if tile.heights is not None}
        self.has_field = np.array([tile.heights is not None for tile in tiles])
        self.first_box = np.cumsum([1] + [len(tile.solids) for tile in tiles])
        self.geoms = box_geoms(np.concatenate([PARKED, *(tile.solids for tile in tiles)]))
        self.tables = {zone[1:]: np.empty((len(tiles), self.cells**2, zone.slots), np.int32) for zone in zones}
        self.tabled = np.zeros(len(tiles), dtype=bool)
        # Askew, or the compiler would note that these shapes share the world's frame and never turn them.
        parked = {"pos": [1, 1, -500], "quat": [0.8, 0, 0, 0.6], "contype": 0, "conaffinity": 0}
        for number, zone in enumerate(zones):
            for slot in range(zone.slots):
                spec.worldbody.add_geom(name=f"box_{number}_{slot}", type=BOX, size=[0.01] * 3, **parked)
                for geom in zone.geoms:
                    spec.add_pair(geomname1=geom, geomname2=f"box_{number}_{slot}")
        self.slots = sum(zone.slots for zone in zones)
        if self.fields:
            finest = max(len(data) for data, _, _ in self.fields.values())
            self.window = 2 * int(np.ceil(FIELD_REACH / self.extent * (finest - 1))) + 3
            empty = np.zeros(self.window**2)
            spec.add_hfield(name="ground", nrow=self.window, ncol=self.window, size=[0.01] * 4, userdata=empty)
            spec.worldbody.add_geom(name="field", type=FIELD, hfieldname="ground", **parked | {"quat": [1, 0, 0, 0]})
            for geom in (geom for zone in zones for geom in zone.geoms):
                spec.add_pair(geomname1=geom, geomname2="field")

    def attach(self, models: Sequence[mujoco.MjModel]) -> None:
        """Take charge of the compiled models, one per robot."""
        first = models[0].geom("box_0_0").id
        span = slice(first, first + self.slots)
        self.models, self.field_geom = models, span.stop
        self.views = [(m.geom_pos[span], m.geom_size[span], m.geom_quat[span], m.geom_rbound[span]) for m in models]
        self.held = np.full((len(models), self.slots), -1)
        self.held_field = np.full((len(models), 3), -1)

    def update(self, tile: np.ndarray, anchors: np.ndarray, base: np.ndarray) -> None:
        """Refresh the models of robots on `tile` [N], with their zones at `anchors` [N, zones, 2]."""
        for index in np.unique(tile[~self.tabled[tile]]):
            for (slots, reach), tables in self.tables.items():
                table = nearest_boxes(self.tiles[index], slots, reach)
                tables[index] = np.where(table < 0, 0, table + self.first_box[index])
            self.tabled[index] = True
        ij = (anchors / CELL + self.cells / 2).astype(int).clip(0, self.cells - 1)
        cell = ij[..., 0] * self.cells + ij[..., 1]
        wanted = np.concatenate([self.tables[zone[1:]][tile, cell[:, k]] for k, zone in enumerate(self.zones)], axis=1)
        changed = np.flatnonzero((wanted != self.held).any(axis=1))
        self.held, rows = wanted, self.geoms[wanted[changed]]
        parts = rows[..., :3], rows[..., 3:6], rows[..., 6:10], rows[..., 10]
        for robot, *values in zip(changed.tolist(), *parts, strict=True):
            pos, size, quat, radius = self.views[robot]
            pos[:], size[:], quat[:], radius[:] = values
        if self.fields:
            windows = np.column_stack([tile, np.rint(base / FIELD_STRIDE).astype(int)])
            windows[~self.has_field[tile]] = -1
            for robot in np.flatnonzero((windows != self.held_field).any(axis=1)).tolist():
                self._place_field(self.models[robot], *windows[robot].tolist())
            self.held_field = windows

    def _place_field(self, model: mujoco.MjModel, tile: int, *at: int) -> None:
        if tile < 0:
            model.geom_pos[self.field_geom], model.geom_rbound[self.field_geom] = (0, 0, -500), 0.01
            return
        data, low, span = self.fields[tile]
        spacing, half = self.extent / (len(data) - 1), self.window // 2
        i, j = (round((index * FIELD_STRIDE + self.extent / 2) / spacing) for index in at)
        around = np.arange(-half, half + 1)
        model.hfield_data[:] = data.take(j + around, 0, mode="clip").take(i + around, 1, mode="clip").ravel()
        model.hfield_size[0] = half * spacing, half * spacing, span, THICKNESS
        model.geom_pos[self.field_geom] = i * spacing - self.extent / 2, j * spacing - self.extent / 2, low
        model.geom_rbound[self.field_geom] = 1.5 * half * spacing + span + THICKNESS
