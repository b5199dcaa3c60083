"""`python -m samediff` is the command line."""

from samediff.cli import main

main()
