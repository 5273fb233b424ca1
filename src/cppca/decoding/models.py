"""A scene's mean and covariance, kept so that later measurements need no fit of their own."""

import math
import os
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from cppca.arrays import Array
from cppca.checks import MAX_BANDS, real_array
from cppca.errors import FileError, InputError
from cppca.files import PathLike, atomic_output, reading
from cppca.parallel.blas import single_threaded_blas
from cppca.recovery.gaussian import Gaussian
from cppca.sensing.moments import eigenpairs
from cppca.sensing.sensor import Sensor

_KEYS = ("mean", "covariance", "n_pixels")
# How far rounding to single precision can take a covariance from symmetric and positive.
_ROUNDING = 1e-5
# Products of a few numbers this large are still finite.
_LARGEST = 1e80
# Least variance, relative to the total: keeps a singular covariance solvable.
_FLOOR = 1e-12


@dataclass(frozen=True, eq=False, repr=False)
class SceneModel:
    """The mean and covariance of a scene's spectra, in the cube's units. `fit` makes one.

    Args:
        mean (array of shape (bands,))
        covariance (array of shape (bands, bands)): Symmetric, and positive semidefinite.
        n_pixels: How many pixels it was fitted to; 0 if unknown.

    Attributes:
        axes (array of shape (bands, bands)): Principal axes, as orthonormal rows, strongest first.
        variances (array of shape (bands,)): The variance along each axis.

    Examples:
        >>> import cppca
        >>> model = cppca.SceneModel([10, 20], [[4, 0], [0, 9]])
        >>> model.variances
        array([9., 4.])
        >>> model.save("scene.model")
        >>> cppca.load_model("scene.model").mean
        array([10., 20.])
    """

    mean: Array
    covariance: Array
    n_pixels: int = 0

    def __post_init__(self) -> None:
        for name in _KEYS[:2]:
            values = real_array(name, getattr(self, name)).astype(np.float64)
            if not (np.abs(values) < _LARGEST).all():
                raise InputError(f"The {name} holds NaN or huge values; give finite ones.")
            object.__setattr__(self, name, values)
        mean, covariance = self.mean, self.covariance
        if mean.ndim != 1 or len(mean) > MAX_BANDS or covariance.shape != mean.shape * 2:
            raise InputError(
                f"The mean has shape {mean.shape} and the covariance {covariance.shape}; give "
                f"(bands,) and (bands, bands), with at most {MAX_BANDS:,} bands."
            )
        slack = _ROUNDING * np.abs(covariance).max()
        if np.abs(covariance - covariance.T).max() > slack or covariance.diagonal().min() < -slack:
            raise InputError("The covariance is not symmetric and positive; take it from `fit`.")

    @property
    def n_bands(self) -> int:
        return len(self.mean)

    @property
    def variances(self) -> Array:
        return self._eigenpairs[0]

    @property
    def axes(self) -> Array:
        return self._eigenpairs[1]

    @cached_property
    def _eigenpairs(self) -> tuple[Array, Array]:
        with single_threaded_blas():
            return eigenpairs(self.covariance)

    def __repr__(self) -> str:
        return f"<SceneModel of {self.n_bands} bands, fitted to {self.n_pixels:,} pixels>"

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model to `path`, whatever its name, as NumPy's .npz; `load_model` reads it."""
        with atomic_output(path, overwrite=overwrite) as temporary, temporary.open("wb") as file:
            np.savez(file, **{key: getattr(self, key) for key in _KEYS})


ModelLike: TypeAlias = SceneModel | PathLike


def load_model(path: PathLike) -> SceneModel:
    """Read a model that `SceneModel.save` wrote.

    Args:
        path (str or path)

    Examples:
        >>> import cppca
        >>> cppca.SceneModel([10, 20], [[4, 0], [0, 9]]).save("kept.model")
        >>> cppca.load_model("kept.model").n_bands
        2
    """
    refusal = f"{path} is not a model; make one with `cppca.fit(source).save(path)`."
    with reading(path), Path(path).open("rb") as file:
        names = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
        if not {f"{key}.npy" for key in _KEYS} <= set(names):
            raise FileError(refusal)
        mean, covariance, n_pixels = (_read_array(file, key, refusal) for key in _KEYS)
        try:
            return SceneModel(mean, covariance, max(0, int(n_pixels.item())))
        except InputError as error:
            raise FileError(f"{path} is not a valid model. {error}") from None


def open_model(model: ModelLike, n_bands: int) -> SceneModel:
    """A model or its file, for measurements of this many bands."""
    if isinstance(model, str | os.PathLike):
        model = load_model(model)
    if not isinstance(model, SceneModel):
        raise InputError(
            f"model is a {type(model).__name__}; give the result of `cppca.fit`, or its file."
        )
    if model.n_bands != n_bands:
        raise InputError(
            f"The model has {model.n_bands} bands and the measurements {n_bands}; "
            "fit it to a scene with the same bands."
        )
    return model


def as_sensed(given: ModelLike, sensor: Sensor, bad_bands: Array) -> Gaussian:
    """The Gaussian of what a sensor sees: weighted spectra, with 0 in flagged bands."""
    model = open_model(given, sensor.n_bands)
    factors = sensor.weighted(np.ones((model.n_bands, 1)))[:, 0]
    factors[bad_bands] = 0
    variances, axes = np.linalg.eigh(model.covariance * np.outer(factors, factors))
    # An eigenvalue floor: a few pixels understate the weakest directions, or leave them at 0.
    n_pixels = model.n_pixels or math.inf
    middle = variances[-1 - int(min(model.n_bands, n_pixels)) // 2]
    floor = max(middle * min(1, model.n_bands / n_pixels), _FLOOR * variances.sum(), -variances[0])
    return Gaussian(model.mean * factors, (axes * np.maximum(variances, floor or 1)) @ axes.T)


def _read_array(file: IO[bytes], key: str, refusal: str) -> Array:
    """An array whose stated size is checked before any of it is read."""
    with zipfile.ZipFile(file) as archive, archive.open(f"{key}.npy") as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if math.prod(shape) > MAX_BANDS**2 or dtype.kind not in "iuf":
            raise FileError(refusal)
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)
