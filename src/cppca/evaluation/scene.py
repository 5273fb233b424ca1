"""A synthetic scene from the paper's linear mixing model."""

import numpy as np

from cppca.arrays import Array
from cppca.checks import MAX_BANDS, MAX_SEED, whole_number
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata
from cppca.formats.arrays import as_cube

# Like an airborne scene of farmland: counts for a reflectance of 1, their noise, a field's size.
_SCALE, _NOISE, _PIXELS_PER_FIELD = 10_000, 8.0, 500
# It is made whole in doubles, at about 24 bytes a sample.
_MAX_SAMPLES = 1 << 28


def synthetic_scene(
    n_rows: int = 160, n_columns: int = 200, n_bands: int = 200, *, seed: int = 0
) -> Cube:
    """Fields, a river, a road and roofs, as int16 reflectance × 10,000 from 400 to 2,500 nm.

    Each pixel is a mix of eight materials, with uneven lighting and sensor noise.

    Args:
        n_rows, n_columns: Each at most 2,048.
        n_bands: Evenly spaced. The scene may have up to 2²⁸ samples in all.
        seed: Chooses the fields, the roofs and the noise.

    Examples:
        >>> import cppca
        >>> cppca.synthetic_scene(20, 30, 10)
        <Cube 20 rows × 30 cols × 10 bands, int16, 400 to 2500 Nanometers>
    """
    shape = [whole_number("n_rows", n_rows, 1, 2048), whole_number("n_columns", n_columns, 1, 2048)]
    most_bands = min(MAX_BANDS, _MAX_SAMPLES // (shape[0] * shape[1]))
    n_bands = whole_number(f"With {n_rows} × {n_columns} pixels, n_bands", n_bands, 1, most_bands)
    wavelengths = np.linspace(400, 2500, n_bands).round(1)
    random = np.random.default_rng(whole_number("seed", seed, 0, MAX_SEED))
    lighting = 1 + 0.06 * _texture(random, shape, 12)[..., None]
    spectra = _abundances(random, shape) * lighting @ _materials(wavelengths) * _SCALE
    cube = as_cube(np.rint(spectra + random.normal(0, _NOISE, spectra.shape)).astype(np.int16))
    cube.metadata = Metadata(
        wavelengths=tuple(wavelengths.tolist()),
        wavelength_units="Nanometers",
        reflectance_scale=_SCALE,
    )
    return cube


def _materials(nanometres: Array) -> Array:
    """Grass, forest, stubble, clay, chalk, water, asphalt and tile: (materials, bands)."""

    def rise(centre: float, width: float) -> Array:
        return np.asarray((1 + np.tanh((nanometres - centre) / width)) / 2)

    def dip(centre: float, width: float, depth: float) -> Array:
        return np.asarray(1 - depth * np.exp(-(((nanometres - centre) / width) ** 2)))

    leaf_water = dip(970, 35, 0.1) * dip(1200, 55, 0.16) * dip(1450, 85, 0.7) * dip(1940, 110, 0.85)
    leaf = (0.03 + 0.07 * (1 - dip(550, 40, 1)) + 0.46 * rise(718, 24)) * leaf_water
    moist = dip(1420, 45, 0.14) * dip(1920, 65, 0.24)
    return np.array(
        [
            leaf * (1 - 0.62 * rise(1700, 560)),
            0.62 * leaf * leaf_water**0.5 * (1 - 0.8 * rise(1550, 420)),
            (0.05 + 0.38 * rise(680, 260)) * moist * dip(1730, 50, 0.1) * dip(2100, 90, 0.3),
            (0.04 + 0.33 * rise(820, 520)) * moist * dip(900, 120, 0.12) * dip(2200, 35, 0.22),
            (0.22 + 0.32 * rise(520, 300)) * moist * dip(2335, 45, 0.3),
            0.004 + 0.07 * (1 - rise(640, 90)) * dip(400, 110, 0.45),
            (0.06 + 0.06 * rise(1200, 900)) * dip(2310, 40, 0.1),
            (0.06 + 0.3 * rise(590, 35) + 0.12 * rise(1100, 200)) * dip(870, 110, 0.25),
        ]
    )


def _abundances(random: np.random.Generator, shape: list[int]) -> Array:
    rows, columns = np.indices(shape)
    n_fields = min(200, max(3, rows.size // _PIXELS_PER_FIELD))
    nearest, field = np.full(shape, np.inf), np.zeros(shape, int)
    for number, (row, column) in enumerate(random.random((n_fields, 2)) * shape):
        distance = np.abs(rows - row) + np.abs(columns - column)
        field[distance < nearest] = number
        nearest = np.minimum(nearest, distance)
    mixes = random.dirichlet(np.full(5, 0.35), n_fields)[field] + 0.01
    mixes *= np.exp(0.35 * np.dstack([_texture(random, shape, 2) for _ in range(5)]))
    shares = np.zeros((*shape, 8))
    shares[..., :5] = mixes / mixes.sum(axis=2, keepdims=True)
    course = 0.6 + 0.14 * np.sin(columns / 23) + 0.05 * np.sin(columns / 9)
    river = np.abs(rows - shape[0] * course)
    road = np.abs(columns - 0.25 * shape[1] - 0.3 * rows)
    roofs = (road > 3) & (road < 12) & (river > 8) & (_texture(random, shape, 1.5) > 0.9)
    covers = np.clip(4 - river, 0, 1), np.clip(2 - road, 0, 1), 0.9 * roofs
    for material, cover in enumerate(covers, start=5):  # Water, asphalt and tile.
        shares *= 1 - cover[..., None]
        shares[..., material] += cover
    return shares


def _texture(random: np.random.Generator, shape: list[int], grain: float) -> Array:
    """Noise of unit variance that is smooth over about `grain` pixels."""
    frequencies = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.fftfreq(shape[1]))
    response = 1 / (1 + (6 * grain * frequencies) ** 2)
    smooth = np.fft.ifft2(np.fft.fft2(random.normal(size=shape)) * response).real
    return np.asarray(smooth / np.sqrt(np.mean(response**2)))
