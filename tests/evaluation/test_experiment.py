import math

import numpy as np
import pytest

import cppca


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
