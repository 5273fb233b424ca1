import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cppca.stream.v1 import transform
from cppca.stream.v1.entropy import SymbolReader, SymbolWriter
from cppca.stream.v1.quantiser import quantise


@given(
    arrays(
        np.int64,
        st.tuples(st.integers(0, 4), st.integers(1, 70)),
        elements=st.integers(-(2**44), 2**44),
    )
)
def test_any_integers_come_back(rows):
    writer = SymbolWriter()
    writer.spectra(rows.astype(float))
    reader = SymbolReader(writer.finish())
    assert np.array_equal(reader.spectra(*rows.shape), rows)
    reader.finish()


@given(st.integers(0, 10**6), st.floats(-3, 30))
def test_quantised_blocks_come_back_within_a_step(seed, octaves):
    random = np.random.default_rng(seed)
    coefficients = random.standard_t(2, (3, 5, 64)) * 2.0 ** (
        octaves + random.normal(size=(3, 5, 1))
    )
    values, classes, errors = quantise(coefficients, thrifty=False)
    assert np.abs(values - coefficients).max() < 0.63
    assert np.allclose(errors, np.square(values - coefficients).sum(axis=(1, 2)))
    writer = SymbolWriter()
    writer.blocks(values, classes)
    assert np.array_equal(SymbolReader(writer.finish()).blocks(3, 5, np.float64), values)


@given(st.floats(0.5, 3000))
def test_the_size_is_near_the_entropy(spread):
    coefficients = np.random.default_rng(0).normal(0, spread, (1, 3000, 64))
    values, classes, _ = quantise(coefficients)
    chances = np.unique(values, return_counts=True)[1] / values.size
    writer = SymbolWriter()
    writer.blocks(values, classes)
    assert 8 * len(writer.finish()) / values.size < -chances @ np.log2(chances) * 1.01 + 0.08


@given(st.integers(1, 70), st.integers(1, 200), st.integers(0, 3))
def test_the_transform_is_orthonormal(n_rows, n_columns, n_planes):
    images = np.random.default_rng(0).normal(size=(n_rows, n_columns, n_planes))
    blocks = transform.forward(images, 0.5)
    assert np.isclose(np.square(blocks).sum() * 4, np.square(images).sum())
    assert np.allclose(transform.inverse(blocks, n_rows, n_columns, 2.0), images)
