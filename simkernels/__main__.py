"""`python -m simkernels`."""

from simkernels.cli import main

main()
