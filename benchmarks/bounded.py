"""Lossless and error-bounded coding: sizes beside CCSDS 123, and speed beside JPEG-LS and SZ3."""

from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
from common import LARGE_SCENE, RATE_SCENES, full_scene, raw_passes, reference, scene, table, timed

import cppca

BOUNDS = (0, 1, 2, 4, 8, 16, 32, 64)
RAW_BOUNDS = (0, 2, 8, 32)
PEERS = {"ccsds123": "CCSDS 123, tuned", "jpegls": "JPEG-LS", "sz3": "SZ3"}


def geometric_mean(values, axis=None):
    return np.exp(np.mean(np.log(values), axis=axis))


def bits(cube, max_error):
    data = cppca.encode(cube, max_error=max_error)
    assert np.abs(cppca.decode(data) - cube.astype(float)).max() <= max_error
    return 8 * len(data) / cube.size


def sizes():
    ours = np.array([[bits(scene(name), bound) for bound in BOUNDS] for name in RATE_SCENES])
    known = {
        (row["codec"], row["scene"], int(row["max_error"])): float(row["bits_per_sample"])
        for row in reference("bounded")
    }
    rates = {
        codec: np.array([[known[codec, name, bound] for bound in BOUNDS] for name in RATE_SCENES])
        for codec in PEERS
    }
    header = [*map(str, BOUNDS)]
    means = [
        [label, *(f"{rate:.2f}" for rate in geometric_mean(values, axis=0))]
        for label, values in [("cppca", ours), *((PEERS[codec], rates[codec]) for codec in PEERS)]
    ]
    leads = rates["ccsds123"] / ours
    rows = [
        *zip(RATE_SCENES, leads, strict=True),
        ("Geometric mean", geometric_mean(leads, axis=0)),
    ]
    return table(["`max_error`", *header], means), table(
        ["`max_error`", *header, "All"],
        [[name, *(f"{lead:.3f}" for lead in (*row, geometric_mean(row)))] for name, row in rows],
    )


def line_by_line(cube, **options):
    encoder = cppca.StreamEncoder(*cube.shape[1:], cube.dtype, **options)
    return encoder.push(cube) + encoder.finish()


def raw_counts():
    known, rows = reference("raw"), []
    for name, (cube, counts, _) in raw_passes().items():
        theirs = np.array([float(row["bits_per_sample"]) for row in known if row["scene"] == name])
        rows.append([f"`{name}`", "CCSDS 123", *(f"{rate:.2f}" for rate in theirs), ""])
        for label, code, samples in (
            ("`encode`", cppca.encode, counts),
            ("Line by line", line_by_line, counts),
            ("`encode`, the calibrated scene", cppca.encode, cube),
        ):
            ours = np.array([8 * len(code(samples, max_error=e)) / cube.size for e in RAW_BOUNDS])
            lead = f"{geometric_mean(theirs / ours):.2f}×" if samples is counts else ""
            rows.append(["", label, *(f"{rate:.2f}" for rate in ours), lead])
    return table(["Pass", "`max_error`", *map(str, RAW_BOUNDS), "Smaller by"], rows)


def contrast(cube, target, implanted):
    """How far a matched filter puts the implanted pixels from the rest, in standard deviations."""
    spectra = cube.reshape(-1, cube.shape[2]).astype(float)
    scores = spectra @ np.linalg.solve(np.cov(spectra[~implanted].T), target)
    return (scores[implanted].mean() - scores[~implanted].mean()) / scores[~implanted].std()


def within_noise(name):
    cube, random = scene(name), np.random.default_rng(0)
    spectra, n_bands = cube.reshape(-1, cube.shape[2]).astype(float), cube.shape[2]
    data = cppca.encode(cube, max_error="noise")

    # A line three or four bands wide, in one pixel of a hundred, six standard deviations strong.
    target = np.exp(-0.5 * ((np.arange(n_bands) - 0.6 * n_bands) / 1.5) ** 2)
    target *= 6 / np.sqrt(target @ np.linalg.solve(np.cov(spectra.T), target))
    implanted = random.random(len(spectra)) < 0.01
    marked = np.rint(spectra + np.outer(implanted, target)).astype(cube.dtype).reshape(cube.shape)
    decoded = cppca.decode(cppca.encode(marked, max_error="noise"))
    kept = contrast(decoded, target, implanted) / contrast(marked, target, implanted)

    # The first quarter of the rows three times as bright, and three times as noisy.
    cloudy, clear = cube.copy(), slice(len(cube) // 4, None)
    cloudy[: clear.start] *= 3
    before, after = (
        np.std(cppca.decode(stream)[clear] - cube[clear].astype(float))
        for stream in (data, cppca.encode(cloudy, max_error="noise"))
    )
    return [name, f"{8 * len(data) / cube.size:.2f}", f"{kept:.0%}", f"{after / before - 1:+.0%}"]


def in_parts(function, parts, jobs):
    """The peers use one thread, so each of theirs gets a part of the cube."""
    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(function, parts))


def race(cube, max_error, jobs):
    """Our seconds to encode and to decode and our size, and then the peer's."""
    parts = np.array_split(cube, jobs)
    if max_error:
        parts = [np.ascontiguousarray(part.transpose(2, 0, 1), np.float32) for part in parts]

        def encode(part):
            return imagecodecs.sz3_encode(part, mode="abs", abs=max_error + 0.499)

        def decode(data):
            return imagecodecs.sz3_decode(data, parts[0].shape, np.float32)

    else:
        lines = [part.transpose(0, 2, 1).reshape(-1, cube.shape[1]) for part in parts]
        parts = [(image - cube.min()).astype(np.uint16) for image in lines]
        encode, decode = imagecodecs.jpegls_encode, imagecodecs.jpegls_decode

    encoding, data = timed(lambda: cppca.encode(cube, max_error=max_error, jobs=jobs))
    ours = encoding, timed(lambda: cppca.decode(data, jobs=jobs))[0], len(data)
    encoding, coded = timed(lambda: in_parts(encode, parts, jobs))
    return ours, (encoding, timed(lambda: in_parts(decode, coded, jobs))[0], sum(map(len, coded)))


def speeds():
    cubes = {"Full size": full_scene(RATE_SCENES[:3])}
    cubes |= {f"`{name}`": scene(name) for name in (LARGE_SCENE, RATE_SCENES[0])}
    rows = []
    for name, cube in cubes.items():
        for mode, max_error in (("Lossless, JPEG-LS", 0), ("Within 4, SZ3", 4)):
            for jobs in (1, 2):
                (*ours, size), (*theirs, other_size) = race(cube, max_error, jobs)
                cells = (
                    f"{cube.size / own / 1e6:.0f} ({other / own:.1f}×)"
                    for own, other in zip(ours, theirs, strict=True)
                )
                rates = " / ".join(f"{8 * n / cube.size:.2f}" for n in (size, other_size))
                rows.append([name, mode, jobs, *cells, rates])
    header = ["Encode, M samples/s", "Decode, M samples/s", "Bits per sample, ours / the peer's"]
    return table(["Scene", "Mode and peer", "Threads", *header], rows)


def tables():
    rates, leads = sizes()
    header = ["Scene", "Bits per sample", "Contrast kept", "Clear pixels' error under cloud"]
    return {
        "bounded-rates": rates,
        "bounded-leads": leads,
        "bounded-raw": raw_counts(),
        "bounded-noise": table(header, map(within_noise, RATE_SCENES)),
        "bounded-speed": speeds(),
    }
