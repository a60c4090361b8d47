"""dpprims beside its peers: `python -m benchmarks --help`."""

import sys
from pathlib import Path

# transformers imports a package named kernels, which this repository's folder must not hide.
sys.path.sort(key=lambda entry: Path(entry).resolve() == Path(__file__).resolve().parents[1])
