"""What decides a kernel's code besides its key: the compiler's packages and the kernels' sources."""

import functools
import hashlib
from pathlib import Path

from dpprims import kernels, selector

COMPILER_PYTHON = (3, 11)  # numba-dpex has no other wheel
# These are installed without their dependencies. numba-dpex asks for dpnp and oneAPI, and compiles without them.
COMPILER_PACKAGES = (
    "dpcpp-llvm-spirv==2024.2.0",
    "llvmlite==0.43.0",
    "numba==0.60.0",
    "numba-dpex==0.23.0",
    "numpy==2.0.2",
)


@functools.cache
def code_version() -> str:
    """Hash the sources, this file's pins among them. The SPIR-V itself varies with the order of compiles."""
    digest = hashlib.sha256()
    for package in (kernels, selector):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
