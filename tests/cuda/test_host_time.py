"""The benchmark of the host's time runs without a GPU."""

import subprocess
import sys

import pytest

from benchmarks.host_time import CASES
from tests.support.corpus import REPOSITORY


@pytest.mark.slow
def test_a_step_of_many_streams_launches_only_the_head_and_the_sampler():
    command = [sys.executable, "-m", "benchmarks.host_time", "--rounds", "1"]
    report = subprocess.check_output(command, cwd=REPOSITORY, encoding="utf-8")
    launches = {line[:24].strip(): int(line.split()[-1]) for line in report.splitlines()[1:]}
    assert [launches[name] for name, (streams, _) in CASES.items() if streams > 1] == [2, 2, 2]
