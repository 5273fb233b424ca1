"""Moved to `files`."""

from cppca.files import locate as locate
