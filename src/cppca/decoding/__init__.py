"""A stream or measurements to a cube, components or scores."""
