import io
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import cppca
from cppca.encoding.lines import lossy, setups
from cppca.stream.container.packets import TILE, find_packets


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
        {"step": 0},
        {"step": 1, "bits_per_sample": 1},
        {"step": 1, "max_error": 1},
        {"model": (model := cppca.fit(small))},
        {"model": model, "max_error": 1},
        {"model": model, "step": 1, "subrate": 0.5, "prior": "self"},
        {"model": cppca.fit(small[..., :30]), "step": 1},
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


@pytest.fixture(scope="module")
def grounds(small):
    """64 lines of each kind of ground, with photon noise."""
    land = small[:64, :64] - small.min(axis=(0, 1)).astype(float)
    swell = np.outer(np.sin(np.arange(64) / 9), np.cos(np.arange(64) / 13))[..., None]
    light = {
        "land": land,
        "sea": np.linspace(300, 10, 40) * (1 + 0.02 * swell),
        "cloud": (land.max(axis=(0, 1)) + 700) * (1 + 0.2 * swell),
    }
    noise = np.random.default_rng(0).standard_normal(land.shape)
    return {
        k: np.rint(v + 100 + np.sqrt(v / 10 + 4) * noise).astype("u2") for k, v in light.items()
    }


@pytest.mark.parametrize(
    "options", [{}, {"max_error": 2}, {"step": 8}, {"subrate": 0.4, "step": 4}]
)
@pytest.mark.parametrize("early", [0, 5])
def test_a_new_kind_of_ground_is_learned_within_two_strips(grounds, options, early):
    order = ["land", "land", "cloud", "sea", "land", "sea", "cloud", "land"]
    cube = np.concatenate([grounds[name] for name in order])[early:]
    sizes = np.array([len(chunk) for chunk in encode_lines(cube, **options)[1]])
    for stop in range(192, len(cube) + 17, 64):
        alone = encode_lines(cube[stop - 64 : stop - 16], **options)[1]
        assert sizes[stop - 48 : stop - 16].sum() < 1.05 * len(b"".join(alone[16:48])), stop


@pytest.fixture
def designs(monkeypatch):
    """The calls of the functions that learn on board."""
    calls = Mock(
        design_predictor=Mock(wraps=setups.design_predictor),
        fit_gaussian=Mock(wraps=lossy.fit_gaussian),
    )
    for owner, name in (setups, "design_predictor"), (lossy, "fit_gaussian"):
        monkeypatch.setattr(owner, name, getattr(calls, name))
    return calls.mock_calls


def test_a_change_is_noticed_even_if_it_costs_what_was_promised():
    """Noise, and then a steady pattern under a third of it, which the first setup cannot use."""
    random = np.random.default_rng(0)
    noise, pattern = random.standard_normal((2, 400, 64, 24))
    cube = np.where(np.arange(400)[:, None, None] < 320, 20 * noise, 6 * noise)
    cube[320:] += 19 * pattern[320:, :, :1]
    sizes = [len(chunk) for chunk in encode_lines(np.rint(cube).astype("i2"))[1]]
    assert sum(sizes[336:400]) < 0.8 * sum(sizes[256:320])


@pytest.mark.parametrize("options", [{}, {"subrate": 0.3, "step": 8}])
def test_a_steady_scene_is_seldom_learned(grounds, designs, options):
    encode_lines(np.tile(grounds["land"][:32], (32, 2, 1)), **options)
    assert 2 <= len(designs) <= 8


def test_a_step_alone_gives_a_steady_error(grounds):
    cube = np.concatenate(list(grounds.values()))
    encoder, chunks = encode_lines(cube, step=6)
    errors = np.square(cppca.decode(b"".join(chunks)) - cube.astype(float)).reshape(12, -1)
    assert encoder.sensor.n_measurements == 40
    assert np.sqrt(errors.mean(axis=1)) == pytest.approx(0.3 * 6, rel=0.15)


@pytest.mark.parametrize("subrate", [None, 0.4])
def test_a_model_spares_the_fit_and_a_wrong_one_costs_only_bytes(small, snr, designs, subrate):
    def tried(model):
        data = b"".join(encode_lines(small, subrate=subrate, step=8, model=model)[1])
        return len(data), snr(small, cppca.decode(data))

    size, quality = tried(None)
    designs.clear()
    right = tried(cppca.fit(small))
    assert right[0] < 1.05 * size
    assert right[1] > quality - 0.1
    for other in small[..., ::-1], small / 1e4, small * 1e6:
        wrong = tried(cppca.fit(other))
        assert wrong[0] > right[0]
        assert wrong[1] > quality - 0.2
    assert not designs


