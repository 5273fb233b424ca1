import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cppca.arrays import convert
from cppca.sensing.designs import rotate_towards, sensing_matrices, uniform
from cppca.sensing.strips import UNSENSED, multiply, pattern, row_shift

seeds = st.integers(0, 2**64 - 1)


def test_integers_are_splitmix64():
    # The first output of SplitMix64 from the state 0, as its authors' C code gives it.
    fields = np.array([0xE220A8397B1DCDAF], "<u8").view("<i2")
    assert (uniform(0, np.arange(1), 1, 4) == 2 * fields.astype(int) + 1).all()


@given(seeds, st.integers(1, 30), st.data())
def test_matrices_are_orthonormal_and_nested(seed, n_bands, data):
    count = data.draw(st.integers(1, n_bands))
    blind = np.zeros((0, n_bands))
    full, part = (sensing_matrices("uniform", seed, 3, k, blind) for k in (n_bands, count))
    assert np.allclose(full.mT @ full, np.eye(n_bands))
    assert np.allclose(part, full[..., :count])


def test_directions_are_isotropic():
    matrices = sensing_matrices("uniform", 5, 2000, 3, np.zeros((0, 12)))
    assert np.allclose((matrices @ matrices.mT).mean(axis=0), np.eye(12) / 4, atol=0.02)


@given(seeds)
def test_learned_axes_lead_and_turning_keeps_the_subspace(seed):
    axes = np.random.default_rng(seed).integers(-99, 99, (5, 20)).astype(float)
    matrices = sensing_matrices("uniform", seed, 4, 9, axes[:2])
    assert np.allclose(matrices[:, :, 0], axes[0] / np.linalg.norm(axes[0]))
    turned = rotate_towards(matrices, 2, axes[2:])
    assert np.allclose(turned @ turned.mT, matrices @ matrices.mT)
    assert np.allclose(axes[2] @ turned[..., 3:], 0)


@given(st.integers(16, 300))
def test_neighbours_get_different_matrices(n_partitions):
    grid = pattern(7, 5, 5, n_partitions, row_shift(n_partitions))
    assert np.count_nonzero(grid[1:4, 1:4] == grid[2, 2]) == 1
    column = pattern(0, n_partitions, 1, n_partitions, row_shift(n_partitions))
    assert len(np.unique(column)) == n_partitions


@given(seeds, st.integers(1, 9), st.integers(1, 3000))
def test_multiply_uses_each_pixels_own_matrix(seed, n_partitions, n_pixels):
    random = np.random.default_rng(seed)
    vectors, matrices = (
        random.normal(size=(n_pixels, 300)),
        random.normal(size=(n_partitions, 300, 2)),
    )
    odds = random.dirichlet(np.full(n_partitions + 1, 0.3))
    assignment = random.choice(n_partitions + 1, n_pixels, p=odds).astype(np.int16) - 1
    expected = np.einsum("pn,pnk->pk", vectors, matrices[assignment])
    expected[assignment == UNSENSED] = 0
    assert np.allclose(multiply(vectors, assignment, matrices), expected)


@given(
    st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]), st.sampled_from(["f4", "f8"])
)
def test_integers_are_rounded_and_never_wrap(dtype, working):
    low, near, high = convert(np.array([-1e30, 2.6, 1e30], working), np.dtype(dtype)).tolist()
    assert (low, near) == (np.iinfo(dtype).min, 3)
    assert high > 0.999 * np.iinfo(dtype).max
