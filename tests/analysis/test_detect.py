import io
import tracemalloc

import numpy as np
import pytest

import cppca
from cppca import SceneModel, detect, detect_file
from cppca.cube.companions import VALIDITY, Companion
from cppca.cube.cube import Cube
from cppca.formats.arrays import as_cube

PLUME = np.s_[30:36, 40:46]


def textbook(cube, target=None):
    """The matched filter or RX on a whole cube, and the strength of the target in deviations."""
    pixels = cube.reshape(-1, cube.shape[2]).astype(float)
    pixels -= pixels.mean(axis=0)
    precision = np.linalg.pinv(pixels.T @ pixels / len(pixels), rtol=1e-12, hermitian=True)
    if target is None:
        return np.vecdot(pixels @ precision, pixels).reshape(cube.shape[:2]), None
    strength = np.sqrt(target @ precision @ target)
    return (pixels @ precision @ target).reshape(cube.shape[:2]) / strength, strength


def with_plume(cube, strength=6, width=1.5):
    dip = -np.exp(-0.5 * ((np.arange(cube.shape[2]) - 0.9 * cube.shape[2]) / width) ** 2)
    dip *= strength / textbook(cube, dip)[1]
    planted = cube.astype(np.int32)
    planted[PLUME] += np.rint(dip).astype(np.int32)
    return planted, dip


def split(scores):
    inside = np.zeros(scores.shape, bool)
    inside[PLUME] = True
    return scores[inside], scores[~inside & np.isfinite(scores)]


def contrast(scores):
    plume, background = split(scores)
    return (plume.mean() - background.mean()) / background.std()


def described(values, **metadata):
    cube = as_cube(values)
    cube.metadata = cppca.Metadata(**metadata).checked_for(cube.shape[2], cube.dtype)
    return cube


@pytest.fixture(scope="module")
def planted(small):
    return with_plume(small, width=0.7)


def test_a_plain_cube_gets_the_textbook_scores(planted):
    cube, dip = planted
    assert detect(cube, dip) == pytest.approx(textbook(cube, dip)[0], abs=0.01)
    assert detect(cube) == pytest.approx(textbook(cube)[0], rel=0.01)
    assert detect(cube.reshape(-1, 40), dip * 1e-20) == pytest.approx(
        detect(cube, dip).ravel(), abs=0.01
    )
    material = cube.mean(axis=(0, 1)) + dip
    assert detect(cube, material, subtract_mean=True) == pytest.approx(detect(cube, dip), abs=0.02)


@pytest.mark.parametrize(
    "options", [{}, {"design": "smooth"}, {"design": "sums"}, {"weights": "equal"}]
)
def test_measurements_give_calibrated_scores(planted, options):
    cube, dip = planted
    measurements = cppca.project(cube, subrate=0.4, **options)
    scores = detect(measurements, target=dip)
    assert scores.std() == pytest.approx(1, abs=0.1)
    assert contrast(scores) > 2
    assert detect(measurements).mean() == pytest.approx(16, rel=0.1)
    assert np.array_equal(scores, detect(measurements, dip, jobs=1))


def test_noisy_pixels_raise_fewer_false_alarms_unless_the_textbook_is_asked_for(planted):
    cube, dip = planted
    cube = cube.copy()
    cube[:6] += np.random.default_rng(0).integers(-30, 31, cube[:6].shape)
    measurements = cppca.project(cube, subrate=0.5)
    scaled, plain = detect(measurements, dip), detect(measurements, dip, pixel_noise=False)
    assert plain[:6].std() > 1.7 * plain[6:30].std()
    assert scaled[:6].std() < 1.5 * scaled[6:30].std()
    assert np.sum(np.abs(scaled[:6]) > 3) < np.sum(np.abs(plain[:6]) > 3) / 3


def test_a_kept_model_is_the_background_of_a_few_spectra(planted, caplog):
    cube, dip = planted
    pixels = cube.reshape(-1, 40)
    model = SceneModel(pixels.mean(axis=0), np.cov(pixels.T))
    scores = detect(cube[30, 36:44], dip, model=model)
    assert scores == pytest.approx(detect(cube, dip)[30, 36:44], abs=0.01)
    assert not caplog.text
    detect(cube[30, 36:44], dip)
    assert "too few pixels" in caplog.text


