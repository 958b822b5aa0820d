import pytest

from tests.support.tiny import write_tiny


@pytest.fixture
def folder(tmp_path):
    """A writable twin of `tiny_checkpoint`."""
    return write_tiny(tmp_path / "model")
