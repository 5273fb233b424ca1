"""The lazy cube, its metadata, and adapters for arrays."""
