"""`python -m cppca`."""

from cppca.cli import main

main(prog_name="cppca")
