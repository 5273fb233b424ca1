"""Python calls beside their peers, in one run, with equal threads."""

import os
import platform
from functools import partial
from importlib.metadata import version

import numpy as np
import peers
from common import LARGE_SCENE, full_scene, scene, snr, table, timed
from sklearn.random_projection import GaussianRandomProjection
from threadpoolctl import threadpool_info, threadpool_limits

import cppca

THREADS = 2
MOSAIC = ("jasper_ridge", "abu_airport_1", "cuprite", "indian_pines")
SCENES = ("jasper_ridge", "indian_pines", "aviris_vegetation", "abu_airport_1", "salinas_a")
WAYS = ("Encode", "Decode")
MODES = {
    "Lossless": {},
    "Within 4": {"max_error": 4},
    "0.5 bit": {"bits_per_sample": 0.5},
    "35 dB": {"snr": 35},
    "Subrate 0.2, at 0.5 bit": {"subrate": 0.2, "bits_per_sample": 0.5},
}


def at_quality(codec, cube, decoded):
    """The setting whose error is about that of `decoded`; never much less, which would be slower.

    It is found on a quarter of a large cube's rows.
    """
    rows = np.arange(len(cube)) // 16 % (4 if len(cube) > 256 else 1) == 0
    part = cube[rows]
    prepared, target = codec.prepare(part, 1), snr(part, decoded[rows])
    error = float(np.sqrt(part[::4].var(axis=(0, 1)).mean()) * 10 ** (-target / 20))
    setting, tried = error * {"zfp": 16, "SZ3": 1.7}.get(codec.name, 1), {}
    for _ in range(4):
        tried[setting] = snr(part, codec.cube(codec.decode(codec.encode(prepared, setting))))
        if abs(tried[setting] - target) < 0.25:
            break
        setting *= 10 ** ((tried[setting] - target) / 20)
    # zfp moves in steps of 4 or 5 dB, and gets the step below.
    fair = [s for s in tried if tried[s] < target + 0.25] or tried
    return min(fair, key=lambda s: abs(tried[s] - target))


def ours(cube, jobs):
    """The times to encode and to decode, the stream, and what it decodes to."""
    time_in, data = timed(partial(cppca.encode, cube, bits_per_sample=0.5, jobs=jobs), 3)
    time_out, decoded = timed(partial(cppca.decode, data, jobs=jobs), 3)
    return time_in, time_out, data, decoded


def theirs(codec, cube, setting, jobs):
    time_in, coded = timed(partial(codec.encode, codec.prepare(cube, jobs), setting), 3, 2)
    time_out, decoded = timed(partial(codec.decode, coded), 3, 2)
    return time_in, time_out, coded, decoded


def codecs(cube):
    ours_in, ours_out, data, reference = ours(cube, THREADS)
    figures = f"{8 * len(data) / cube.size:.2f}", f"{snr(cube, reference):.1f}"
    rows = [["cppca", *figures, f"{ours_in:.3f} s", f"{ours_out:.3f} s"]]
    for codec in peers.CODECS:
        setting = at_quality(codec, cube, reference)
        time_in, time_out, coded, decoded = theirs(codec, cube, setting, THREADS)
        rows.append(
            [
                codec.name,
                f"{8 * codec.size(coded) / cube.size:.2f}",
                f"{snr(cube, codec.cube(decoded)):.1f}",
                f"{time_in:.3f} s ({time_in / ours_in:.2f}×)",
                f"{time_out:.3f} s ({time_out / ours_out:.2f}×)",
            ]
        )
    return table(["Codec", "Bits per sample", "SNR, dB", "Encode", "Decode"], rows)


