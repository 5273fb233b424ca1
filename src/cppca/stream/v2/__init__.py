"""Format version 2, which docs/format/version-2.md specifies."""
