"""Runs the peers' programs, and those that build them."""

import subprocess
import sys
from collections.abc import Mapping


def run(*command: object, environment: Mapping[str, str] | None = None) -> str:
    """Returns all that the command printed. If it fails, the benchmark ends with that."""
    done = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=environment,
    )
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-3000:]}")
    return done.stdout
