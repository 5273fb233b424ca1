"""GeoTIFF, through rasterio."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cppca.arrays import Array
from cppca.cube.companions import VALIDITY, Companion
from cppca.cube.cube import Cube
from cppca.cube.metadata import Metadata, crs
from cppca.cube.metadata.attributes import as_text, flattened, number
from cppca.cube.metadata.window import SPATIAL_KEYS
from cppca.errors import FileError
from cppca.formats.envi.header import read_header
from cppca.formats.envi.metadata import scalar, to_metadata
from cppca.formats.envi.pairs import data_for, headers_for
from cppca.formats.gdal import rasters
from cppca.formats.gdal.files import opened, quietly, rasterio
from cppca.formats.gdal.metadata import COLOUR, EXACT_NODATA, OWN_DOMAINS
from cppca.formats.text_attributes import flatten
from cppca.formats.writer import Output, Writer, arranged

_CACHE_BYTES = 32 << 20  # GDAL's default is 5% of the machine's memory.
_STRIP_BYTES = 1 << 16
_BAND_TAGS = {"wavelengths": "wavelength", "fwhm": "fwhm", "good_bands": "bbl"}


def read(
    path: Path, *, variable: str | None = None, axes: str | Sequence[str] | None = None
) -> Cube:
    """An ENVI header beside the file describes it, unless it has a data file of its own."""
    cube = rasters.read(path, variable=variable, axes=axes)
    for beside in headers_for(path)[:1]:
        header = read_header(beside) or {}
        stated = scalar(header, "file type").lower() == "tiff"
        sizes = tuple(number(header, key) for key in ("lines", "samples", "bands"))
        if stated and sizes != cube.shape:
            raise FileError(
                f"{beside} describes a cube of {sizes} but {path.name} holds {cube.shape}; "
                "correct the header, or move it away."
            )
        if stated or (sizes == cube.shape and not {*data_for(beside)} - {path}):
            _add_header(cube, to_metadata(header, cube.shape[2], cube.dtype, str(beside)))
            cube.files += (beside,)
    return cube


def _add_header(cube: Cube, described: Metadata) -> None:
    """The header's descriptions come first, but the TIFF's own position."""
    own = cube.metadata
    if own.transform or own.gcps:
        keys = {key: value for key, value in described.envi.items() if key not in SPATIAL_KEYS[:4]}
        system = own.crs or described.crs
        described = replace(
            described, envi=keys, crs=system, transform=own.transform, gcps=own.gcps
        )
    cube.metadata = rasters.completed(described, own)


@contextmanager
def create(output: Output) -> Iterator[Writer]:
    rows, columns, bands = output.shape
    metadata, dtype = output.metadata, output.portable_dtype
    by_pixel = metadata.interleave == "bip"
    row_bytes = columns * dtype.itemsize * (bands if by_pixel else 1)
    system = metadata.crs and crs.parse(metadata.crs)
    writer = _GeoTiffWriter(output)
    with output.staged() as (path,):
        with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_TIFF_INTERNAL_MASK=True):
            with quietly():
                dataset = rasterio.open(
                    path,
                    "w",
                    driver="GTiff",
                    width=columns,
                    height=rows,
                    count=bands + len(writer.alphas),
                    dtype=dtype,
                    crs=system,
                    transform=metadata.transform and rasterio.Affine(*metadata.transform),
                    nodata=metadata.nodata if _fits_double(metadata.nodata) else None,
                    interleave="pixel" if by_pixel else "band",
                    photometric="minisblack",
                    blockysize=max(1, min(output.row_chunk, _STRIP_BYTES // row_bytes)),
                )
            with dataset:
                writer.begin(dataset)
                yield writer
        _check_complete(path)
        if Path(f"{path}.aux.xml").exists():
            writer.left_out += ("the coordinate system, which GeoTIFF's keys cannot express",)


class _GeoTiffWriter(Writer):
    """A mask and alpha bands are the only companions that a TIFF holds."""

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._metadata, self._dtype = output.metadata, output.portable_dtype
        tags = output.metadata.tags
        self._domains = {
            name: flattened(value)
            for name, value in tags.items()
            if isinstance(value, dict)
            and name.replace("_", "").isalnum()
            and name not in OWN_DOMAINS
        }
        own = {key: value for key, value in tags.items() if key not in self._domains}
        self._keys, self._per_band, arrays = flatten(output.metadata, output.companions, own)
        self.alphas: dict[int, Companion] = {}
        self._mask = None
        for name, array in arrays.items():
            role = array.attributes.get(VALIDITY) if array.dims == ("rows", "cols") else None
            if role == "alpha" and np.can_cast(array.values.dtype, self._dtype):
                last = output.shape[2] + len(self.alphas) + 1
                index = array.attributes.get("band")
                free = index in range(max(self.alphas, default=1) + 1, last)
                self.alphas[int(index or 0) if free else last] = array
            elif role and self._mask is None:
                self._mask = array
            else:
                self.left_out += (f"the array {name}",)
        if output.metadata.gcps and output.metadata.transform:
            self.left_out += ("the control points, which a TIFF cannot have beside a transform",)

    def begin(self, dataset: Any) -> None:
        """Write everything but the samples."""
        self._dataset, metadata = dataset, self._metadata
        self._bands = [index for index in dataset.indexes if index not in self.alphas]
        if metadata.gcps and not metadata.transform:
            points = [rasterio.control.GroundControlPoint(*point) for point in metadata.gcps]
            dataset.gcps = points, dataset.crs or rasterio.CRS()
        if not _fits_double(metadata.nodata):
            self._keys[EXACT_NODATA] = str(metadata.nodata)
        units = self._keys.pop("units") if "units" in metadata.attributes else None
        envi = {key.replace(" ", "_"): value for key, value in metadata.envi.items()}
        _update_tags(dataset, 0, None, self._keys)
        for domain, tags in {"RPC": metadata.rpcs, "ENVI": envi, **self._domains}.items():
            _update_tags(dataset, 0, domain, tags)
        self._describe_bands(metadata, units)

    def _describe_bands(self, metadata: Metadata, units: str | None) -> None:
        dataset, lists, count = self._dataset, self._per_band, len(self._bands)
        for name, key in _BAND_TAGS.items():
            if values := getattr(metadata, name):
                lists[key] = list(map(as_text, values))
        if metadata.wavelength_units:
            lists["wavelength_units"] = [metadata.wavelength_units] * count
        kinds = rasterio.enums.ColorInterp.__members__
        colours = [kinds.get(name, kinds["undefined"]) for name in lists.pop(COLOUR, ())]
        alpha_names = [
            as_text(alpha.attributes.get("long_name", "")) for alpha in self.alphas.values()
        ]
        for name, values, for_alpha in (
            ("colorinterp", colours, [kinds["alpha"]] * len(self.alphas)),
            ("descriptions", metadata.band_names, alpha_names),
            ("units", lists.pop("units", None) or [units] * count * bool(units), []),
            ("scales", metadata.scales, []),
            ("offsets", metadata.offsets, []),
        ):
            if values or any(for_alpha):
                given = dict(zip(self._bands, values or (), strict=False))
                given |= dict(zip(self.alphas, for_alpha, strict=False))
                usual = enumerate(getattr(dataset, name), 1)
                setattr(dataset, name, [given.get(i, "" if v is None else v) for i, v in usual])
        nanometres = metadata.nanometres()
        for band, index in enumerate(self._bands):
            _update_tags(dataset, index, None, {k: v[band] for k, v in lists.items() if v[band]})
            if nanometres:
                micrometres = f"{nanometres[band] / 1000:.12g}"
                dataset.update_tags(index, ns="IMAGERY", CENTRAL_WAVELENGTH_UM=micrometres)

    def _write(self, start: int, block: Array) -> None:
        stop = start + len(block)
        window = rasterio.windows.Window(0, start, block.shape[1], len(block))
        self._dataset.write(arranged(block, "bsq", self._dtype), self._bands, window=window)
        for index, alpha in self.alphas.items():
            self._dataset.write(
                np.asarray(alpha.values[start:stop], self._dtype), index, window=window
            )
        if self._mask:
            self._dataset.write_mask(np.asarray(self._mask.values[start:stop]) != 0, window=window)


def _update_tags(dataset: Any, band: int, domain: str | None, tags: Mapping[str, str]) -> None:
    # Two names are arguments of update_tags, and GDAL ends a key at either of two marks.
    keys = (key.replace("=", "_").replace(":", "_") + "_" * (key in ("bidx", "ns")) for key in tags)
    if tags:
        dataset.update_tags(band, ns=domain, **dict(zip(keys, tags.values(), strict=True)))


def _check_complete(path: Path) -> None:
    """rasterio only logs an error in the writes that GDAL leaves until the file is closed."""
    with opened(path) as dataset:
        height = dataset.block_shapes[0][0]
        strip = (dataset.height - 1) // height
        offset, size = (
            int(dataset.get_tag_item(f"BLOCK_{item}_0_{strip}", "TIFF", bidx=dataset.count) or 0)
            for item in ("OFFSET", "SIZE")
        )
        samples = dataset.height * dataset.width * dataset.count
        least = max(offset + size, samples * np.dtype(dataset.dtypes[0]).itemsize)
    if not size or path.stat().st_size < least:
        raise OSError("GDAL could not write all of it")


def _fits_double(nodata: float | None) -> bool:
    return not isinstance(nodata, int) or abs(nodata) <= 1 << 53