def test_a_mask_that_cannot_see_the_target_scores_zero(small):
    masks = np.random.default_rng(0).integers(0, 2, (20, 30, 40, 3))
    values = np.einsum("rcb,rcbk->rck", small[:20, :30], masks)
    scores = detect(cppca.Measurements(values, masks), np.arange(40) == 7)
    blind = ~masks[:, :, 7].any(axis=2)
    assert np.isfinite(scores).all()
    assert np.abs(scores[blind]).max() == 0 < np.abs(scores[~blind]).min()


def test_constant_flagged_empty_and_repeated_bands_change_nothing(planted):
    cube, dip = planted
    noise = np.random.default_rng(0).normal(0, 3000, cube.shape[:2])
    extra = [np.full_like(noise, 7), noise, np.full_like(noise, np.nan), cube[..., 5]]
    wider = described(np.dstack([cube, *extra]), good_bands=[band != 41 for band in range(44)])
    target = np.r_[dip, 500, 500, np.nan, 1]
    assert detect(wider, target) == pytest.approx(detect(cube, dip), abs=0.2)
    assert detect(wider) == pytest.approx(detect(cube), rel=0.01)
    assert contrast(detect(cppca.project(wider, subrate=0.5), target)) > 2.5
    with pytest.raises(cppca.InputError, match="any band where the target is not 0"):
        detect(wider, np.arange(44) == 41)


@pytest.mark.parametrize("subrate", [None, 0.5])
def test_no_data_is_nan_and_missing_samples_raise_no_alarm(planted, subrate):
    values, dip = planted[0].copy(), planted[1]
    void = np.zeros(values.shape[:2], bool)
    void[:, :4] = void[50, 50] = void[60:62, 20:30] = True
    values[:, :4], values[50, 50], values[:, 70, 12], values[5:9, 9, 34:38] = 0, -9999, -9999, -9999
    mask = np.ones(values.shape, np.uint8)
    mask[60:62, 20:30] = mask[3, 33, 36] = 0
    values[3, 33, 36] = -20000
    cube = described(values, nodata=-9999)
    cube.companions = {"mask": Companion(mask, ("rows", "cols", "bands"), {VALIDITY: "mask"})}
    source = cube if subrate is None else cppca.encode(cube, subrate=subrate)
    scores, oddness = detect(source, dip), detect(source)
    assert np.array_equal(np.isnan(scores), void)
    assert np.array_equal(np.isnan(oddness), void)
    assert np.median(oddness[:, 70]) < 1.1 * np.nanmedian(oddness)
    assert np.abs(scores[5:9, 9]).max() < 4 > abs(scores[3, 33])


@pytest.mark.parametrize("mode", ["cube", "measurements", "stream"])
def test_targets_that_the_sensor_set_aside_still_score_high(small, mode):
    cube, spike = small.astype(np.float32), 1e6 * (np.arange(40) == 20)
    cube[10, 10] += spike
    cube[60, 60] = spike * 1e14 + 1e19
    cube[40:48, 30:38] = cube[0, 0] + spike / 2000  # Pasted, so it looks like fill.
    source = {
        "cube": lambda: cube,
        "measurements": lambda: cppca.project(cube, subrate=0.4, weights=np.linspace(1, 2, 40)),
        "stream": lambda: cppca.encode(cube, snr=40),
    }[mode]()
    for scores in (detect(source, spike), detect(source)):
        assert set(np.argsort(scores.ravel())[-2:]) == {10 * 90 + 10, 60 * 90 + 60}
        assert scores[40:48, 30:38].min() > np.quantile(scores[12:40], 0.999)


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"max_error": "noise"}, 4),
        ({"max_error": 20}, 3),
        ({"snr": 48, "weights": "equal"}, 4),
        ({"subrate": 0.5, "design": "smooth"}, 2.5),
    ],
)
def test_streams_of_every_mode_keep_the_plume(planted, options, least):
    cube, dip = planted
    assert contrast(detect(io.BytesIO(cppca.encode(cube, **options)), dip)) > least


@pytest.mark.parametrize("options", [{"subrate": 0.4}, {"snr": 45}])
def test_raw_counts_are_scored_as_light_with_what_was_set_aside(small, options):
    random = np.random.default_rng(0)
    gain, dark = random.normal(1, 0.03, (90, 40)), random.normal(500, 50, (90, 40))
    counts = np.ma.masked_array(np.rint(small * gain + dark).astype(np.int32), mask=False)
    counts[10, 10, 20], counts[30, 30, 5] = 10**6, np.ma.masked
    scores = detect(cppca.encode(counts, dark=dark, gain=gain, **options))
    assert scores.argmax() == 10 * 90 + 10
    assert scores[30, 30] < 3 * np.median(scores)


