"""File formats, one module each. `registry` imports a module when it is first needed."""
