"""The Zarr 3 codec "cppca". Zarr finds it through an entry point, so it loads little at first."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cppca.checks import check_cube, whole_number
from cppca.errors import InputError, require

if TYPE_CHECKING:
    from zarr.abc.codec import ArrayBytesCodec
else:
    ArrayBytesCodec = require("zarr.abc.codec", extra="zarr", purpose="ZarrCodec").ArrayBytesCodec

_MOST_AXES = 64


@dataclass(frozen=True, kw_only=True)
class ZarrCodec(ArrayBytesCodec):
    """Codes the chunks of a Zarr 3 array without loss, or within a bound on every sample.

    Give it as an array's `serializer`, with `compressors=None`. A program that reads the array
    needs cppca installed, but need not import it. Chunks should hold all the bands and a few
    thousand pixels or more.

    Args:
        max_error (float or sequence of float, default 0): The most that any sample may be off by,
            in stored units; 0 is bit for bit. One number a band needs chunks that hold every band.
            The bound holds however often parts of a chunk are rewritten. The array's `fill_value`,
            NaN and infinities come back exactly, and no other sample becomes one of them.
        band_axis: The axis of the bands, such as 0 for (bands, rows, cols). By default it is found
            from each chunk's samples; with one bound a band, it is the last.

    Examples:
        >>> import numpy as np, zarr, cppca
        >>> cube = np.asarray(cppca.synthetic_scene(20, 20, 8))
        >>> codec = cppca.ZarrCodec(max_error=4)
        >>> array = zarr.create_array("scene.zarr", data=cube, serializer=codec, compressors=None)
        >>> int(np.abs(zarr.open_array("scene.zarr")[:] - cube).max())
        4
    """

    is_fixed_size = False

    max_error: float | Sequence[float] | None = 0
    band_axis: int | None = None

    def __post_init__(self) -> None:
        bounds = np.asarray(0 if self.max_error is None else self.max_error)
        numbers = bounds.dtype.kind in "iuf" and bounds.size and bounds.ndim < 2
        if not (numbers and 0 <= bounds.min() <= bounds.max() < math.inf):
            raise InputError(
                f"max_error is {self.max_error!r}; give a number from 0 up, or one for each band. "
                "A Zarr array's bound is fixed before any chunk is seen."
            )
        if self.band_axis is not None:
            axis = whole_number("band_axis", self.band_axis, -_MOST_AXES, _MOST_AXES - 1)
            object.__setattr__(self, "band_axis", axis)
        plain = tuple(bounds.tolist()) if bounds.ndim else bounds.item()
        object.__setattr__(self, "max_error", plain)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """The codec that an array's metadata describes."""
        configuration = data.get("configuration", {})
        if unknown := sorted(configuration.keys() - {"max_error", "band_axis"}):
            raise InputError(f"The array's codec has the setting {unknown[0]!r}; upgrade cppca.")
        return cls(**configuration)

    def to_dict(self) -> dict[str, Any]:
        """The codec as an array's metadata holds it."""
        axis = {} if self.band_axis is None else {"band_axis": self.band_axis}
        bounds = np.asarray(self.max_error).tolist()
        return {"name": "cppca", "configuration": {"max_error": bounds, **axis}}

    def evolve_from_array_spec(self, array_spec: Any) -> Self:
        """Refuse an array that this codec cannot hold. Zarr calls this for shards too."""
        check_cube((1, 1, 1), array_spec.dtype.to_native_dtype())
        self._band_axis(array_spec.shape)
        return self

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        """Zarr's contract for a codec whose output varies in size is to raise this error."""
        raise NotImplementedError

    def _band_axis(self, shape: tuple[int, ...]) -> int | None:
        """None leaves it to the samples. A shape that does not fit is refused."""
        axis = -1 if self.band_axis is None else self.band_axis
        if len(shape) < 2 or not -len(shape) <= axis < len(shape):
            raise InputError(
                f"band_axis is {self.band_axis}, and the array has {len(shape)} axes; give an "
                "array of pixels and bands, and the number of its band axis."
            )
        if isinstance(self.max_error, tuple) and len(self.max_error) != shape[axis]:
            raise InputError(
                f"There are {len(self.max_error)} bounds for {shape[axis]} bands; give one for "
                "each band, the band_axis, and chunks that hold every band."
            )
        return axis if isinstance(self.max_error, tuple) else self.band_axis

    def _encode_sync(self, chunk: Any, chunk_spec: Any) -> Any:
        from cppca.integrations.chunks import pack_chunk

        axis, fill = self._band_axis(chunk_spec.shape), chunk_spec.fill_value
        data = pack_chunk(chunk.as_numpy_array(), axis, self.max_error, fill)
        return chunk_spec.prototype.buffer.from_bytes(data)

    def _decode_sync(self, chunk: Any, chunk_spec: Any) -> Any:
        from cppca.integrations.chunks import unpack_chunk

        dtype = chunk_spec.dtype.to_native_dtype()
        values = unpack_chunk(chunk.to_bytes(), chunk_spec.shape, dtype)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(values)

    # These run on Zarr's own threads, as its compressors do, so that its event loop stays free.
    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        return await asyncio.to_thread(self._encode_sync, chunk_data, chunk_spec)

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        return await asyncio.to_thread(self._decode_sync, chunk_data, chunk_spec)
