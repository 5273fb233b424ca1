"""Where `Encoded` is imported from."""

from cppca.encoding.encode import Encoded as Encoded
