"""Which version 1 setups may belong to one stream, whose packets do not name it."""

# In a setup: the number of basis axes, and the base and the unit of the offset.
_N_AXES, _OFFSET = slice(18, 20), slice(41, 57)


def kinship(setup: bytes) -> bytes:
    """What all the setups of a stream have in common.

    A stream that knows its length was coded whole, with one setup. One that was coded line by
    line may change its basis, and nothing else.
    """
    if setup[:4] != bytes(4):
        return setup
    stop = _OFFSET.stop
    for _section in ("metadata", "arrays"):
        stop += 4 + int.from_bytes(setup[stop : stop + 4], "little")
    return setup[: _N_AXES.start] + setup[_N_AXES.stop : _OFFSET.start] + setup[_OFFSET.stop : stop]
