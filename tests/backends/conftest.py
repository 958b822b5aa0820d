import pytest

from halfbyte import _native
from halfbyte.backends.protocol import BackendOptions
from halfbyte.backends.select import open_backend
from halfbyte.native import ISA_VARIABLE


@pytest.fixture(params=_native.instruction_sets())
def backend_for(request, monkeypatch):
    """Opens a back end on each instruction set that this processor has."""
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    return lambda precision="fast", threads=1, cache_type="auto": open_backend(
        "cpu", BackendOptions(precision, threads, cache_type)
    )
