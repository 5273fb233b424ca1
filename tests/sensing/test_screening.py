import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cppca.sensing.screening import invalid, screen

NO_BANDS = np.zeros(0, int)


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
    spectra, aside = screen(block, -999, NO_BANDS)
    assert block.tobytes() == before.tobytes()
    sensed = aside.labels == 0 if len(aside.fills) else slice(None)
    assert not invalid(spectra[sensed], None).any()

    decoded = np.full(spectra.shape, -999, dtype)
    aside.restore(decoded, -999)
    missing = invalid(block, -999).reshape(decoded.shape)
    assert (invalid(decoded, -999) == missing).all()
    assert decoded[missing].tobytes() == block.reshape(decoded.shape)[missing].tobytes()


def test_a_repeated_border_is_fill_but_resampled_pixels_are_not(small):
    block = small[:16].copy()
    assert not len(screen(block.repeat(4, 0).repeat(4, 1)[:16], None, NO_BANDS)[1].fills)
    block[:, :1] = small[40, 40]
    block[5, 50] = -9999
    aside = screen(block, None, NO_BANDS)[1]
    assert np.count_nonzero(aside.labels) == 17
