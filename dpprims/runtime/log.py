"""The library's logger. `DPPRIMS_VERBOSE=1` sends it to standard error."""

import logging
import os

log = logging.getLogger("dpprims")

if os.environ.get("DPPRIMS_VERBOSE", "0") not in ("", "0"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("dpprims: %(message)s"))
    log.addHandler(_handler)
    log.setLevel(logging.INFO)
