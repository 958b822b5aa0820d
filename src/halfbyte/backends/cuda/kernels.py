"""Runs each operation's best version until that proves wrong or broken, and its next one after.

All versions work on the same weights and cache, so the change can come in the middle of a step.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from halfbyte.backends.cuda.attention_plan import AttentionPlan
from halfbyte.backends.cuda.cache import PagedCache
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.check import disagreement, first_line, unsteadiness
from halfbyte.backends.cuda.gemm_tiles import multiplies_by_element
from halfbyte.backends.cuda.installation import kernel_obstacle
from halfbyte.backends.cuda.layout import PackedGroups, PackedLinear, PackedMatrix
from halfbyte.backends.cuda.switches import PLAIN, TRITON, KernelChoice
from halfbyte.backends.cuda.updates import PackedUpdates
from halfbyte.backends.cuda.versions import all_versions, plain_versions
from halfbyte.backends.protocol import Activation, AttentionSpec, Experts, Heads, Routing
from halfbyte.backends.sampling import Draw

logger = logging.getLogger(__name__)

REPEATS = 8
"""How often the check runs an operation again, if its programs could race."""

_PRODUCTS = ("linear", "grouped_linear", "mix_experts")
_MAY_RACE = (*_PRODUCTS, "paged_attention")
_LEAVE_INPUTS = (*_PRODUCTS, "embed")
_PLAIN_READS_HOST = ("paged_attention", "delta_net", "mix_experts")


class Kernels:
    """Runs operations by name. Until `trust`, it compares each with the plain one on new inputs.

    So the check at start-up is of this model's own shapes and formats, and compiles nothing extra.
    """

    def __init__(self, card: Card, choice: KernelChoice) -> None:
        self.card = card
        self.repeats = 0 if card.interpreted else REPEATS  # the interpreter runs programs in turn
        self._choice = choice
        self._versions = plain_versions(card)
        self._fallen: dict[str, str] = {}  # the kind of version that serves instead
        self._checked: dict[str, set[Hashable]] | None = defaultdict(set)
        self._recording = False
        if choice != "plain" and (
            problem := kernel_obstacle(card.capability) or self._load(choice)
        ):
            logger.warning("Using %s operations, which are slower: %s.", PLAIN, problem)

    @property
    def plain(self) -> bool:
        return all(versions[0].kind == PLAIN for versions in self._versions.values())

    @property
    def description(self) -> str:
        exceptions = (f"{name} by {kind}" for name, kind in self._fallen.items())
        return PLAIN if self.plain else ", ".join([TRITON, *exceptions])

    @property
    def same_bits(self) -> bool:
        """Says whether every operation in use gives a token the same bits in any batch."""
        by_cublas = self._choice == "cublas" or multiplies_by_element(self.card)
        return not (self.plain or self._fallen or by_cublas)

    @property
    def recordable(self) -> bool:
        """Says whether steps can be recorded: the check and some plain versions read the host."""
        kinds = (self._versions[name][0].kind for name in _PLAIN_READS_HOST)
        return self._checked is None and PLAIN not in kinds

    def prepare_attention(self, heads: Heads) -> None:
        """Gives up the attention kernel if it has no tiling for these heads."""
        if self._versions["paged_attention"][0].kind == PLAIN:
            return
        from halfbyte.backends.cuda.triton_layers import attention_tiling

        if attention_tiling(self.card, heads, False) is None:
            del self._versions["paged_attention"][1:-1]
            shape = f"{heads.query // heads.kv} query heads of {heads.dim} to a key head"
            self._fall_back("paged_attention", f"has no room for {shape}")

    def settle(self) -> bool:
        """Leaves only plain versions to fall back on, since no other would be checked in full.

        Returns whether a kernel has taken over from another, and so has missed part of the check.
        """
        for versions in self._versions.values():
            del versions[1:-1]
        return any(kind != PLAIN for kind in self._fallen.values())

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
        versions = self._versions[name]
        with self.card.current():
            while len(versions) > 1:
                found, fault = self._attempt(name, arguments)
                if fault is None:
                    return found
                self._fall_back(name, fault)
            return versions[0].run(*arguments)

    def sample(self, parts: Iterable[tuple[torch.Tensor, Sequence[Draw]]]) -> Any:
        """Samples from parts that can be iterated only once, so a check gathers them first."""
        if self._checked is not None:
            return self("sample", list(parts))
        with self.card.current():
            return self._versions["sample"][0].run(parts)

    def _load(self, choice: KernelChoice) -> str | None:
        """Loads the kernels, or returns why it cannot."""
        try:
            from halfbyte.backends.cuda import toolchain

            self.card = toolchain.set_up(self.card)
            self._versions = all_versions(self.card, choice)
        except Exception as error:
            return f"Triton does not load ({first_line(error)})"
        return None

    def _attempt(self, name: str, arguments: tuple[Any, ...]) -> tuple[Any, str | None]:
        """Returns the best version's result, and what is wrong with that version, if anything."""
        best, plain = self._versions[name][0], self._versions[name][-1]
        checking = self._is_new(name, arguments)

        def on_copies(run: Any = best.run) -> Any:  # an operation may overwrite its inputs
            return run(*map(_copy, arguments))

        try:
            if not checking:
                return best.run(*arguments), None
            found = on_copies()
            fault = unsteadiness(found, on_copies, self.repeats if name in _MAY_RACE else 0)
        except Exception as error:
            intact = checking or name in _LEAVE_INPUTS
            if self._recording or not intact or isinstance(error, torch.OutOfMemoryError):
                raise
            on_copies(plain.run)  # if the input is at fault, this raises too, and the kernel stays
            return None, f"failed ({first_line(error)})"
        # Weights are rounded to the activations' type, even where outputs are float32.
        rounding = self.card.dtype if name in ("linear", "add_updates") else None
        return found, disagreement(found, on_copies(plain.run), rounding) or fault

    def _is_new(self, name: str, arguments: tuple[Any, ...]) -> bool:
        if self._checked is None:
            return False
        kind = tuple(map(_kind, arguments))
        known = kind in self._checked[name]
        self._checked[name].add(kind)
        return not known

    def _fall_back(self, name: str, fault: str) -> None:
        del self._versions[name][0]
        kind = self._fallen[name] = self._versions[name][0].kind
        if self._checked is not None:
            self._checked[name].clear()
        graphs = " and no CUDA graphs" if name in _PLAIN_READS_HOST and kind == PLAIN else ""
        logger.warning(
            "The %s kernel %s. Using %s for it%s, which is slower.", name, fault, kind, graphs
        )


def _copy(argument: Any) -> Any:
    return argument.clone() if isinstance(argument, torch.Tensor) else argument


def _kind(argument: Any) -> Hashable:
    """Returns what arguments that take the same path through a kernel have in common."""
    match argument:
        case torch.Tensor():
            return argument.shape, argument.dtype
        case PackedLinear():
            return argument.float32_outputs, argument.bias is None, *map(_kind, argument.matrices)
        case PackedGroups():
            stacks = ((_kind(stack.matrices), stack.places is None) for stack in argument.stacks)
            return argument.biases is None, *stacks
        case PackedMatrix():
            return argument.outputs, argument.format, argument.input_index is None
        case PackedUpdates():
            return argument.descriptors.shape, argument.most_ranks, argument.most_outputs
        case Experts():
            return tuple(map(_kind, argument))
        case AttentionPlan():
            return argument.sequences, int(argument.host.positions[0])
        case AttentionSpec():
            scales = argument.scale, argument.query_scaling, argument.both_ways
            return argument.heads, not argument.window, scales, argument.sinks is None
        case PagedCache():
            return argument.heads
        case Activation() | Heads() | Routing():
            return argument
        case list():
            return tuple(logits.shape for logits, _ in argument)
    return type(argument).__name__
