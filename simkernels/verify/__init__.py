"""Holds the kernels against float64 at run time: on a first call, and for `simkernels check`."""
