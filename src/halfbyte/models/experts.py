"""A mixture of experts, which takes the place of a layer's feed-forward network."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from halfbyte.backends.protocol import SILU, Activation, Backend, Experts, Indices, Routing, Tensor
from halfbyte.checkpoint.config import MixtureConfig
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.declaration import Axis, Layout, Names, TensorSpec
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.errors import CheckpointError
from halfbyte.models.family import Loaded
from halfbyte.models.layers import FeedForward, Projection
from halfbyte.models.step import Step

MOST_EXPERTS = 4096

_COUNT_KEYS = ("num_local_experts", "num_experts")
# Settings of other mixtures in config.json, GGUF and params.json, where they change nothing.
_PLAIN_ROUTING: dict[str, tuple[Any, ...]] = {
    "scoring_func": ("softmax",),
    "n_group": (0, 1),
    "routed_scaling_factor": (1,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "num_expert_groups": (0, 1),
    "routed_scale": (1,),
}

# Inside the block: experts singly, as transformers 5 stacks them, and as MLX does.
_HUGGING_FACE = {
    "router": ("gate",),
    "expert_gate": ("experts.{}.gate_proj", "experts.gate_proj", "switch_mlp.gate_proj"),
    "expert_up": ("experts.{}.up_proj", "experts.up_proj", "switch_mlp.up_proj"),
    "expert_gate_up": ("experts.gate_up_proj", "experts.{}.gate_up_proj"),
    "expert_down": ("experts.{}.down_proj", "experts.down_proj", "switch_mlp.down_proj"),
    "shared_gate": ("shared_expert.gate_proj", "shared_experts.gate_proj"),
    "shared_up": ("shared_expert.up_proj", "shared_experts.up_proj"),
    "shared_down": ("shared_expert.down_proj", "shared_experts.down_proj"),
    "shared_router": ("shared_expert_gate",),
}
_GGUF = {
    "router": ("ffn_gate_inp",),
    "expert_gate": ("ffn_gate_exps", "ffn_gate.{}"),
    "expert_up": ("ffn_up_exps", "ffn_up.{}"),
    "expert_gate_up": ("ffn_gate_up_exps",),
    "expert_down": ("ffn_down_exps", "ffn_down.{}"),
    "shared_gate": ("ffn_gate_shexp",),
    "shared_up": ("ffn_up_shexp",),
    "shared_down": ("ffn_down_shexp",),
    "shared_router": ("ffn_gate_inp_shexp",),
}
_MISTRAL = {
    "router": ("feed_forward.gate", "gate"),
    "expert_gate": ("feed_forward.experts.{}.w1", "experts.{}.w1"),
    "expert_up": ("feed_forward.experts.{}.w3", "experts.{}.w3"),
    "expert_down": ("feed_forward.experts.{}.w2", "experts.{}.w2"),
    "shared_gate": ("shared_experts.w1",),
    "shared_up": ("shared_experts.w3",),
    "shared_down": ("shared_experts.w2",),
}


@dataclass(frozen=True)
class Mixture:
    router: Projection
    experts: Experts
    outlier_channels: Indices | None = None  # the inputs of `experts.outliers`
    shared: FeedForward | None = None
    shared_router: Projection | None = None  # its sigmoid weighs the shared expert

    def __call__(
        self, ops: Backend, step: Step, x: Tensor, for_router: Tensor | None = None
    ) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden], not yet summed over ranks.

        The router reads `x` too, unless it has an input of its own.
        """
        channels = self.outlier_channels
        rest, large = (x, None) if channels is None else ops.split_columns(x, channels)
        logits = self.router(ops, step, x if for_router is None else for_router)
        routed = ops.mix_experts(rest, logits, self.experts, large)
        if self.shared is None:
            return routed
        shared = self.shared(ops, step, x)
        if self.shared_router is not None:
            shared = ops.sigmoid_gate(shared, self.shared_router(ops, step, x))
        return ops.add(routed, shared)


def names(*blocks: str, **own: Iterable[str]) -> dict[str, Names]:
    """Names a mixture's tensors in every layout.

    In Hugging Face's they lie in one of these `blocks`, under the usual names or a family's `own`.
    """
    return {
        role: Names(
            tuple(f"{block}.{name}" for block in blocks for name in (*own.get(role, ()), *usual)),
            _GGUF[role],
            _MISTRAL.get(role),
        )
        for role, usual in _HUGGING_FACE.items()
    }


def read_counts(raw: RawConfig, count_key: str, top_key: str) -> tuple[int, int]:
    """Reads how many experts a layer has, and how many of them a token takes."""
    count, top = raw.count(count_key, most=MOST_EXPERTS), raw.count(top_key)
    if top > count:
        raise CheckpointError(
            f"{raw.where}: {top_key} is {top}, but {count_key} gives a layer only {count} experts. "
            "Correct the file or download it again."
        )
    return count, top


def read_softmax_routing(description: Description, raw: RawConfig) -> tuple[int, int]:
    """Does `read_counts` in any layout, and refuses any routing but the top of a plain softmax."""
    match description.layout:
        case Layout.GGUF:
            keys = "expert_count", "expert_used_count"
        case Layout.MISTRAL:
            raw, keys = raw.section("moe"), ("num_experts", "num_experts_per_tok")
        case _:  # transformers takes either name for the count
            stated = [key for held in (description.raw, raw) for key in _COUNT_KEYS if key in held]
            keys = (stated or [_COUNT_KEYS[0]])[0], "num_experts_per_tok"
    raw.require(_PLAIN_ROUTING)
    return read_counts(raw, *keys)


def tensors(mixture: MixtureConfig, hidden: int) -> list[TensorSpec]:
    """Declares a layer's experts with their router, and the norm before them."""
    count, units = mixture.experts, Axis(mixture.width, "units")
    specs = [
        TensorSpec("router", (count, hidden), routes=True),
        TensorSpec("expert_gate", (units, hidden), fuse="expert_gate_up", experts=count),
        TensorSpec("expert_up", (units, hidden), fuse="expert_gate_up", experts=count),
        TensorSpec("expert_down", (hidden, units), experts=count),
    ]
    if mixture.shared_width:
        shared = Axis(mixture.shared_width, "units")
        specs += [
            TensorSpec("shared_gate", (shared, hidden), fuse="shared_gate_up"),
            TensorSpec("shared_up", (shared, hidden), fuse="shared_gate_up"),
            TensorSpec("shared_down", (hidden, shared)),
        ]
    if mixture.shared_gate:
        specs.append(TensorSpec("shared_router", (1, hidden), routes=True))
    readers = "router", "expert_gate_up", "shared_gate_up", "shared_router"
    return [TensorSpec("mlp_norm", (hidden,), feeds=readers), *specs]


def build(w: Loaded, mixture: MixtureConfig, activation: Activation = SILU) -> Mixture:
    """Assembles the block from the loaded `tensors`."""
    gate_up, routing = w["expert_gate_up"], Routing(mixture.top, mixture.renormalize, mixture.scale)
    channels, columns = gate_up.outliers or (None, None)
    return Mixture(
        w["router"],
        Experts(
            gate_up.weights,
            w["expert_down"].weights,
            routing,
            activation,
            columns,
            w.get("expert_scales"),
        ),
        channels,
        FeedForward(w["shared_gate_up"], w["shared_down"]) if mixture.shared_width else None,
        w.get("shared_router"),
    )
