import pytest


@pytest.fixture
def thread_ranks(monkeypatch):
    """For this test, `tensor_parallel_size` starts threads instead of processes."""
    from tests.support.ranks import ThreadRanks

    monkeypatch.setattr("halfbyte.runtime.ranks.model.RankProcesses", ThreadRanks)
