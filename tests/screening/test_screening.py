import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cppca
from cppca.cube.validity import Validity, is_invalid
from cppca.screening.aside import screen


@given(
    st.integers(0, 10**6), st.sampled_from(["i2", "f2", "f4", "f8"]), st.sampled_from([1, 3, 12])
)
def test_whatever_is_invalid_is_restored_exactly_and_never_projected(seed, dtype, n_bands):
    random = np.random.default_rng(seed)
    block = (random.normal(size=(6, 9, n_bands)) * 100).astype(dtype)
    markers = [-999] if dtype == "i2" else [-999, np.nan, np.inf, -np.inf]
    for shape in ((6, 9, 1), (1, 1, n_bands), (6, 9, n_bands), (6, 9, n_bands)):
        chosen = random.random(shape) < random.choice([0, 0.05, 0.4])
        block[np.broadcast_to(chosen, block.shape)] = random.choice(markers)
    before = block.copy()
    spectra, aside = screen(block, is_invalid(block, -999))
    assert block.tobytes() == before.tobytes()
    sensed = aside.labels == 0 if len(aside.fills) else slice(None)
    assert not is_invalid(spectra[sensed]).any()

    decoded = np.full(spectra.shape, -999, dtype)
    aside.restore(decoded, Validity(cppca.Metadata(nodata=-999)))
    missing = is_invalid(block, -999).reshape(decoded.shape)
    assert (is_invalid(decoded, -999) == missing).all()
    assert decoded[missing].tobytes() == block.reshape(decoded.shape)[missing].tobytes()


def test_a_repeated_border_is_fill_but_resampled_pixels_are_not(small):
    block = small[:16].copy()
    assert not len(screen(block.repeat(4, 0).repeat(4, 1)[:16], None)[1].fills)
    block[:, :1] = small[40, 40]
    block[5, 50] = -9999
    aside = screen(block, None)[1]
    assert np.count_nonzero(aside.labels) == 17


def set_aside(block, marked=False):
    """The mask of single samples and single pixels that are set aside, and the stand-ins."""
    spectra, aside = screen(block, is_invalid(block) | marked)
    decoded = np.zeros_like(spectra)
    aside.restore(decoded, None)
    mask = np.zeros(spectra.shape, bool)
    mask.put(aside.positions, True)
    mask[np.flatnonzero(aside.labels)] = True
    assert decoded[mask].tobytes() == block.reshape(mask.shape)[mask].tobytes()
    return mask.reshape(block.shape), spectra.reshape(block.shape)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.9])
@pytest.mark.parametrize(("dtype", "marker"), [("i2", -9999), ("u2", 65535), ("f4", 1e20)])
@pytest.mark.parametrize("window", [np.s_[:16], np.s_[:16, :8], np.s_[:1], np.s_[:16, :, 10::12]])
def test_undeclared_markers_are_found_in_any_share(small, share, dtype, marker, window):
    block = np.abs(small[window]).astype(dtype)
    chosen = np.random.default_rng(0).random(block.shape) < share
    chosen[0, 3, 1] = True
    block[chosen] = marker
    mask, spectra = set_aside(block)
    assert mask[chosen].all()
    assert np.abs(spectra[~mask.all(axis=2)].astype(float)).max() < 9000


@pytest.mark.parametrize("value", [0, 9000])
@pytest.mark.parametrize("shape", [(16, 90, 40), (16, 8, 40), (1440, 1, 40)])
def test_a_stuck_detector_element_is_found_and_imputed_well(small, value, shape):
    true = small[:16, : 8 if shape[1] == 8 else 90]
    block = true.copy()
    block[:, 5, 12] = value
    mask, spectra = (part.reshape(true.shape) for part in set_aside(block.reshape(shape)))
    assert np.array_equal(mask, block != true)
    assert np.abs(spectra - true).max() < 0.05 * true[..., 12].mean()


@pytest.mark.parametrize("value", [0, 6000, 32767])
@pytest.mark.parametrize("n_axes", [2, 3])
def test_hot_and_dead_samples_barely_harm_the_others(small, snr, value, n_axes):
    bad = np.random.default_rng(0).random(small.shape[-n_axes:]) < 0.001
    bad = np.broadcast_to(bad, small.shape)
    cube = np.where(bad, np.int16(value), small)
    clean, harmed = (cppca.reconstruct(cppca.project(c, subrate=0.2)) for c in (small, cube))
    assert snr(small, harmed, ~bad) > snr(small, clean, ~bad) - 0.2
    assert (harmed[bad] == value).mean() > 0.95


