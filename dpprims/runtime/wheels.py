"""Finds the native libraries that Intel's wheels install, which are not on the loader's path."""

import csv
import importlib.metadata
import os


def library_in(distribution: str, name: str) -> str:
    """The library's full path, or only its name if the distribution is missing, as under conda."""
    for each in importlib.metadata.distributions(name=distribution):
        # `each.files` would make an object for every line, and newer Pythons look for every file too.
        for path, *_ in filter(None, csv.reader((each.read_text("RECORD") or "").splitlines())):
            if os.path.basename(path) == name:
                return os.path.realpath(str(each.locate_file(path)))
    return name
