"""The lazy cube that every input is seen as, with its metadata and companion arrays."""
