"""Finds the native libraries that Intel's wheels install, which are not on the loader's path."""

import importlib.metadata
import os


def library_in(distribution: str, name: str) -> str:
    """The library's full path, or only its name if the distribution is missing, as under conda."""
    files = (file for each in importlib.metadata.distributions(name=distribution) for file in each.files or ())
    return next((os.path.realpath(file.locate()) for file in files if file.name == name), name)
