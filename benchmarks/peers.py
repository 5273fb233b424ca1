"""Other codecs, and a plain rendering of the paper, each given the same number of threads.

A codec without threads of its own gets the cube in one slab of rows for each thread.
"""

from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np


class Slabs:
    """A codec for band-sequential floats, with one setting that trades size for error.

    The conversion to and from such floats is not timed.
    """

    def __init__(self, name, encode, decode):
        self.name, self._encode, self._decode = name, encode, decode

    def prepare(self, cube, threads):
        slabs = np.array_split(cube, threads)
        return [np.ascontiguousarray(slab.transpose(2, 0, 1), np.float32) for slab in slabs]

    def encode(self, slabs, setting):
        with ThreadPoolExecutor(len(slabs)) as pool:
            return list(pool.map(lambda slab: (self._encode(slab, setting), slab.shape), slabs))

    def decode(self, coded):
        with ThreadPoolExecutor(len(coded)) as pool:
            return list(pool.map(lambda part: self._decode(*part), coded))

    def size(self, coded):
        return sum(len(data) for data, _ in coded)

    def cube(self, slabs):
        return np.concatenate([slab.transpose(1, 2, 0) for slab in slabs])


class KltJpeg2000:
    """True PCA in float32, then OpenJPEG on the components that stand above the error."""

    name = "KLT + JPEG 2000"

    def prepare(self, cube, threads):
        self._threads = threads
        return cube

    def encode(self, cube, error):
        spectra = cube.reshape(-1, cube.shape[2]).astype(np.float32)
        mean = spectra[::16].mean(axis=0, dtype=np.float64).astype(np.float32)
        spectra -= mean
        variances, axes = np.linalg.eigh(spectra.T @ spectra / len(spectra))
        kept = axes[:, ::-1][:, : max(1, np.count_nonzero(variances > error**2))]
        scores = spectra @ kept
        scale = 32767 / np.abs(scores[:, 0]).max() / 2
        images = np.rint(scores * scale).astype(np.int16).reshape(*cube.shape[:2], -1)
        data = imagecodecs.jpeg2k_encode(
            images,
            level=20 * np.log10(65535 / (error * scale)),
            reversible=False,
            mct=False,
            codecformat="j2k",
            numthreads=self._threads,
        )
        return data, (kept / scale).astype(np.float32), mean

    def decode(self, coded):
        data, axes, mean = coded
        images = imagecodecs.jpeg2k_decode(data, numthreads=self._threads)
        spectra = images.reshape(-1, axes.shape[1]).astype(np.float32) @ axes.T
        spectra += mean
        return spectra.reshape(*images.shape[:2], -1)

    def size(self, coded):
        return len(coded[0]) + coded[1].size * 12 // 8 + coded[2].nbytes

    def cube(self, decoded):
        return decoded


CODECS = [
    Slabs(
        "zfp",
        lambda slab, error: imagecodecs.zfp_encode(slab, mode="a", level=error),
        lambda data, _: imagecodecs.zfp_decode(data),
    ),
    Slabs(
        "SZ3",
        lambda slab, error: imagecodecs.sz3_encode(slab, mode="abs", abs=error),
        lambda data, shape: imagecodecs.sz3_decode(data, shape, np.float32),
    ),
    Slabs(
        "SPERR",
        lambda slab, error: imagecodecs.sperr_encode(
            slab, 20 * np.log10(np.ptp(slab[:, ::8]) / error), "psnr", numthreads=1
        ),
        lambda data, _: imagecodecs.sperr_decode(data),
    ),
    KltJpeg2000(),
]


def plain_paper(values, matrices, assignment, n_components):
    """The paper's decoder as one would first write it: float64, loops, 200 POCS iterations."""
    n_partitions, n_bands, _ = matrices.shape
    members = [np.flatnonzero(assignment.ravel() == j) for j in range(n_partitions)]
    groups = [values.reshape(-1, values.shape[-1])[pixels].astype(np.float64) for pixels in members]
    means = np.concatenate([group.mean(axis=0) for group in groups])
    mean = np.linalg.lstsq(np.hstack(matrices).T, means)[0]
    groups = [group - mean @ matrix for group, matrix in zip(groups, matrices, strict=True)]
    ritz = [
        matrix @ np.linalg.eigh(group.T @ group)[1][:, ::-1][:, :n_components]
        for group, matrix in zip(groups, matrices, strict=True)
    ]
    axes = sum(vectors * np.sign((vectors * ritz[0]).sum(axis=0)) for vectors in ritz)
    for _ in range(200):
        axes = sum(
            axes - matrix @ (matrix.T @ axes) + vectors * (vectors * axes).sum(axis=0)
            for matrix, vectors in zip(matrices, ritz, strict=True)
        )
        axes /= np.linalg.norm(axes, axis=0)
    spectra = np.empty((assignment.size, n_bands))
    for pixels, group, matrix in zip(members, groups, matrices, strict=True):
        spectra[pixels] = group @ np.linalg.pinv(matrix.T @ axes).T @ axes.T + mean
    return spectra.reshape(*assignment.shape, n_bands)