def test_a_lossless_stream_scores_as_its_cube_also_among_others(planted, small):
    cube, dip = planted
    passes = cppca.encode(small) + cppca.encode(cube)
    assert detect(passes, dip, stream=1) == pytest.approx(detect(cube, dip), abs=1e-3)


def test_a_steered_stream_with_a_lost_packet_is_scored(planted):
    cube, dip = planted
    encoder = cppca.StreamEncoder(
        90, 40, cube.dtype, subrate=0.5, step=2, prior="self", packet_bytes=4096
    )
    data = b"".join([*map(encoder.push, cube), encoder.finish()])
    assert len(set(cppca.DecodedCube(data).source.sensor_numbers)) > 1
    data = data[:-9000] + bytes(100) + data[-8900:]
    scores = detect(data, dip, salvage=True)
    assert np.isnan(scores).sum() == cppca.DecodedCube(data, salvage=True).lost_pixels > 0
    assert contrast(scores) > 2.5


def test_a_salvaged_stream_is_scored_where_it_is_intact(planted, caplog):
    cube, dip = planted
    data = cppca.encode(cube, snr=48)
    cut = data[: len(data) * 7 // 8]
    with pytest.raises(cppca.StreamError, match="salvage"):
        detect(cut, dip)
    scores = detect(cut, dip, salvage=True)
    assert np.isfinite(scores[:40]).all()
    assert np.isnan(scores[-1]).all()
    assert contrast(scores) > 4
    assert "damaged" in caplog.text


def test_the_map_keeps_its_place_and_an_opened_stream_is_not_decoded(planted, tmp_path):
    cube, dip = planted
    place = {"transform": (500000.0, 30.0, 0.0, 4000000.0, 0.0, -30.0), "crs": "EPSG:32611"}
    cppca.write(tmp_path / "scene.tif", described(cube, **place))
    stream = tmp_path / "scene.cppca"
    cppca.encode_file(tmp_path / "scene.tif", stream, snr=45)
    found = detect_file(stream, tmp_path / "map.tif", dip)
    written, original = cppca.read(tmp_path / "map.tif"), cppca.read(tmp_path / "scene.tif")
    scores = detect(cppca.read(stream), dip)
    assert np.array_equal(np.asarray(written)[..., 0], scores)
    assert written.metadata.transform == original.metadata.transform
    assert written.metadata.crs == original.metadata.crs
    assert np.isnan(written.metadata.nodata)
    assert (found.n_scored, found.highest) == (scores.size, scores.max())
    assert scores[found.highest_pixel] == found.highest


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (np.ones(39), "39 values and the source 40 bands"),
        (np.ones((2, 20)), "one spectrum"),
        (np.zeros(40), "0 or NaN in every band"),
        (np.where(np.arange(40) == 7, np.nan, 1), "band 7"),
        ("methane", "real numbers"),
    ],
)
def test_a_bad_target_is_refused_and_leaves_no_file(small, tmp_path, target, message):
    with pytest.raises(cppca.InputError, match=message):
        detect_file(small, tmp_path / "map.hdr", target)
    assert not list(tmp_path.iterdir())


def test_memory_does_not_grow_with_the_cube(tmp_path):
    class Noise(Cube):
        def read_rows(self, start, stop):
            return np.random.default_rng(start).random((stop - start, *self.shape[1:]), np.float32)

    def peak(n_rows):
        tracemalloc.start()
        detect_file(Noise((n_rows, 1000, 16), np.float32), tmp_path / f"{n_rows}.npy", jobs=1)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(3200) < 1.1 * peak(1200)


def test_a_plume_in_a_real_scene_is_found_where_decoding_first_loses_it(scene):
    cube, dip = with_plume(scene("jasper_ridge"))
    plume, background = split(detect(cppca.encode(cube, snr=40), dip))
    assert (plume > np.quantile(background, 0.999)).mean() > 0.7
    for subrate in (0.2, 0.4):
        measurements = cppca.project(cube, subrate=subrate)
        decoded = textbook(cppca.reconstruct(measurements), dip)[0]
        assert contrast(detect(measurements, dip)) > 1.2 * contrast(decoded)
