"""Users' own terrain, from an image or a table of heights.

The file is read as a picture taken from above: x runs to the right, and y up, so the first row has the largest y.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL.PngImagePlugin import PngImageFile
from scipy import ndimage

from watchstep.config import TerrainConfig
from watchstep.errors import InputError, check_range
from watchstep.spreadsheets import Table, read_grid
from watchstep.terrain.catalog import TILE_SIZE, Terrain, ramp
from watchstep.terrain.grids import check_shape, grid_of_heights
from watchstep.terrain.shapes import vertices
from watchstep.terrain.tile import MARGIN, Tile

MAX_TEXT_BYTES = 64 << 20
MAX_RELIEF = 50.0
FINEST = 0.04
"""Finer cells than this are interpolated: collisions cost in proportion to the cells under a foot."""


@dataclass(frozen=True)
class HeightMap:
    """A regular grid of terrain heights."""

    heights: np.ndarray  # [x, y], in metres
    cell_size: float

    @classmethod
    def read(cls, path: str | Path, cell_size: float, height_scale: float, black_is_unknown: bool = False) -> HeightMap:
        """Read a PNG, NPY or CSV file. Unknown cells (empty, no-data or transparent) take the nearest height.

        Args:
            path: the file.
            cell_size: metres from one cell to the next.
            height_scale: metres per unit in a table (1 for metres, 0.01 for cm), or from black to white in an image.
            black_is_unknown: whether an image's black pixels are unknown rather than the lowest ground.
        """
        path = Path(path).expanduser()
        if not cell_size or not height_scale:
            raise InputError(f"State the scale of {path}: its cell_size and its height_scale, both in metres.")
        check_range("cell_size", cell_size, 0.001, 10)
        check_range("height_scale", height_scale, 1e-6, 1000)
        if not path.is_file():
            raise InputError(f"There is no terrain file at {path}.")
        match path.suffix.lower():
            case ".png":
                values = _read_image(path, black_is_unknown)
            case ".npy":
                values = grid_of_heights(path, _read_array(path), cell_size, height_scale)
            case ".csv" | ".tsv" | ".txt":
                values = grid_of_heights(path, _read_text(path), cell_size, height_scale)
            case _:
                raise InputError(f"{path} is not a .png, .npy or .csv file.")
        check_shape(path, values.shape)
        missing = np.isnan(values)
        if missing.all():
            raise InputError(f"{path} holds no heights.")
        if missing.any():
            values = values[tuple(ndimage.distance_transform_edt(missing, return_distances=False, return_indices=True))]
        heights = np.ascontiguousarray(values[::-1].T * height_scale, dtype=np.float32)
        if np.ptp(heights) > MAX_RELIEF:
            raise InputError(
                f"{path} spans {np.ptp(heights):.0f} m of height; the limit is {MAX_RELIEF:.0f} m. Check height_scale "
                "(0.001 for millimetres), and leave unknown cells empty rather than marking them with a no-data number."
            )
        return cls(heights, cell_size)

    @classmethod
    def from_config(cls, terrain: TerrainConfig) -> HeightMap:
        return cls.read(terrain.file, terrain.cell_size, terrain.height_scale, terrain.black_is_unknown)

    @property
    def size(self) -> np.ndarray:
        """Metres along x and y."""
        return np.array(self.heights.shape) * self.cell_size

    def tile(self, extent: float | None = None, centre: tuple[float, float] = (0, 0), scale: float = 1.0) -> Tile:
        """Cut a square around `centre`, measured from the map's middle. Past its edge the ground runs on level."""
        extent = extent or float(np.clip(np.ceil(self.size.max()), TILE_SIZE, 60)) + 2 * MARGIN
        axes = np.broadcast_arrays(*vertices(extent, min(max(self.cell_size, FINEST), 0.5)))
        at = [
            (axis + c) / self.cell_size + (n - 1) / 2
            for axis, c, n in zip(axes, centre, self.heights.shape, strict=True)
        ]
        heights = ndimage.map_coordinates(self.heights, at, order=1, mode="nearest")
        return Tile(extent, heights=scale * (heights - heights[len(heights) // 2, len(heights) // 2]))

    def terrain(self) -> Terrain:
        """For training: squares cut at random, with heights that grow to their true size at the top level."""

        def build(extent: float, difficulty: float, rng: Generator) -> Tile:
            x, y = rng.uniform(-1, 1, 2) * np.maximum(self.size - TILE_SIZE, 0) / 2
            return self.tile(extent, (x, y), ramp(difficulty, 0.05, 0.4, 1.0))

        return Terrain(build)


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
