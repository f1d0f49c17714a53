"""Users' own terrain, from an image, a table of heights or a mesh.

An image or a table is read as a picture from above: x runs to the right, and y up, so the first row has the largest y.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL.PngImagePlugin import PngImageFile
from scipy import ndimage

from watchstep.config import TerrainConfig
from watchstep.errors import InputError, check_range
from watchstep.spreadsheets import Table, read_grid
from watchstep.terrain import meshes
from watchstep.terrain.catalog import TILE_SIZE, Terrain, ramp
from watchstep.terrain.grids import check_shape, grid_of_heights
from watchstep.terrain.shapes import vertices
from watchstep.terrain.tile import MARGIN, Tile

MAX_TEXT_BYTES = 64 << 20
MAX_RELIEF, HOLE_DEPTH, STANDING_ROOM = 50.0, 2.0, 0.4
FINEST = 0.04
"""Finer cells than this are interpolated: collisions cost in proportion to the cells under a foot."""


@dataclass(frozen=True)
class HeightMap:
    """A regular grid of terrain heights."""

    heights: np.ndarray  # [x, y], in metres; NaN is a hole
    cell_size: float

    @classmethod
    def read(
        cls,
        path: str | Path,
        cell_size: float = 0.0,
        height_scale: float = 0.0,
        black_is_unknown: bool = False,
        *,
        mesh_scale: float = 0.0,
        up: str = "",
        unknown: str = "auto",
    ) -> HeightMap:
        """Read a PNG, NPY or CSV file of heights, or an OBJ, STL or PLY mesh.

        Args:
            path: the file.
            cell_size: metres from one cell to the next; for a mesh, 0.04 by default.
            height_scale: metres per unit in a table (1 for metres, 0.01 for cm), or from black to white in an image.
            black_is_unknown: whether an image's black pixels are unknown rather than the lowest ground.
            mesh_scale: metres per unit of a mesh.
            up: a mesh's vertical axis: x, y or z.
            unknown: whether a cell without a height is a `hole`, or takes the nearest height: `fill`. By default a
                mesh's are holes, and those of the other files are filled in.
        """
        path, given = (
            Path(path).expanduser(),
            TerrainConfig().override({"mesh_scale": mesh_scale, "up": up, "unknown": unknown}),
        )
        is_mesh = path.suffix.lower() in meshes.SUFFIXES
        if is_mesh and (height_scale or not (given.mesh_scale and given.up)):
            raise InputError(
                f"{path} is a mesh. State its mesh_scale, in metres per unit, and its up axis; and no height_scale."
            )
        if not is_mesh and (given.mesh_scale or given.up):
            raise InputError(f"mesh_scale and up are for an OBJ, STL or PLY mesh, which {path} is not.")
        if not is_mesh and not (cell_size and height_scale):
            raise InputError(f"State the scale of {path}: its cell_size and its height_scale, both in metres.")
        check_range("cell_size", cell_size := cell_size or FINEST, 0.001, 10)
        if not path.is_file():
            raise InputError(f"There is no terrain file at {path}.")
        if is_mesh:
            heights = meshes.read_mesh(path, given.mesh_scale, given.up, cell_size)
        else:
            heights = _read_heights(path, cell_size, height_scale, black_is_unknown)
        if np.isnan(heights).all():
            raise InputError(f"{path} holds no heights.")
        if (relief := np.nanmax(heights) - np.nanmin(heights)) > MAX_RELIEF:
            raise InputError(
                f"{path} spans {relief:.0f} m of height; the limit is {MAX_RELIEF:.0f} m. Check "
                f"{'mesh' if is_mesh else 'height'}_scale (0.001 for millimetres), and leave unknown cells empty "
                "rather than marking them with a no-data number."
            )
        holes = given.unknown == "hole" or (is_mesh and given.unknown == "auto")
        return cls(np.ascontiguousarray(heights if holes else _filled(heights), np.float32), cell_size)

    @classmethod
    def from_config(cls, terrain: TerrainConfig) -> HeightMap:
        options = terrain.model_dump(
            include={"cell_size", "height_scale", "black_is_unknown", "mesh_scale", "up", "unknown"}
        )
        return cls.read(terrain.file, **options)

    @classmethod
    def stored(cls, heights: np.ndarray, terrain: TerrainConfig) -> HeightMap:
        """From the heights that a checkpoint holds."""
        return cls(heights, terrain.cell_size or FINEST)

    @property
    def size(self) -> np.ndarray:
        """Metres along x and y."""
        return np.array(self.heights.shape) * self.cell_size

    def tile(self, extent: float | None = None, centre: tuple[float, float] = (0, 0), scale: float = 1.0) -> Tile:
        """Cut a square around `centre`, measured from the map's middle. Past its edge the ground runs on level.

        Robots start at a tile's centre, so one that is too near a hole moves to the nearest place that is not.
        """
        extent = extent or float(np.clip(np.ceil(self.size.max()), TILE_SIZE, 60)) + 2 * MARGIN
        middle, room = self._start_near(np.divide(centre, self.cell_size) + (np.array(self.heights.shape) - 1) / 2)
        axes = np.broadcast_arrays(*vertices(extent, min(max(self.cell_size, FINEST), 0.5)))
        at = [axis / self.cell_size + index for axis, index in zip(axes, middle, strict=True)]
        heights = ndimage.map_coordinates(self._solid, at, order=1, mode="nearest")
        heights = scale * (heights - heights[len(heights) // 2, len(heights) // 2])
        if not np.isfinite(room):
            return Tile(extent, heights=heights)
        hole, rim = ndimage.map_coordinates(self._room, at, order=0, mode="nearest") == 0, float(heights.min())
        start_radius = float(np.clip((room - STANDING_ROOM) / 2**0.5, 0, 0.6))
        return Tile(extent, heights=np.where(hole, rim - HOLE_DEPTH, heights), rim=rim, start_radius=start_radius)

    @cached_property
    def _solid(self) -> np.ndarray:
        return _filled(self.heights)

    @cached_property
    def _room(self) -> np.ndarray:
        """Each cell's distance from a hole."""
        known = ~np.isnan(self.heights)
        return np.full(known.shape, np.inf) if known.all() else self.cell_size * ndimage.distance_transform_edt(known)

    def _start_near(self, index: np.ndarray) -> tuple[np.ndarray, float]:
        """The nearest place, in cells, that has room to stand or else the most room; and its distance from a hole."""
        cell = np.rint(index).clip(0, np.array(self.heights.shape) - 1).astype(int)
        if self._room[*cell] < STANDING_ROOM:
            free = np.argwhere(self._room >= min(STANDING_ROOM, self._room.max()))
            index = cell = free[np.square(free - index).sum(1).argmin()]
        return index, self._room[*cell]

    def terrain(self) -> Terrain:
        """For training: squares cut at random, with heights that grow to their true size at the top level."""

        def build(extent: float, difficulty: float, rng: Generator) -> Tile:
            x, y = rng.uniform(-1, 1, 2) * np.maximum(self.size - TILE_SIZE, 0) / 2
            return self.tile(extent, (x, y), ramp(difficulty, 0.05, 0.4, 1.0))

        return Terrain(build)