def steps(cube):
    """One column of the table of sensing and reconstruction."""
    own, m = timed(partial(cppca.project, cube, subrate=0.2, jobs=THREADS))
    spectra, count = cube.reshape(-1, cube.shape[2]), m.n_measurements
    other, _ = timed(lambda: GaussianRandomProjection(count, random_state=0).fit_transform(spectra))
    components = cppca.heuristic_components(count, m.n_bands)
    plain, _ = timed(partial(peers.plain_paper, m.values, m.matrices, m.assignment, components))
    classic, wiener, adaptive = (
        timed(partial(cppca.reconstruct, m, method=method, jobs=THREADS))[0]
        for method in ("classic", "wiener", "adaptive")
    )
    return {
        "scikit-learn's `GaussianRandomProjection`": f"{other:.3f} s",
        "`project`": f"{own:.3f} s ({other / own:.1f}× as fast)",
        "The paper's decoder in plain NumPy": f"{plain:.3f} s",
        "`classic`": f"{classic:.3f} s ({plain / classic:.1f}× as fast)",
        "`wiener`": f"{wiener:.3f} s ({plain / wiener:.1f}× as fast)",
        "`adaptive`": f"{adaptive:.1f} s ({adaptive / wiener:.0f}× `wiener`'s time)",
        "`estimate_snr`": f"{timed(partial(cppca.estimate_snr, m, jobs=THREADS))[0]:.3f} s",
    }


def against_zfp():
    """Our times on each large scene, with zfp's over ours, for one thread and for two."""
    rows, ratios, zfp = [], [], peers.CODECS[0]
    mirrored = {**{name: [name] for name in SCENES}, "Mosaic": MOSAIC}
    for label in (*mirrored, LARGE_SCENE):
        cube = full_scene(mirrored[label]) if label in mirrored else scene(label)
        setting, times = None, []
        for jobs in (1, THREADS):
            *own, data, decoded = ours(cube, jobs)
            setting = setting or at_quality(zfp, cube, decoded)
            *other, coded, _ = theirs(zfp, cube, setting, jobs)
            times += zip(own, other, strict=True)
        ratios.append([zfp.size(coded) / len(data), *(other / own for own, other in times)])
        cells = (f"{own:.3f} s ({other / own:.2f}×)" for own, other in times)
        rows.append([label, f"{snr(cube, decoded):.1f}", f"{ratios[-1][0]:.1f}×", *cells])
    rows.append(["Geometric mean", "", *(f"{r:.2f}×" for r in np.exp(np.log(ratios).mean(axis=0)))])
    ways = (f"{way}, {count}" for count in ("1 thread", "2 threads") for way in WAYS)
    return table(["Scene", "SNR, dB", "zfp's size over ours", *ways], rows)


def second_thread():
    """Each mode's time on one thread, and how many times as fast it is on two."""
    cubes, rows = {"full": full_scene(), LARGE_SCENE: scene(LARGE_SCENE)}, []
    for label, options in MODES.items():
        rows.append([label])
        for cube in cubes.values():
            encode = partial(cppca.encode, cube, **options)
            for work in (encode, partial(cppca.decode, encode())):
                one, two = (timed(partial(work, jobs=jobs))[0] for jobs in (1, THREADS))
                rows[-1].append(f"{one:.3f} s ({one / two:.2f}×)")
    return table(["Mode", *(f"{way}, {name}" for name in cubes for way in WAYS)], rows)


def machine():
    kernels = {
        f"{i['internal_api']} {i['architecture']}" for i in threadpool_info() if "architecture" in i
    }
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("numpy", "imagecodecs", "scikit-learn")
    )
    return (
        f"Measured on {os.cpu_count()} cores of {platform.machine()} {platform.system()} "
        f"({', '.join(sorted(kernels))} kernels),\n"
        f"with Python {platform.python_version()}, {libraries}."
    )


def tables():
    cubes = {"small": scene("jasper_ridge"), "full": full_scene(), "mosaic": full_scene(MOSAIC)}
    cubes[LARGE_SCENE] = scene(LARGE_SCENE)
    with threadpool_limits(THREADS):
        columns = [steps(cube) for cube in cubes.values()]
        made = {f"codecs {name}": codecs(cubes[name]) for name in ("small", "full")}
    made |= {"against zfp": against_zfp(), "second thread": second_thread()}
    rows = [[step, *(column[step] for column in columns)] for step in columns[0]]
    return made | {
        "steps": table(["Step", "Small", "Full", "Mosaic", LARGE_SCENE], rows),
        "machine": machine(),
    }
