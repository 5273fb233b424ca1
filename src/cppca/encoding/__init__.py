"""A cube or measurements to a stream, whole or line by line."""
