import json
import math
import re

import numpy as np
import pytest

import cppca
from cppca.evaluation import plots
from cppca.evaluation.experiment import sweep_figures


def test_the_sweep_follows_the_papers_recipe(small):
    (result,) = cppca.sweep({"fields": small}, subrates=(0.2, 0.5), n_seeds=1)
    slopes = np.array([8, 20]) / math.log(40)
    best = [np.argmax(point.curve) + 1 for point in result.points]
    assert [point.optimal.n_components for point in result.points] == best
    assert result.alpha == pytest.approx(np.linalg.lstsq(slopes[:, None], best)[0][0])
    point = result.points[1]
    assert point.fitted.n_components == cppca.heuristic_components(20, 40, result.alpha)
    decoded = cppca.reconstruct(
        cppca.project(small, subrate=0.5, n_partitions=20), method="classic"
    )
    assert point.heuristic.snr == pytest.approx(cppca.compare(small, decoded).pixel_snr, abs=0.01)
    assert point.wiener_snr > point.optimal.snr >= point.validated.snr - 0.01
    assert "Table 2: Estimation of parameter α" in cppca.sweep_tables([result])


def test_a_researchers_decoder_is_scored_on_the_same_measurements(small):
    cube = small[:30, :50].copy()
    cube[..., 3] = 7

    def spoiler(measurements):
        measurements.values[:] = 0
        return np.zeros(measurements.shape)

    def copy(measurements):
        decoded = cppca.reconstruct(measurements)
        decoded[..., 3] = 0  # The constant band travels beside the measurements.
        return decoded

    options = {"subrates": (0.3,), "n_seeds": 2}
    results = cppca.sweep(
        cube, design="smooth", decoders={"spoiler": spoiler, "_copy $1$": copy}, **options
    )
    (point,) = results[0].points
    assert point.decoder_snrs["_copy $1$"] == pytest.approx(point.wiener_snr, abs=1e-4)
    assert point.decoder_snrs["spoiler"] < 0
    seeds = [
        cppca.project(cube, subrate=0.3, design="smooth", seed=s, n_partitions=20) for s in (0, 1)
    ]
    assert point.wiener_snr == pytest.approx(
        np.mean([cppca.compare(cube, m).pixel_snr for m in seeds]), abs=0.05
    )
    tables = cppca.sweep_tables(results)
    assert "smooth design" in tables
    assert re.search(rf"spoiler SNR \(dB\) +{point.decoder_snrs['spoiler']:.2f}", tables)
    figures = json.loads(json.dumps(sweep_figures(results)))["cubes"][0]
    assert figures["points"][0]["decoder_snrs"] == point.decoder_snrs
    legend = plots.sweep_curves(results).axes[1].get_legend()
    assert [text.get_text() for text in legend.texts][2:] == ["spoiler", r"_copy \$1\$"]


@pytest.mark.parametrize(
    ("decoders", "message"),
    [
        (lambda m: m.values, r"yours returned shape \(200, 20\)"),
        (lambda m: np.where(np.arange(40) == 2, np.nan, np.ones(m.shape)), "200 NaN"),
        (lambda m: None, "real numbers"),
        ("adaptive", "must be a function"),
        ({"wiener": np.zeros}, "another name"),
    ],
)
def test_a_decoder_that_does_not_return_the_cube_is_refused(small, decoders, message):
    spectra = small.reshape(-1, 40)[:200]
    with pytest.raises(cppca.InputError, match=message):
        cppca.sweep(spectra, subrates=(0.5,), n_seeds=1, decoders=decoders)
