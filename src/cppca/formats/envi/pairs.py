"""Which ENVI header goes with which data file."""

from collections.abc import Callable
from pathlib import Path

from cppca.errors import FileError

ENVI_DATA_SUFFIXES = tuple(".img .bsq .bil .bip .dat .raw .bin .rfl .envi .sli".split())  # noqa: SIM905
TIFF_SUFFIXES = (".tif", ".tiff")


def is_header(path: Path) -> bool:
    return path.suffix.lower() == ".hdr"


def _headers_named(path: Path) -> list[Path]:
    """The files that are `path` plus ".hdr" in any case."""
    return sorted(other for other in path.parent.glob("*.[hH][dD][rR]") if other.stem == path.name)


def headers_for(data: Path) -> list[Path]:
    """As in GDAL, x.img.hdr comes before x.hdr."""
    return _headers_named(data) or _headers_named(data.with_suffix(""))


def data_for(header: Path, could_be_data: Callable[[Path], bool] | None = None) -> list[Path]:
    """The files that a header may describe: those with a usual suffix, or that pass the test."""

    def fits(other: Path) -> bool:
        if other.stem != header.stem or _headers_named(other):
            return False
        usual = other.suffix.lower() in ENVI_DATA_SUFFIXES
        return usual or bool(could_be_data and could_be_data(other))

    named = (other for other in header.parent.iterdir() if other.name.startswith(header.stem))
    return sorted(f for f in named if f.is_file() and (f.name == header.stem or fits(f)))


def _only(candidates: list[Path], path: Path) -> Path | None:
    if len(candidates) > 1:
        names = ", ".join(candidate.name for candidate in candidates)
        remedy = "name the data file instead" if is_header(path) else "keep only one"
        raise FileError(f"{path} could go with any of {names}; {remedy}.")
    return candidates[0] if candidates else None


def header_of(data: Path) -> Path | None:
    return _only(headers_for(data), data)


def data_of(header: Path, could_be_data: Callable[[Path], bool] | None = None) -> Path | None:
    return _only(data_for(header, could_be_data), header)


def tiff_of(header: Path) -> Path | None:
    """The TIFF that has a header's name."""
    tiffs = (other for other in header.parent.iterdir() if other.suffix.lower() in TIFF_SUFFIXES)
    return _only(sorted(tiff for tiff in tiffs if header.stem in (tiff.name, tiff.stem)), header)


def output_pair(path: Path, suffix: str) -> tuple[Path, Path]:
    """The data and header to write, chosen so that no old file is left paired with a new one."""
    if not path.parent.is_dir():
        return path, path  # Refused when the output is checked.
    if not is_header(path):
        header = header_of(path) or path.with_suffix(".hdr")
        shared = any(other != path for other in data_for(header))
        return path, path.with_name(f"{path.name}.hdr") if shared else header
    bare = path.with_suffix("")
    data = bare if bare.suffix.lower() in ENVI_DATA_SUFFIXES else path.with_suffix(suffix)
    if path.exists():
        data = data_of(path) or data
    for other in (*data_for(path), *_headers_named(data), *_headers_named(bare)):
        if other not in (data, path):
            raise FileError(f"{other} would be mistaken for part of {path}; use another name.")
    return data, path
