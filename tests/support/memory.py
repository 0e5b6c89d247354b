"""This process's resident memory, as Linux counts it."""

import re
from pathlib import Path


def _bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def watch_peak():
    """Gives a function that says how far the peak has since risen above the present size."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _bytes("VmRSS")
    return lambda: _bytes("VmHWM") - before