def test_a_model_keeps_a_budget_with_weights_and_flagged_bands(line, small, snr):
    metadata = cppca.Metadata(good_bands=(False, *[True] * 39))
    options = {"bits_per_sample": 1, "weights": np.linspace(1, 2, 40), "metadata": metadata}
    encoder, chunks = encode_lines(line[:164], model=cppca.fit(small), **options)
    assert len(b"".join(chunks)) <= line[:164].size / 8 + encoder.allowance
    learned = cppca.decode(b"".join(encode_lines(line[:164], **options)[1]))
    assert snr(line[:164], cppca.decode(b"".join(chunks))) > snr(line[:164], learned) - 0.5


def sense(cube, sensor, matrices):
    return np.einsum("rcb,rcbk->rck", cube, matrices[sensor.assignment(0, *cube.shape[:2])])


def from_sensor(sensor, values, **options):
    encoder = cppca.StreamEncoder.from_sensor(sensor, values.shape[1], **options)
    return b"".join(encoder.push(line) for line in values) + encoder.finish()


@pytest.mark.parametrize(("design", "bits"), [("smooth", 16), ("uniform", 6), ("sums", 16)])
def test_a_sensors_own_values_go_in_as_floats_or_as_sums(small, snr, tmp_path, design, bits):
    sensor, path = cppca.make_sensor(40, subrate=0.3, design=design), tmp_path / "sensor.npz"
    cppca.export_sensor(sensor, path, bits=bits)
    with np.load(path) as arrays:
        sums = sense(small, sensor, arrays["fixed_matrices"].astype(np.int64))
        cases = [(path, sums), (path, sums / arrays["fixed_scale"])]
    cases.append((path, sense(small, sensor, sensor.matrices)))
    cases += [(sensor, sums)] if bits == 16 else []
    usual = b"".join(encode_lines(small, subrate=0.3, step=8, design=design)[1])
    for given, values in cases:
        data = from_sensor(given, values, step=8)
        assert snr(small, cppca.decode(data)) > snr(small, cppca.decode(usual)) - 0.5
        assert bits < 16 or len(data) < 1.03 * len(usual)


@pytest.mark.parametrize("options", [{"step": 8}, {"bits_per_sample": 1, "packet_bytes": 700}])
def test_a_sensors_lost_values_cost_only_pixels_that_have_no_others(small, snr, options):
    weights, prior = np.linspace(1, 2, 40), cppca.learn_prior(small)
    sensor = cppca.make_sensor(40, subrate=0.3, weights=weights, prior=prior)
    values = np.ma.masked_array(sense(small, sensor, sensor.matrices))
    values[:16], values[20, 30, -1], values[50, 7, -2] = np.nan, np.inf, np.ma.masked
    decoded = cppca.decode(from_sensor(sensor, values, model=cppca.fit(small), **options))
    lost = np.isnan(decoded).all(axis=2)
    assert not lost[16:].any()
    assert snr(small[[20, 50], [30, 7]], decoded[[20, 50], [30, 7]]) > 35
    assert lost[:16].all()
    assert snr(small[~lost], decoded[~lost]) > 38


def test_a_cameras_own_masks_take_integers_as_they_are(small, snr, tmp_path):
    masks = np.random.default_rng(0).integers(0, 2, (30, 40, 14))
    sensor = cppca.Measurements(np.zeros((1, 14)), masks).sensor
    values = sense(small, sensor, masks)
    np.savez(tmp_path / "masks.npz", matrices=masks)
    data = from_sensor(tmp_path / "masks.npz", values, step=2)
    assert data == from_sensor(sensor, values, step=2)
    unquantised = cppca.reconstruct(cppca.Measurements(values, masks))
    assert snr(small, cppca.decode(data)) > snr(small, unquantised) - 0.2


def test_misuse_of_a_sensor_is_refused(tmp_path):
    sensor, start = cppca.make_sensor(40, subrate=0.3), cppca.StreamEncoder.from_sensor
    np.savez(tmp_path / "other.npz", cube=np.zeros(3))
    flags = cppca.Metadata(good_bands=(False, *[True] * 39))
    for message, misuse in {
        "step or bits_per_sample": lambda: start(sensor, 9),
        "make_sensor": lambda: start(sensor.matrices, 9, step=1),
        "cppca export": lambda: start(tmp_path / "other.npz", 9, step=1),
        "flagged": lambda: start(sensor, 9, step=1, metadata=flags),
        r"\(9, 12\)": lambda: start(sensor, 9, step=1).push(np.zeros((9, 40))),
        "wider sums": lambda: start(sensor, 9, step=1).push(np.zeros((9, 12), "i2")),
    }.items():
        with pytest.raises(cppca.CPPCAError, match=message):
            misuse()


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize(
    "options",
    [{}, {"max_error": 4}, {"bits_per_sample": 2}, {"step": 2}, {"subrate": 0.2, "step": 2}],
)
def test_packets_of_1024_bytes_hold_224_bands_in_every_mode(snr, dtype, options):
    cube = np.asarray(cppca.synthetic_scene(6, 20, 224)).clip(0).astype(dtype)
    if dtype == "f4":
        cube += np.random.default_rng(0).random(cube.shape, "f4")
        cube[:, :3] = cube[0, 0]
    options = options | {"metadata": cppca.Metadata(good_bands=tuple(np.arange(224) % 5 > 0))}
    data = b"".join(encode_lines(cube, packet_bytes=1024, **options)[1])
    assert max(p.stop - p.start for p in find_packets(io.BytesIO(data), verify=True)) <= 1024
    whole = cppca.decode(b"".join(encode_lines(cube, **options)[1]))
    assert snr(cube, cppca.decode(data)) >= snr(cube, whole) - (
        6 if "bits_per_sample" in options else 1
    )


