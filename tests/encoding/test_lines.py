import subprocess
import sys

import numpy as np
import pytest

import cppca


def encode_lines(cube, **options):
    encoder = cppca.StreamEncoder(*cube.shape[1:], cube.dtype, **options)
    return encoder, [*(encoder.push(line) for line in cube), encoder.finish()]


@pytest.fixture(scope="module")
def line(small):
    """Dark, then one scene, then another."""
    return np.concatenate(
        [np.zeros_like(small[:20]), small, small, small[..., ::-1], small[..., ::-1]]
    )


@pytest.mark.parametrize(
    "options",
    [{"bits_per_sample": 0.1}, {"bits_per_sample": 0.6, "subrate": 0.4}, {"bits_per_sample": 3}],
)
def test_the_budget_holds_at_every_line_and_is_used_well(line, snr, options):
    encoder, chunks = encode_lines(line, **options)
    lines_in = np.minimum(np.arange(1, len(chunks) + 1), len(line))
    budget = options["bits_per_sample"] * line[0].size / 8 * lines_in
    assert (np.cumsum([len(chunk) for chunk in chunks]) <= budget + encoder.allowance).all()
    assert len(b"".join(chunks)) > 0.85 * budget[-1]
    source = cppca.project(line, subrate=options["subrate"]) if "subrate" in options else line
    whole = cppca.decode(cppca.encode(source, bits_per_sample=options["bits_per_sample"]))
    assert snr(line, cppca.decode(b"".join(chunks))) > snr(line, whole) - 3


def test_bytes_come_out_after_the_stated_latency_however_lines_are_grouped(small, snr):
    encoder, chunks = encode_lines(small, subrate=0.4, step=4)
    assert encoder.latency == 16
    assert [i + 1 for i, chunk in enumerate(chunks[:-1]) if chunk] == [16, 32, 48, 64]
    other = cppca.StreamEncoder(90, 40, "int16", subrate=0.4, step=4)
    assert other.push(small[:5]) + other.push(small[5:]) + other.finish() == b"".join(chunks)
    unquantised = snr(small, cppca.reconstruct(cppca.project(small, subrate=0.4)))
    assert snr(small, cppca.decode(b"".join(chunks))) > unquantised - 0.25


@pytest.mark.parametrize("method", ["wiener", "classic", "adaptive"])
def test_a_stream_of_several_frames_survives_a_lost_start_and_end(line, snr, method):
    data = b"".join(encode_lines(line, subrate=0.5, step=10)[1])
    cube = cppca.DecodedCube(data[300:-3000], salvage=True, method=method)
    assert "ends early" in cube.damage
    assert len(cube) > 280
    assert snr(line[32 : len(cube)], cube[32:]) > (35 if method != "classic" else 10)


def test_no_data_and_a_prior_work_line_by_line(small, snr):
    cube = small.astype(np.float32)
    cube[:18], cube[40, 5, 5] = np.nan, np.nan
    data = b"".join(encode_lines(cube, subrate=0.3, step=5, prior=cppca.learn_prior(small))[1])
    assert np.array_equal(np.isnan(cppca.decode(data)), np.isnan(cube))
    assert snr(cube, cppca.decode(data)) > 38


def test_misuse_is_refused(small):
    for options in (
        {"max_error": -1},
        {"max_error": 1, "bits_per_sample": 1},
        {"latency": 0},
        {"subrate": 0.2},
        {"step": 1},
        {"bits_per_sample": 0},
        {"bits_per_sample": 1, "prior": "self"},
    ):
        with pytest.raises(cppca.InputError):
            cppca.StreamEncoder(90, 40, "int16", **options)
    encoder = cppca.StreamEncoder(90, 40, "int16", bits_per_sample=1)
    for misuse in (
        encoder.finish,
        lambda: encoder.push(small[0].T),
        lambda: encoder.push(small[0] / 2),
    ):
        with pytest.raises(cppca.InputError):
            misuse()
    encoder.push(small[0])
    encoder.finish()
    with pytest.raises(cppca.InputError, match="finished"):
        encoder.push(small[0])


def test_masks_that_outgrow_the_budget_are_an_error_not_an_overrun(small):
    cube = np.where(np.random.default_rng(0).random(small.shape) < 0.3, np.nan, small)
    with pytest.raises(cppca.TargetError, match="bits per sample"):
        encode_lines(cube, bits_per_sample=0.05)


@pytest.mark.parametrize("bits", [0.15, 0.4, 0.5, 1.5])
def test_a_budget_is_spent_on_a_scene_whose_noise_is_a_cliff(bits):
    cube = np.asarray(cppca.synthetic_scene(96, 100, 100))
    assert 8 * len(b"".join(encode_lines(cube, bits_per_sample=bits)[1])) > 0.9 * bits * cube.size


@pytest.mark.parametrize("latency", [1, 5, 40])
def test_the_latency_can_be_chosen(small, latency):
    encoder, chunks = encode_lines(small, max_error=2, latency=latency)
    assert encoder.latency == latency
    assert [i + 1 for i, chunk in enumerate(chunks[:-1]) if chunk] == [*range(latency, 73, latency)]
    assert np.abs(cppca.decode(b"".join(chunks)) - small).max() == 2
    assert len(b"".join(chunks)) < 1.35 * len(cppca.encode(small, max_error=2))


def test_after_an_error_the_stream_closes_with_what_was_coded(small):
    cube = small.astype(np.float32)
    cube[32:][np.random.default_rng(0).random(cube[32:].shape) < 0.3] = np.nan
    encoder = cppca.StreamEncoder(90, 40, "float32", bits_per_sample=0.1)
    with pytest.raises(cppca.TargetError):
        encoder.push(cube)
    assert len(cppca.decode(encoder.finish())) == encoder.n_lines == 32


def test_the_sensor_imports_only_numpy_and_the_entropy_coder():
    program = """
import sys
before = set(sys.modules)
import cppca, numpy
encoder = cppca.StreamEncoder(40, 10, "float64", bits_per_sample=1, subrate=0.5)
encoder.push(numpy.random.default_rng(0).random((40, 40, 10))), encoder.finish()
loaded = {name.split(".")[0] for name, module in sys.modules.items()
          if name not in before and getattr(module, "__file__", None)}
print(*sorted(name for name in loaded - sys.stdlib_module_names if name[0] != "_"))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert {"cppca", "numba", "numpy"} <= set(output.split())
    assert not {"click", "dask", "h5py", "matplotlib", "rasterio", "xarray"} & set(output.split())
