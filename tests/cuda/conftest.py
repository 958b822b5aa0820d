import pytest

from tests.support.cuda import card_here


@pytest.fixture
def card():
    """The GPU with its 16-bit activations, or the interpreter with float16."""
    return card_here("fast")


@pytest.fixture
def quick_start(monkeypatch):
    """In the interpreter, leaves out the check at start-up, which takes as long as most tests."""
    from halfbyte.backends.cuda.backend import CudaBackend

    if card_here().interpreted:
        monkeypatch.setattr(CudaBackend, "warm_up", lambda ops, _: ops._run.trust())


@pytest.fixture
def exact_card():
    """The same with float32."""
    return card_here("exact")


@pytest.fixture
def products_in_one_order(monkeypatch):
    """Tensor cores sum an element alike in any tile. The interpreter's BLAS library may not."""
    import numpy as np
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(_, a, b, total, *precision):
        exact = np.matmul(a.data, b.data, dtype=np.float64) + total.data
        return TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
