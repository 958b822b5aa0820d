"""This process's resident memory, in bytes, as Linux counts it."""

import re
from pathlib import Path


def _status(key: str) -> int:
    match = re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) << 10


def resident() -> int:
    return _status("VmRSS")


def peak_resident() -> int:
    return _status("VmHWM")
