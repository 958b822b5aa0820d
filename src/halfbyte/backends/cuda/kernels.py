"""Runs each operation's Triton version until one proves wrong or broken, and the plain ones after.

Both work on the same weights and cache, so the change can come in the middle of a step.
"""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from halfbyte.backends.cuda import plain_gemm
from halfbyte.backends.cuda.attention_plan import AttentionPlan
from halfbyte.backends.cuda.cache import PagedCache
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.check import disagreement, first_line
from halfbyte.backends.cuda.installation import kernel_obstacle
from halfbyte.backends.cuda.layout import PackedLinear
from halfbyte.backends.cuda.plain_layers import PlainLayers
from halfbyte.backends.cuda.switches import KernelChoice
from halfbyte.backends.protocol import Activation, AttentionSpec, Heads
from halfbyte.backends.sampling import Draw

logger = logging.getLogger(__name__)

Operation = Callable[..., Any]


class _Versions:
    """One version of every operation, by name."""

    def __init__(self, layers: Any, **products: Operation) -> None:
        self.layers = layers
        self.products = products

    def __getitem__(self, name: str) -> Operation:
        return self.products.get(name) or getattr(self.layers, name)


class Kernels:
    """Runs operations by name. Until `trust`, it compares both versions on each new input.

    So the check at start-up is of this model's own shapes and formats, and compiles nothing extra.
    """

    def __init__(self, card: Card, choice: KernelChoice) -> None:
        self.card = card
        linear = partial(plain_gemm.linear, card=card)
        self._plain = _Versions(PlainLayers(card), linear=linear, embed=plain_gemm.embed)
        self._triton: _Versions | None = None
        self._checked: set[Hashable] | None = set()
        self._recording = False
        if choice == "plain":
            return
        if problem := kernel_obstacle(card.capability):
            self._fall_back(problem)
            return
        try:
            self._triton = _triton_versions(card, choice)
        except Exception as error:
            self._fall_back(f"Triton does not load ({first_line(error)})")

    @property
    def plain(self) -> bool:
        return self._triton is None

    @property
    def recordable(self) -> bool:
        """Says whether steps can be recorded: the plain versions and the check read the host."""
        return not self.plain and self._checked is None

    def can_record(self, heads: Heads) -> bool:
        return self._triton is not None and self._triton.layers.capturable(heads)

    def trust(self) -> None:
        self._checked = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within it, an error is blamed on the recording, and the kernels are not given up."""
        self._recording = True
        try:
            yield
        finally:
            self._recording = False

    def __call__(self, name: str, *arguments: Any) -> Any:
        with self.card.current():
            if self._triton is None:
                return self._plain[name](*arguments)
            checking = self._is_new(name, arguments)
            # An operation may overwrite its inputs.
            own = [_copy(argument) for argument in arguments] if checking else arguments
            try:
                found = self._triton[name](*own)
            except Exception as error:
                # Other operations may have half overwritten their inputs by now.
                intact = checking or name in self._triton.products
                if self._recording or not intact or isinstance(error, torch.OutOfMemoryError):
                    raise
                # If the input is at fault, this raises too, and the kernels stay.
                expected = self._plain[name](*arguments)
                self._fall_back(f"the {name} kernel failed ({first_line(error)})")
                return expected
            if checking:
                expected = self._plain[name](*arguments)
                if difference := disagreement(found, expected):
                    self._fall_back(f"checked against them, the {name} kernel {difference}")
                    return expected
            return found

    def sample(self, parts: Iterable[tuple[torch.Tensor, Sequence[Draw]]]) -> Any:
        """Samples from parts that can be iterated only once, so a check gathers them first."""
        if self._checked is not None:
            return self("sample", list(parts))
        with self.card.current():
            return (self._triton or self._plain)["sample"](parts)

    def _is_new(self, name: str, arguments: tuple[Any, ...]) -> bool:
        if self._checked is None:
            return False
        kind = (name, *map(_kind, arguments))
        known = kind in self._checked
        self._checked.add(kind)
        return not known

    def _fall_back(self, reason: str) -> None:
        logger.warning("Using plain PyTorch operations, which are slower: %s.", reason)
        self._triton = None


def _triton_versions(card: Card, choice: KernelChoice) -> _Versions:
    from halfbyte.backends.cuda import gemm
    from halfbyte.backends.cuda.triton_layers import TritonLayers

    prefill: gemm.Prefill = "cublas" if choice == "cublas" else "same bits"
    linear = partial(gemm.linear, card=card, prefill=prefill)
    return _Versions(TritonLayers(card), linear=linear, embed=gemm.embed)


def _copy(argument: Any) -> Any:
    return argument.clone() if isinstance(argument, torch.Tensor) else argument


def _kind(argument: Any) -> Hashable:
    """Returns what arguments that take the same path through a kernel have in common."""
    match argument:
        case torch.Tensor():
            return argument.shape, argument.dtype
        case PackedLinear():
            return tuple((m.outputs, m.format, m.input_index is None) for m in argument.matrices)
        case AttentionPlan():
            return argument.sequences, int(argument.host.positions[0])
        case AttentionSpec():
            return argument.heads, not argument.window, argument.scale, argument.sinks is None
        case PagedCache():
            return argument.heads
        case Activation() | Heads():
            return argument
        case list():
            return tuple(logits.shape for logits, _ in argument)
    return type(argument).__name__
