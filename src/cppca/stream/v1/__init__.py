"""The reader of format version 1, from release 1.0.0; see docs/format/version-1.md."""
