"""File formats. `registry` imports the module of each when it is first needed."""
