"""Many files in one run, which goes on past a bad file and can be taken up again."""
