"""`dpprims setup`."""

import argparse

from dpprims.runtime import compiler_environment, workers


def prepare(_: argparse.Namespace) -> None:
    """install the kernel compiler now, if it is missing, and check that it starts"""
    python = compiler_environment.interpreter()
    version = workers.call("version", doing="start the kernel compiler")
    print(f"The kernel compiler is ready: {version}, in {python}")
