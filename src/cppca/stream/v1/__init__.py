"""Format version 1, which release 1.0.0 wrote and docs/format-1.md specifies. It is only read."""
