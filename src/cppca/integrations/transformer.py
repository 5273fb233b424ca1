"""A scikit-learn transformer: PCA that is fitted from random projections."""

from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from cppca.analysis.components import fit
from cppca.arrays import Array
from cppca.checks import whole_number
from cppca.decoding.fitting import DecoderOptions, FittedDecoder
from cppca.decoding.renderers import Scores
from cppca.encoding.sensors import make_sensor
from cppca.errors import InputError, require
from cppca.parallel import start_workers
from cppca.recovery.classic import heuristic_components
from cppca.sensing.measurements import Measurements
from cppca.sensing.strips import multiply

require("sklearn", extra="sklearn", purpose="The CPPCA transformer")

from sklearn import base  # noqa: E402
from sklearn.utils import validation  # noqa: E402

_FLOATS = [np.float64, np.float32]


class CPPCA(
    base.ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    base.TransformerMixin,  # type: ignore[misc]
    base.BaseEstimator,  # type: ignore[misc]
):
    """Principal component analysis from a few random projections of each sample.

    It stands in for `sklearn.decomposition.PCA`. `fit` sees only K = round(subrate × features)
    projections of each row of `X`, or takes `Measurements` that a sensor already made.

    Args:
        n_components (int or float, optional): How many components to keep. A float between 0 and 1
            keeps enough to explain that share of the variance. The default is the paper's L =
            round(K / ln N), for N features.
        subrate: K / N, above 0 and at most 1. With 1, the result is that of PCA.
        design: The matrices, as for `project`. "smooth" does better on spectra.
        n_partitions: How many different matrices to use; by default it follows from the subrate.
        whiten: Scale each component to unit variance.
        random_state (int, RandomState or None): An integer is the `seed` of `project`.
            `Measurements` bring their own matrices, so they leave this, `subrate`, `design` and
            `n_partitions` unused.

    Attributes:
        components_ (array of shape (n_components_, features)): The principal axes as orthonormal
            rows, strongest first.
        mean_ (array of shape (features,))
        explained_variance_, explained_variance_ratio_, singular_values_ (arrays of
            (n_components_,))
        noise_variance_: The mean variance along the axes that were left out.
        n_components_, n_measurements_, n_samples_, n_features_in_ (int)
        model_ (SceneModel): The whole fitted mean and covariance, a `model` for `reconstruct`.

    Examples:
        >>> import numpy as np
        >>> import cppca
        >>> spectra = np.asarray(cppca.synthetic_scene(40, 50, 30)).reshape(-1, 30)
        >>> cppca.CPPCA(n_components=4, subrate=0.3).fit_transform(spectra).shape
        (2000, 4)
        >>> cppca.CPPCA().fit(cppca.project(spectra, subrate=0.3)).n_components_
        3
    """

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        subrate: float = 0.2,
        design: str = "uniform",
        n_partitions: int | None = None,
        whiten: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.n_components = n_components
        self.subrate = subrate
        self.design = design
        self.n_partitions = n_partitions
        self.whiten = whiten
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the axes of `X`, a (samples, features) array or `Measurements`. `y` is unused."""
        if isinstance(X, Measurements):
            measurements, self.n_features_in_ = X, X.n_bands
            self.__dict__.pop("feature_names_in_", None)
        else:
            rows = validation.validate_data(self, X, dtype=_FLOATS, ensure_min_samples=2)
            measurements = self._project(rows)
        model = fit(measurements)
        squares = model.variances * model.n_pixels
        variances = squares / max(1, model.n_pixels - 1)
        shares = variances / (variances.sum() or 1)
        count = self._count(shares, measurements.n_measurements)
        self.model_, self.mean_, self.components_ = model, model.mean, model.axes[:count].copy()
        self.n_components_, self.n_samples_ = count, model.n_pixels
        self.n_measurements_ = measurements.n_measurements
        self.explained_variance_, self.explained_variance_ratio_ = variances[:count], shares[:count]
        self.singular_values_ = np.sqrt(squares[:count])
        self.noise_variance_ = float(variances[count:].sum() / max(1, len(variances) - count))
        return self

    def transform(self, X: Any) -> Array:
        """The (samples, components) scores of an array, or their estimates from `Measurements`.

        A cube's measurements give its pixels in row order, with NaN for no-data and fill.
        """
        validation.check_is_fitted(self)
        if isinstance(X, Measurements):
            scores = self._estimate_scores(X)
        else:
            rows = validation.validate_data(self, X, dtype=_FLOATS, reset=False)
            scores = ((rows - self.mean_) @ self.components_.T).astype(rows.dtype, copy=False)
        scores /= self._scales()
        return scores

    def inverse_transform(self, X: Any) -> Array:
        """The (samples, features) that these (samples, components) scores stand for."""
        validation.check_is_fitted(self)
        scores = validation.check_array(X, dtype=_FLOATS)
        if scores.shape[1] != self.n_components_:
            raise InputError(
                f"X has {scores.shape[1]} columns; give one for each of the "
                f"{self.n_components_} components."
            )
        rows: Array = (scores * self._scales()) @ self.components_ + self.mean_
        return rows.astype(scores.dtype, copy=False)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _project(self, rows: Array) -> Measurements:
        """Every row counts, as in PCA, where `project` would set repeated ones aside as fill."""
        seed: Any = self.random_state
        if not isinstance(seed, Integral):
            seed = validation.check_random_state(seed).randint(np.iinfo(np.int32).max)
        sensor = make_sensor(
            rows.shape[1],
            subrate=self.subrate,
            design=self.design,
            seed=seed,
            n_partitions=self.n_partitions,
        )
        values = multiply(rows, sensor.assignment(0, len(rows), 1), sensor.matrices)
        return Measurements.from_sensor(values, sensor)

    def _count(self, shares: Array, n_measurements: int) -> int:
        asked: Any = self.n_components
        if asked is None:
            return heuristic_components(n_measurements, len(shares))
        if isinstance(asked, Real) and 0 < float(asked) < 1:
            return int(np.searchsorted(shares.cumsum()[:-1], float(asked), "right")) + 1
        return whole_number("n_components", asked, 1, len(shares))

    def _estimate_scores(self, measurements: Measurements) -> Array:
        decoder = FittedDecoder(measurements, DecoderOptions(model=self.model_))
        scores = Scores(decoder, self.components_, self.mean_, measurements.values.dtype)
        with start_workers() as workers:
            return scores.image(workers).reshape(-1, self.n_components_)

    def _scales(self) -> Array | float:
        if not self.whiten:
            return 1.0
        return np.asarray(np.maximum(np.sqrt(self.explained_variance_), np.finfo(np.float64).eps))
