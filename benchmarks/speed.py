"""Python calls beside their peers, in one run, with equal threads."""

import os
import platform
from functools import partial
from importlib.metadata import version

import numpy as np
import peers
from common import full_scene, scene, snr, table, timed
from sklearn.random_projection import GaussianRandomProjection
from threadpoolctl import threadpool_info, threadpool_limits

import cppca

THREADS = 2
MOSAIC = ("jasper_ridge", "abu_airport_1", "cuprite", "indian_pines")
OTHERS = ("indian_pines", "aviris_vegetation", "abu_airport_1", "salinas_a")


def at_quality(codec, cube, prepared, target):
    """The setting that gives about `target` dB; never much more, which would slow the peer."""
    error = float(np.sqrt(cube[::8].var(axis=(0, 1)).mean()) * 10 ** (-target / 20))
    setting, tried = error * {"zfp": 16, "SZ3": 1.7}.get(codec.name, 1), {}
    for _ in range(5):
        tried[setting] = snr(cube, codec.cube(codec.decode(codec.encode(prepared, setting))))
        if abs(tried[setting] - target) < 0.25:
            break
        setting *= 10 ** ((tried[setting] - target) / 20)
    # zfp moves in steps of 4 or 5 dB, and gets the step below.
    fair = [s for s in tried if tried[s] < target + 0.25] or tried
    return min(fair, key=lambda s: abs(tried[s] - target))


def codecs(cube):
    ours_in, data = timed(partial(cppca.encode, cube, bits_per_sample=0.5, jobs=THREADS))
    ours_out, decoded = timed(partial(cppca.decode, data, jobs=THREADS))
    target = snr(cube, decoded)
    rows = [
        [
            "cppca",
            f"{8 * len(data) / cube.size:.2f}",
            f"{target:.1f}",
            f"{ours_in:.3f} s",
            f"{ours_out:.3f} s",
        ]
    ]
    for codec in peers.CODECS:
        prepared = codec.prepare(cube, THREADS)
        setting = at_quality(codec, cube, prepared, target)
        time_in, coded = timed(partial(codec.encode, prepared, setting))
        time_out, decoded = timed(partial(codec.decode, coded))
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
    ours, m = timed(partial(cppca.project, cube, subrate=0.2, jobs=THREADS))
    spectra, count = cube.reshape(-1, cube.shape[2]), m.n_measurements
    theirs, _ = timed(
        lambda: GaussianRandomProjection(count, random_state=0).fit_transform(spectra)
    )
    components = cppca.heuristic_components(count, m.n_bands)
    plain, _ = timed(partial(peers.plain_paper, m.values, m.matrices, m.assignment, components))
    classic, wiener, adaptive = (
        timed(partial(cppca.reconstruct, m, method=method, jobs=THREADS))[0]
        for method in ("classic", "wiener", "adaptive")
    )
    blind, own = (
        timed(partial(cppca.encode, cube, bits_per_sample=0.5, prior=prior, jobs=THREADS))[0]
        for prior in (None, "self")
    )
    return {
        "scikit-learn's `GaussianRandomProjection`": f"{theirs:.3f} s",
        "`project`": f"{ours:.3f} s ({theirs / ours:.1f}× as fast)",
        "The paper's decoder in plain NumPy": f"{plain:.3f} s",
        "`classic`": f"{classic:.3f} s ({plain / classic:.1f}× as fast)",
        "`wiener`": f"{wiener:.3f} s ({plain / wiener:.1f}× as fast)",
        "`adaptive`": f"{adaptive:.1f} s ({adaptive / wiener:.0f}× `wiener`'s time)",
        "`estimate_snr`": f"{timed(partial(cppca.estimate_snr, m, jobs=THREADS))[0]:.3f} s",
        '`encode` with `prior="self"`': f"{own:.3f} s ({blind / own:.1f}× as fast as blind)",
    }


def against_zfp(name):
    cube, zfp = full_scene([name]), peers.CODECS[0]
    ours_in, data = timed(partial(cppca.encode, cube, bits_per_sample=0.5, jobs=THREADS))
    ours_out, decoded = timed(partial(cppca.decode, data, jobs=THREADS))
    slabs = zfp.prepare(cube, THREADS)
    time_in, coded = timed(
        partial(zfp.encode, slabs, at_quality(zfp, cube, slabs, snr(cube, decoded)))
    )
    time_out, _ = timed(partial(zfp.decode, coded))
    pairs = (ours_in, time_in), (ours_out, time_out)
    return [name, *(f"{ours:.3f} s ({theirs / ours:.2f}×)" for ours, theirs in pairs)]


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
    with threadpool_limits(THREADS):
        columns = [steps(cube) for cube in cubes.values()]
        made = {f"codecs {name}": codecs(cube) for name, cube in cubes.items()}
        made["codecs others"] = table(["Scene", "Encode", "Decode"], map(against_zfp, OTHERS))
    rows = [[step, *(column[step] for column in columns)] for step in columns[0]]
    return made | {"steps": table(["Step", "Small", "Full", "Mosaic"], rows), "machine": machine()}
