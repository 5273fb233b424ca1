"""Strips of one flight line that different sensors measured, as in a steered stream."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cppca
from cppca.decoding import sections
from cppca.recovery.statistics import Statistics, pool
from cppca.sensing.strips import Projection, Strip, join


class Steered(cppca.Measurements):
    """Strip i comes from `takes[numbers[i]]`."""

    def __init__(self, takes, numbers):
        vars(self).update(vars(takes[0]), takes=takes, sensor_numbers=numbers)

    def strip(self, index):
        return self.takes[self.sensor_numbers[index]].strip(index)


@pytest.fixture(scope="module")
def small(small):
    """With its rows in no order, so that every strip shows the same scene."""
    return np.random.default_rng(0).permutation(small)


@pytest.fixture(scope="module")
def takes(small):
    prior = cppca.learn_prior(small)
    options = [{}, {"prior": prior, "seed": 1}, {"prior": prior, "seed": 2, "n_partitions": 30}]
    return [cppca.project(small, subrate=0.25, **each) for each in options]


@pytest.fixture(scope="module")
def steered(takes):
    return Steered(takes, [0, 1, 1] + [2] * (len(takes[0].spans) - 3))


def test_a_lone_blind_strip_gains_from_the_steered_ones(small, takes, steered, snr):
    rows = slice(0, len(steered.spans[0]))
    alone = cppca.reconstruct(cppca.project(small[rows], subrate=0.25))
    decoded = cppca.reconstruct(steered)
    assert snr(small[rows], decoded[rows]) > snr(small[rows], alone)
    assert snr(small, decoded) > snr(small, cppca.reconstruct(takes[0]))


def test_every_decoder_and_analysis_works(small, takes, steered, snr):
    truth = snr(small, cppca.reconstruct(steered))
    assert snr(small, cppca.reconstruct(steered, method="adaptive")) > truth
    blind = snr(small, cppca.reconstruct(takes[0], method="classic"))
    assert snr(small, cppca.reconstruct(steered, method="classic")) > blind - 1
    estimate = cppca.estimate_snr_interval(steered)
    assert estimate.low < truth < estimate.high < estimate.low + 2.5
    mapped = np.square(cppca.estimate_error_map(steered)).mean() / small.var(axis=(0, 1)).mean()
    assert -10 * np.log10(mapped) == pytest.approx(estimate.snr, abs=0.1)
    first = cppca.learn_prior(small).axes[0]
    for found in (cppca.principal_components(steered), cppca.learn_prior(steered)):
        assert found.axes[0] @ first > 0.999


def test_a_section_holds_only_so_many_sensors(steered, monkeypatch):
    assert sections.sections_of(steered) == [range(len(steered.spans))]
    monkeypatch.setattr(sections, "_SECTION_ENTRIES", 1)
    assert sections.sections_of(steered) == [range(1), range(1, len(steered.spans))]


@given(st.integers(0, 10**6), st.lists(st.integers(0, 2), min_size=1, max_size=5))
def test_joined_and_pooled_strips_still_measure_the_same_spectra(seed, numbers):
    random = np.random.default_rng(seed)
    sensors = [np.linalg.qr(random.normal(size=(count, 6, 3)))[0] for count in (2, 2, 5)]
    cube, strips = random.normal(size=(len(numbers), 40, 6)), []
    for row, number in enumerate(numbers):
        turned = sensors[number] @ np.linalg.qr(random.normal(size=(3, 3)))[0]
        offset, assignment = random.normal(size=6), random.integers(-1, len(turned), (1, 40))
        values = np.einsum("rcb,rcbk->rck", cube[row : row + 1] - offset, turned[assignment])
        strips.append(Strip(row, values, assignment, Projection(turned, offset)))
    whole = join(strips)
    union, sensed = whole.projection, whole.assignment >= 0
    assert len(union.matrices) == sum(len(sensors[number]) for number in set(numbers))
    again = np.einsum("rcb,rcbk->rck", cube - union.offset, union.matrices[whole.assignment])
    assert np.allclose(whole.values[sensed], again[sensed])

    def energy(data):
        return np.trace(data.scatter_about(np.ones(6)).sum(axis=0))

    pooled = pool(map(Statistics.of, strips))
    assert len(pooled.counts) == len(union.matrices)
    assert energy(pooled) == pytest.approx(energy(Statistics.of(whole.compact())))
