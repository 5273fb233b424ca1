import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cppca
from cppca.stream.priors import pack_prior, unpack_prior


@pytest.fixture(scope="module")
def earlier():
    return cppca.synthetic_scene(60, 60, 40, seed=7)


@pytest.fixture(scope="module")
def prior(earlier):
    return cppca.learn_prior(cppca.encode(earlier, subrate=0.5))


def test_a_prior_from_a_stream_alone_beats_blind_sensing(small, snr, prior):
    blind, led = (cppca.project(small, prior=p) for p in (None, prior))
    assert np.allclose(led.matrices[0, :, :5], led.matrices[9, :, :5])
    assert snr(small, cppca.reconstruct(led)) > snr(small, cppca.reconstruct(blind)) + 2.5


def test_any_mix_of_sources_gives_the_same_axes(earlier, prior):
    mixed = cppca.learn_prior([earlier, cppca.project(earlier, subrate=0.5), cppca.encode(earlier)])
    assert mixed.n_pixels == 3 * 3600
    assert mixed.wavelengths == earlier.metadata.wavelengths
    assert (np.abs((mixed.axes[:4] * prior.axes[:4]).sum(axis=1)) > 0.99).all()


def test_a_stream_decodes_after_its_prior_is_gone(small, snr, prior, tmp_path):
    cppca.save_prior(prior, tmp_path / "site.prior")
    data = cppca.encode(small, subrate=0.3, prior=tmp_path / "site.prior")
    (tmp_path / "site.prior").unlink()
    assert data == cppca.encode(small, subrate=0.3, prior=prior)
    assert snr(small, cppca.decode(data)) > 39


def test_targets_hold_with_a_right_or_a_wrong_prior(small, snr, prior):
    for cube in (small, small[..., ::-1]):
        assert 34.5 < snr(cube, cppca.decode(cppca.encode(cube, snr=35, prior=prior))) < 36.5
        assert (
            0.475 < 8 * len(cppca.encode(cube, bits_per_sample=0.5, prior=prior)) / cube.size <= 0.5
        )


def test_a_prior_for_other_bands_is_refused(small, earlier, prior):
    with pytest.raises(cppca.InputError, match="40 bands and the cube 39"):
        cppca.project(small[..., 1:], prior=prior)
    with pytest.raises(cppca.InputError, match="39 bands"):
        cppca.learn_prior(small, small[..., 1:])
    shifted = cppca.synthetic_scene(8, 8, 40)
    shifted.metadata = cppca.Metadata(wavelengths=np.add(earlier.metadata.wavelengths, 100))
    with pytest.raises(cppca.InputError, match="400 nm in the prior, 500 nm in the cube"):
        cppca.encode(shifted, prior=prior)


@given(st.integers(0, 3000), st.integers(1, 255))
def test_a_damaged_prior_is_refused(prior, position, flip):
    data = bytearray(pack_prior(prior))
    assert np.array_equal(unpack_prior(bytes(data), "it").axes, prior.axes)
    data[position] ^= flip
    for damaged in (data, data[:position]):
        with pytest.raises(cppca.StreamError, match="not a valid prior"):
            unpack_prior(bytes(damaged), "it")


def test_streams_and_priors_are_told_apart(small, prior):
    with pytest.raises(cppca.StreamError, match="is a prior"):
        cppca.decode(pack_prior(prior))
    with pytest.raises(cppca.StreamError, match="another kind of file"):
        unpack_prior(cppca.encode(small), "it")


@pytest.mark.parametrize("subrate", [0.1, 0.2])
def test_a_prior_from_open_water_costs_little(scene, snr, subrate):
    cube = scene("moffett")
    blind, misled = (
        snr(cube, cppca.reconstruct(cppca.project(cube, subrate=subrate, design="smooth", prior=p)))
        for p in (None, cppca.learn_prior(cube[:16]))
    )
    assert misled > blind - 1.5