@pytest.fixture(scope="module")
def raw():
    """The light, the counts that a detector makes of it, and its tables."""
    random, light = np.random.default_rng(0), np.asarray(cppca.synthetic_scene(320, 64, 48, seed=3))
    gain, dark = random.normal(1, 0.03, (64, 48)), random.normal(1000, 50, (64, 48))
    return light, np.rint(light * gain + dark).astype("u2"), {"dark": dark, "gain": gain}


def coded(cube, **options):
    """The bits per sample, and the errors."""
    data = b"".join(encode_lines(cube, **options)[1])
    return 8 * len(data) / cube.size, cppca.decode(data) - cube.astype(float)


@pytest.mark.parametrize("options", [{}, {"max_error": 6, "latency": 3}, {"step": 12}])
@pytest.mark.parametrize("given", [False, True])
def test_counts_cost_little_more_than_the_light(raw, options, given):
    light, counts, tables = raw
    counts = counts.copy()
    counts[:, 5, 7], counts[:, 40, 30] = 0, 16383  # A dead element, and a hot one.
    bits, errors = coded(counts, **options, **(tables if given else {}))
    least, usual = coded(light, **options)
    assert bits < least + (0.6 if given else 1)
    assert np.std(errors) <= 1.1 * np.std(usual)
    assert "step" in options or np.abs(errors).max() == options.get("max_error", 0)


@pytest.mark.parametrize("with_model", [False, True])
def test_given_tables_win_back_the_recovery_even_after_a_dark_start(raw, with_model):
    light, counts, tables = (
        np.pad(a, ((16, 0), (0, 0), (0, 0))) if i < 2 else a for i, a in enumerate(raw)
    )
    options = {"subrate": 0.25, "step": 4, "model": cppca.fit(raw[0]) if with_model else None}
    errors = coded(counts, **options, **tables)[1]
    assert np.var(errors) < 1.25 * np.var(coded(light, **options)[1])


@pytest.mark.parametrize("given", [False, True])
def test_tables_keep_within_a_budget_and_pay_for_themselves(raw, monkeypatch, given):
    _, counts, tables = raw
    counts, options = np.concatenate([counts, counts[::-1]]), {"bits_per_sample": 1}
    encoder, chunks = encode_lines(counts, **options, **(tables if given else {}))
    budget = np.minimum(np.arange(1, len(chunks) + 1), len(counts)) * counts[0].size / 8
    assert (np.cumsum([len(chunk) for chunk in chunks]) <= budget + encoder.allowance).all()
    monkeypatch.setattr(setups, "pattern_evidence", lambda _: -1)
    errors = cppca.decode(b"".join(chunks)) - counts.astype(float)
    assert np.var(errors) < 0.8 * np.var(coded(counts, **options)[1])


def test_tables_lose_no_more_pixels_than_the_lost_packets_held(raw):
    _, counts, _ = raw
    data = b"".join(encode_lines(counts, max_error=6, packet_bytes=1024)[1])
    packets = [p for i, p in enumerate(find_packets(io.BytesIO(data), verify=True)) if i % 50 != 7]
    received = b"".join(data[p.start : p.stop] for p in packets[20:-20])
    n_sent = sum(p.n_rows * p.n_columns for p in packets[20:-20] if p.kind == TILE)
    cube = cppca.DecodedCube(received, salvage=True)
    assert len(cube) * 64 - cube.lost_pixels > 0.97 * n_sent


def test_junk_bands_do_not_take_a_budget(small):
    cube = small.copy()
    cube[..., 10:14] = np.random.default_rng(0).normal(0, 3000, (*small.shape[:2], 4))
    clean, spoiled = (
        np.delete(coded(c, bits_per_sample=1)[1], np.s_[10:14], 2) for c in (small, cube)
    )
    assert np.std(spoiled) < 1.3 * np.std(clean)


def test_a_striped_stretch_of_scene_is_not_taken_for_the_detectors_pattern(raw, monkeypatch):
    cube = raw[0].copy()
    cube[96:112] += np.random.default_rng(0).integers(-30, 30, cube.shape[1:], cube.dtype) // 2
    usual = encode_lines(cube, max_error=8)[1]
    monkeypatch.setattr(setups, "pattern_evidence", lambda _: -1)
    assert usual == encode_lines(cube, max_error=8)[1]
