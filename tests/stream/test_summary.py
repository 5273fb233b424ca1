"""The origin and the overview, by our reader and by the one written from the format's page."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image

import cppca
from cppca.formats.arrays import as_cube
from cppca.stream.container.packets import OVERVIEW, find_packets
from cppca.stream.container.summary import pack_overview, unpack_overview
from cppca.stream.fields import deflated

from .second_reader.coded import Bytes
from .second_reader.container import Stream, read_overview


def test_the_second_reader_finds_the_origin(tmp_path, small):
    cppca.write(tmp_path / "é.bsq", cube := small[:4, :6, :5])
    with (tmp_path / "é.bsq").open("ab") as file:
        file.write(b"end")
    stream = Stream(cppca.encode(tmp_path / "é.bsq"))
    assert (stream.source, stream.left_out) == ("é.hdr/é.bsq", ["the 3 bytes after the samples"])
    assert stream.checksum == zlib.crc32(cube.astype("<i2").tobytes())


@pytest.mark.parametrize("options", [{}, {"max_error": 20}, {"bits_per_sample": 2}])
def test_a_large_stream_carries_a_small_likeness_of_its_picture(small, options):
    noise = np.random.default_rng(0).integers(0, 256, (432, 270, 40), np.int16)
    cube = as_cube(values := np.tile(small, (6, 3, 1)) + noise)
    values[:50, :70], cube.metadata = -1, cppca.Metadata(nodata=-1)
    data = cppca.encode(cube, jobs=2, **options)
    assert len(data) <= options.get("bits_per_sample", 16) * values.size / 8
    assert cppca.info(data)["source_checksum"] == f"crc32:{zlib.crc32(values):08x}"
    (overview,) = (p for p in find_packets(io.BytesIO(data), verify=True) if p.kind == OVERVIEW)
    assert overview.length <= 0.004 * len(data)
    stored, drawn = cppca.quicklook(data), cppca.quicklook(cube)
    drawn = drawn[:: (stride := len(drawn) // len(stored)), ::stride]
    assert np.array_equal(stored == 0, drawn == 0)
    assert np.corrcoef(stored.ravel(), drawn.ravel())[0, 1] > 0.85
    picture, blank = read_overview(Bytes(payload := overview.read(io.BytesIO(data))), payload)
    assert np.array_equal(np.where(blank[..., None], 0, picture.clip(1)), stored)
    assert options or data == cppca.encode(cube, jobs=1)


def test_an_overview_that_is_no_picture_or_outgrows_its_mask_is_refused():
    sound = pack_overview(np.full((16, 16, 3), 9, np.uint8), 1000)
    Image.new("RGB", (17, 16)).save(larger := io.BytesIO(), "JPEG")
    mask = deflated(bytes(32))
    for payload in (b"", sound[:-200], mask + b"JPEG", mask + larger.getvalue()):
        with pytest.raises(cppca.StreamError):
            unpack_overview(payload)
