"""Runs code in a new interpreter. This needs no PyTorch, so it also serves the tests of an installed wheel."""

import os
import subprocess
import sys
import textwrap


def python(code, check=True, **environment):
    """Run `code` in a new interpreter. A value of None removes a variable."""
    merged = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=merged, capture_output=True, text=True, timeout=240, close_fds=False)
    assert done.returncode == 0 or not check, done.stderr
    return done
