"""One ordinary server for all the tests that only send it requests."""

import pytest

from tests.support.server import start_server


@pytest.fixture(scope="session")
def api(trained_checkpoint):
    """The trained model, as "tiny" and "alias", with a context of 512 tokens."""
    with start_server(trained_checkpoint, "--served-model-name", "tiny", "alias") as server:
        yield server