def _filled(values: np.ndarray) -> np.ndarray:
    """With the nearest height in the place of each NaN. Ties are settled in the order of a picture's rows."""
    picture = values.T[::-1]
    if not (missing := np.isnan(picture)).any():
        return values
    return picture[*ndimage.distance_transform_edt(missing, return_distances=False, return_indices=True)][::-1].T


def _read_heights(path: Path, cell_size: float, height_scale: float, black_is_unknown: bool) -> np.ndarray:
    """An image's or a table's heights [x, y] in metres; NaN is unknown."""
    check_range("height_scale", height_scale, 1e-6, 1000)
    match path.suffix.lower():
        case ".png":
            values = _read_image(path, black_is_unknown)
        case ".npy":
            values = grid_of_heights(path, _read_array(path), cell_size, height_scale)
        case ".csv" | ".tsv" | ".txt":
            values = grid_of_heights(path, _read_text(path), cell_size, height_scale)
        case _:
            raise InputError(f"{path} is not a .png, .npy or .csv file, nor an .obj, .stl or .ply mesh.")
    check_shape(path, values.shape)
    return values[::-1].T * height_scale


def _read_image(path: Path, black_is_unknown: bool) -> np.ndarray:
    """Shades from 0 for black to 1 for white."""
    import imagecodecs  # only here, so that training does not need it

    try:
        with PngImageFile(path) as header:  # Pillow reads the size without decoding, but would cut 16 bits to 8
            check_shape(path, header.size)
        pixels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    except (OSError, SyntaxError, imagecodecs.PngError) as error:
        raise InputError(f"{path} is truncated, damaged or not a PNG image: {error}") from None
    white = np.iinfo(pixels.dtype).max
    has_alpha = pixels.shape[-1] in (2, 4)
    colour = pixels[..., :-1] if has_alpha else pixels
    known = pixels[..., -1] > 0 if has_alpha else np.ones(pixels.shape[:2], dtype=bool)
    if np.ptp(colour, axis=-1)[known].max(initial=0) > 2:
        raise InputError(f"{path} is in colour, so its heights are ambiguous. Save it in shades of grey.")
    grey = colour[..., colour.shape[-1] // 2]
    if black_is_unknown:
        known &= grey > 0
    return np.where(known, grey / white, np.nan)


def _read_array(path: Path) -> Table:
    try:
        values = np.lib.format.open_memmap(path, mode="r").squeeze()
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is truncated, damaged or not an array of numbers: {error}") from None
    check_shape(path, values.shape)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{path} holds {values.dtype}, not numbers.")
    return Table([], np.array(values, dtype=float))


def _read_text(path: Path) -> Table:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the {MAX_TEXT_BYTES >> 20} MB limit for a table. Save it as NPY.")
    return read_grid(path)
