"""Format version 2, which docs/format.md specifies."""
