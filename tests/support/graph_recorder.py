"""A stand-in for CUDA graphs in Triton's interpreter, as strict as they are about the host.

While it records, no kernel runs, and reading a tensor on the host or making one from the host's
values is an error. A replay repeats the same operations on the same tensors with the same scalars,
and runs none of the Python that led to them. It shows nothing about streams or the driver.
"""

from contextlib import ExitStack, nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

from halfbyte.backends.cuda.graphs import Graphs

_HOST_METHODS = {"tolist", "numpy", "cpu", "item", "__array__"}
_HOST_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}


class _NoHostMethods(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in _HOST_METHODS:
            raise RuntimeError(f"{function.__name__} is not permitted while recording")
        return function(*args, **kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        indices = tree_leaves(args[1]) if name.startswith(("index", "_index")) else []
        if name in _HOST_OPERATORS or any(getattr(i, "dtype", 0) == torch.bool for i in indices):
            raise RuntimeError(f"{name} is not permitted while recording")
        result = operator(*args, **kwargs)
        if operator._schema.is_mutable:
            self.graph.work.append(lambda: operator(*args, **kwargs))
        elif not operator.is_view and name != "_unsafe_view":
            self.graph.pool.extend(tree_leaves(result))
            if "empty" in name:  # no kernel fills it yet, but PyTorch may take it as indices
                result.zero_()
            else:
                self.graph.work.append(
                    lambda: tree_map(torch.Tensor.copy_, result, operator(*args, **kwargs))
                )
        return result


class RecordedGraph:
    def __init__(self):
        self.work = []
        self._recording = ExitStack()

    def capture_begin(self, pool, capture_error_mode):
        self.pool = pool
        run = InterpretedFunction.run

        def record(*args, **kwargs):
            self.work.append(lambda: run(*args, **kwargs))

        self._recording.enter_context(mock.patch.object(InterpretedFunction, "run", record))
        self._recording.enter_context(_NoHostMethods())
        self._recording.enter_context(_Operators(self))

    def capture_end(self):
        self._recording.close()

    def replay(self):
        # Graphs that share a pool overwrite each other's tensors.
        for tensor in self.pool:
            tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
        for operation in self.work:
            operation()


def install(monkeypatch):
    """In place of `torch.cuda`'s own, so that the back end's code runs as it would on a card."""
    monkeypatch.setattr(Graphs, "exist_on", staticmethod(lambda card: True))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", list)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
