"""Builds the C++ kernels. Everything else is in pyproject.toml."""

import sys
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile().install()

kernels = Pybind11Extension(
    "simkernels.backends.cpu._kernels",
    sorted(glob("csrc/*.cpp")),
    depends=sorted(glob("csrc/**/*.h", recursive=True)),
    cxx_std=17,
    extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"],
    libraries=["dl"] if sys.platform == "linux" else [],
    # Without a compiler the package still installs, and runs on the reference backend.
    optional=True,
)

setup(ext_modules=[kernels])