def test_a_spike_and_a_marker_are_both_found(small):
    block = small[:16].copy()
    block[3, 5, 12], block[9, 9, 9] = 0, -9999
    assert screen(block, None)[1].samples.tolist() == [0, -9999]


def test_a_garbled_pixel_is_set_aside_whole(small):
    block = small[:16].copy()
    block[7, 30, 20:28] += 9000
    assert np.argwhere(set_aside(block)[0].all(axis=2)).tolist() == [[7, 30]]


def test_a_pixel_of_many_huge_values_is_set_aside_whole(small):
    block = small[:16].astype(np.float32)
    block[7, 30] = 1e7 * np.arange(1, 41)
    assert np.argwhere(set_aside(block)[0].all(axis=2)).tolist() == [[7, 30]]


@pytest.mark.parametrize("n_bands", [1, 2])
def test_markers_are_found_with_too_few_bands_for_spikes(small, n_bands):
    block = small[:16, :, 20 : 20 + n_bands].copy()
    block[3, 5, 0] = -9999
    assert np.argwhere(set_aside(block)[0] & (block == -9999)).tolist() == [[3, 5, 0]]


def test_real_features_are_left_alone(small):
    random = np.random.default_rng(0)
    fire, plume, noisy, junk, glint = (small[:32].astype("f4") for _ in range(5))
    fire[5:9, 10:15, 25:] += np.linspace(0, 3e4, 15) * random.random((4, 5, 1))
    plume[5:15, 10:20, 12] *= 0.3
    noisy[..., 20:22] += random.normal(0, 3000, (32, 90, 2))
    junk[10:13] = random.uniform(0, 1e4, (3, 90, 40))
    glint[4, 4] *= 5
    counts, white = random.poisson(small[:32] / 1000), random.normal(size=(32, 90, 40))
    units, few = random.random((32, 90, 5)) * [1, 1, 1, 1e9, 1], small[:32, :, ::14]
    for block in (fire, plume, noisy, junk, glint, counts, white, units, few):
        assert not set_aside(block)[0].any()


def test_marked_samples_come_back_whatever_they_hold(small):
    block, marked = small[:16], np.zeros((16, 90, 40), bool)
    marked[2, 3:40], marked[9, 9, 9] = True, True
    assert np.array_equal(set_aside(block, marked=marked)[0], marked)


def test_real_scenes_lose_only_their_spikes(scene):
    for name, expected in (("salinas_a", 2), ("hydice_urban", 0), ("abu_airport_1", 0)):
        mask = np.concatenate([set_aside(strip)[0] for strip in np.array_split(scene(name), 4)])
        assert np.count_nonzero(mask.sum(axis=2) > 2) == expected
        assert np.count_nonzero(mask) < expected * mask.shape[2] + 10


@settings(max_examples=100)
@given(
    st.sampled_from(["u1", "i2", "u2", "i4", "u8", "f2", "f4", "f8"]),
    st.tuples(st.integers(1, 12), st.integers(1, 12), st.integers(1, 20)),
    st.integers(0, 10**6),
)
def test_any_bits_at_all_are_screened_without_loss(dtype, shape, seed):
    random = np.random.default_rng(seed)
    block = (random.random(shape) * random.choice([2, 200])).astype(dtype)
    junk = random.integers(0, 256, (*shape[:2], block[0, 0].nbytes), np.uint8).view(dtype)
    block = np.where(random.random(shape) < random.choice([0, 0.01, 0.3, 1]), junk, block)
    marked = random.random(shape[: 2 + seed % 2]).reshape(*shape[:2], -1) < random.choice([0, 0.6])
    spectra, aside = screen(block, is_invalid(block) | marked)
    assert not is_invalid(np.delete(spectra, np.flatnonzero(aside.labels), axis=0), None).any()
    decoded = spectra.copy()
    aside.restore(decoded, None)
    assert decoded.tobytes() == block.tobytes()
