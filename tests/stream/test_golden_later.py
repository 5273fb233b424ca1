"""Files of format versions 2 and 3, through public names and a reader written from the docs."""

from pathlib import Path

import numpy as np
import pytest
import xarray

import cppca
from cppca.stream.container.reader import StreamReader

from .second_reader.container import Stream

GOLDEN = Path(__file__).parents[1] / "golden"


def arrays(file):
    """Those of each version's folder, by names such as "2/lossless"."""
    found = {}
    for version in "23":
        with np.load(GOLDEN / version / file) as archive:
            found |= {f"{version}/{name}": archive[name] for name in archive}
    return found


ORIGINALS, DECODED = arrays("originals.npz"), arrays("decoded.npz")
every_stream = pytest.mark.parametrize("name", DECODED)


def assert_like_pinned(name, samples, mode):
    pinned, original = DECODED[name], ORIGINALS[name]
    assert (samples.shape, samples.dtype) == (pinned.shape, pinned.dtype)
    if mode in ("lossless", "bounded"):
        assert samples.tobytes() == pinned.tobytes()
        return
    ordinary = np.abs(original) < 9999
    assert np.array_equal(samples[~ordinary], pinned[~ordinary], equal_nan=True)
    drift, error = (
        np.std(x[ordinary] - pinned[ordinary].astype(float)) for x in (samples, original)
    )
    # With fewer measurements than bands the samples are estimates, which a release may improve.
    assert drift <= error * (0.05 if mode == "transform" else 0.25)


@every_stream
def test_a_stream_decodes_to_the_samples_that_its_release_gave(name):
    facts = cppca.info(GOLDEN / f"{name}.cppca", verify=True)
    assert facts["format_version"] == int(name[0])
    assert_like_pinned(name, cppca.decode(GOLDEN / f"{name}.cppca"), facts["mode"])
    assert facts["mode"] != "lossless" or DECODED[name].tobytes() == ORIGINALS[name].tobytes()


def test_metadata_companions_and_priors_open_whole():
    cube = cppca.read(GOLDEN / "2/lossless.cppca")
    assert (cube.metadata.crs, cube.metadata.tags) == ("EPSG:32633", {"note": "généré"})
    assert cube.metadata.wavelengths == tuple(range(400, 2201, 200))
    assert np.array_equal(cube.companions["latitude"].values[:], ORIGINALS["2/latitude"])
    prior = cppca.load_prior(GOLDEN / "2/site.prior")
    assert np.array_equal(prior.axes, ORIGINALS["2/prior_axes"])
    assert np.array_equal(prior.variances, ORIGINALS["2/prior_variances"])


def test_a_product_keeps_its_origin_its_overview_and_its_names(tmp_path):
    path, original = GOLDEN / "3/product.cppca", ORIGINALS["3/product"]
    assert cppca.info(path)["source"] == "product.nc"
    overview = StreamReader(path).overview()
    assert np.array_equal(overview[..., 0] == 0, original[..., 0] == -9999)
    cppca.decode_file(path, tmp_path / "copy.nc")
    with xarray.open_dataset(tmp_path / "copy.nc", engine="h5netcdf", decode_cf=False) as copy:
        assert copy.radiance.dims == ("line", "channel", "sample")
        assert np.array_equal(copy.radiance, original.transpose(0, 2, 1))


@every_stream
def test_the_format_page_is_enough_to_read_it(name):
    path = GOLDEN / f"{name}.cppca"
    second, reader = Stream(path.read_bytes()), StreamReader(path)
    assert (
        second.figures[0] == reader.quality.snr if reader.quality else np.isnan(second.figures[0])
    )
    assert list(second.companions) == list(reader.companions)
    for key, values in second.companions.items():
        assert np.array_equal(values, reader.companions[key].values[:])
    if reader.mode != "compressive":
        assert_like_pinned(
            name, second.samples[:, 0] if second.setup.flat else second.samples, reader.mode
        )
        return
    for index, rows in enumerate(reader.spans):
        strip = reader.strip(index)
        matrices = strip.projection.matrices[strip.assignment][..., : strip.values.shape[2]]
        values = np.einsum("rcnk,rck->rcn", matrices, strip.values)
        assert second.values[rows] == pytest.approx(values, abs=0.05)


def test_the_format_page_describes_the_index():
    cube = np.random.default_rng(0).integers(0, 256, (1100, 128, 8), np.uint8)
    data = cppca.encode(cube)
    assert b"CPPCA\x03I" in data
    assert np.array_equal(Stream(data).samples, cube)
