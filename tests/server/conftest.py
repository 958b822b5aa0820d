"""Servers for all the tests that only send it requests."""

import pytest

from tests.support.agents import write_agent_model
from tests.support.server import start_server


@pytest.fixture(scope="session")
def api(trained_checkpoint):
    """The trained model, as "tiny" and "alias", with a context of 512 tokens."""
    with start_server(trained_checkpoint, "--served-model-name", "tiny", "alias") as server:
        yield server


@pytest.fixture(scope="session")
def agents(tmp_path_factory):
    """A model that thinks, calls tools and fills gaps as a test tells it to, behind two keys."""
    folder = write_agent_model(tmp_path_factory.mktemp("agent"))
    flags = ["--served-model-name", "tiny", "--api-key", "sesame", "other"]
    with start_server(folder, *flags) as server:
        yield server
