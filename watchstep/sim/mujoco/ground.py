"""Tiles as MuJoCo shapes: whole, for one robot, or only the part near each robot of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from watchstep.frames import rotate
from watchstep.terrain.tile import THICKNESS, Tile, half_extents

BOX, FIELD = mujoco.mjtGeom.mjGEOM_BOX, mujoco.mjtGeom.mjGEOM_HFIELD
PARKED = np.array([[0, 0, 0.01, 0.01, -500.0, -500.01, 0]])
CELL = 0.1


def box_geoms(boxes: np.ndarray) -> np.ndarray:
    """For each box: position (3), half-sizes (3), quaternion (4) and bounding radius."""
    x, y, length, width, top, bottom, yaw = boxes.T
    size, zero = np.stack([length, width, top - bottom]) / 2, np.zeros_like(x)
    quat = [np.cos(yaw / 2), zero, zero, np.sin(yaw / 2)]
    return np.stack([x, y, (top + bottom) / 2, *size, *quat, np.linalg.norm(size, axis=0)], axis=1)


def _add_field(spec: mujoco.MjSpec, name: str, tile: Tile) -> tuple[float, float]:
    """Add a tile's height field to the assets, and return its lowest height and its range."""
    assert tile.heights is not None
    low, span, side = float(tile.heights.min()), max(float(np.ptp(tile.heights)), 1e-6), len(tile.heights)
    data = ((tile.heights.T - low) / span).astype(np.float32).ravel()  # MuJoCo's are [y, x], within 0 to 1
    spec.add_hfield(name=name, nrow=side, ncol=side, size=[tile.extent / 2] * 2 + [span, THICKNESS], userdata=data)
    return low, span


def add_tile(spec: mujoco.MjSpec, tile: Tile) -> None:
    """Add a whole tile to the world of `spec`."""
    for row in box_geoms(tile.solids):
        spec.worldbody.add_geom(type=BOX, pos=row[:3], size=row[3:6], quat=row[6:10])
    if tile.heights is not None:
        low, _ = _add_field(spec, "ground", tile)
        spec.worldbody.add_geom(type=FIELD, hfieldname="ground", pos=[0, 0, low])


class Zone(NamedTuple):
    """Some of the robot's shapes, which collide with up to `slots` boxes within `reach` of a point that they follow."""

    geoms: list[str]
    slots: int
    reach: float
    depth: float  # a box whose top is further than this below that point is left out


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


class NearbyTerrain:
    """Keeps, in each simulation of a batch, only the terrain that its robot could touch.

    The model has a few box slots, which are rewritten as a robot moves, and one shape that shows its tile's height
    field. So a step costs the same on a 30 m terrain as on an 8 m one. What a simulation holds depends only on where
    its robot is now, which is what makes a resumed run exact.
    """

    def __init__(self, spec: mujoco.MjSpec, tiles: Sequence[Tile], zones: Sequence[Zone]) -> None:
        """Add the slots, the height fields and their contact pairs to `spec`."""
        most = max(1, *(len(tile.solids) for tile in tiles))
        zones = [zone._replace(slots=min(zone.slots, most)) for zone in zones]
        self.tiles, self.zones, self.cells = tiles, zones, round(tiles[0].extent / CELL)
        self.first_box = np.cumsum([1] + [len(tile.solids) for tile in tiles])
        self.boxes = box_geoms(np.concatenate([PARKED, *(tile.solids for tile in tiles)]))
        self.tops = self.boxes[:, 2] + self.boxes[:, 5]
        self.zone_of_slot = np.repeat(np.arange(len(zones)), [zone.slots for zone in zones])
        self.depths = np.array([zone.depth for zone in zones])[self.zone_of_slot]
        self.tables = {zone[1:3]: np.empty((len(tiles), self.cells**2, zone.slots), np.int32) for zone in zones}
        self.tabled = np.zeros(len(tiles), dtype=bool)
        # Askew, or the compiler would note that these shapes share the world's frame and never turn them.
        parked = {"pos": [1, 1, -500], "quat": [0.8, 0, 0, 0.6], "contype": 0, "conaffinity": 0}
        for number, zone in enumerate(zones):
            for slot in range(zone.slots):
                spec.worldbody.add_geom(name=f"box_{number}_{slot}", type=BOX, size=[0.01] * 3, **parked)
                for geom in zone.geoms:
                    spec.add_pair(geomname1=geom, geomname2=f"box_{number}_{slot}")
        self.fields = np.tile([0, -500, 0.01], (len(tiles), 1))  # by tile: the field's number, height and radius
        for index, tile in enumerate(tiles):
            if tile.heights is not None:
                number, (low, span) = len(spec.hfields), _add_field(spec, f"field_{index}", tile)
                self.fields[index] = number, low, tile.extent + span + THICKNESS
        self.has_fields = bool(spec.hfields)
        if self.has_fields:
            level = parked | {"quat": [1, 0, 0, 0]}
            spec.worldbody.add_geom(name="field", type=FIELD, hfieldname=spec.hfields[0].name, **level)
            for geom in (geom for zone in zones for geom in zone.geoms):
                spec.add_pair(geomname1=geom, geomname2="field")

    def attach(self, batch: Any) -> None:
        """Take charge of the terrain's shapes in a batch of the compiled model."""
        first, slots = batch.model.geom("box_0_0").id, sum(zone.slots for zone in self.zones)
        shapes = [batch.expand(f"geom_{name}") for name in ("pos", "size", "quat", "rbound")]
        self.slots = [field[:, first : first + slots] for field in shapes]
        self.held = np.full((len(shapes[0]), slots), -1)
        if self.has_fields:
            field = first + slots
            shapes[0][:, field, :2] = 0
            self.field = batch.expand("geom_dataid")[:, field], shapes[0][:, field, 2], shapes[3][:, field]

    def update(self, tile: np.ndarray, anchors: np.ndarray) -> None:
        """Refresh the simulations of robots on `tile` [N], with their zones at `anchors` [N, zones, 3]."""
        for index in set(tile[~self.tabled[tile]].tolist()):
            for (slots, reach), tables in self.tables.items():
                table = nearest_boxes(self.tiles[index], slots, reach)
                tables[index] = np.where(table < 0, 0, table + self.first_box[index])
            self.tabled[index] = True
        ij = (anchors[..., :2] / CELL + self.cells / 2).astype(int).clip(0, self.cells - 1)
        cell = ij[..., 0] * self.cells + ij[..., 1]
        wanted = np.concatenate([self.tables[zone[1:3]][tile, cell[:, k]] for k, zone in enumerate(self.zones)], axis=1)
        wanted *= self.tops[wanted] > anchors[:, self.zone_of_slot, 2] - self.depths
        changed = np.nonzero(wanted != self.held)
        self.held, rows = wanted, self.boxes[wanted[changed]]
        for slots, values in zip(self.slots, (rows[:, :3], rows[:, 3:6], rows[:, 6:10], rows[:, 10]), strict=True):
            slots[changed] = values
        if self.has_fields:
            for column, values in zip(self.field, self.fields[tile].T, strict=True):
                column[:] = values
