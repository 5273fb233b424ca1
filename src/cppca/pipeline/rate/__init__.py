"""Rate control: from a size, a quality or a subrate to a sensor, a frame and steps."""
