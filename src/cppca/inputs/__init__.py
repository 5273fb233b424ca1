"""Opening, describing and saving whatever a user gives: a cube, a stream or measurements."""
