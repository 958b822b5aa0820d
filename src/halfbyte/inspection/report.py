"""What `inspect` finds out. It takes the steps that loading takes, up to reading the weights.

The names of these fields are the keys of `--json`, which other programs rely on.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from halfbyte.checkpoint.config import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    MixtureConfig,
    YarnScaling,
)
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD
from halfbyte.checkpoint.plan import LoadPlan, Matrix, VisionPlan
from halfbyte.errors import HalfbyteError, RequestError
from halfbyte.frontend.drafting import open_draft
from halfbyte.frontend.startup import open_adapters, open_codec
from halfbyte.options import Settings
from halfbyte.runtime.loader import loading_notes
from halfbyte.runtime.memory import MemoryPlan
from halfbyte.runtime.planner import plan_model
from halfbyte.runtime.ranks.memory import Division
from halfbyte.runtime.startup import (
    as_loaded,
    divide,
    memory_limits,
    naming_workable_counts,
    workable_counts,
)
from halfbyte.runtime.weights import applicable_method
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.codec import Codec

logger = logging.getLogger(__name__)

JSON_VERSION = 1
_SAMPLE_CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
]
_SCALING_NAMES = {LinearScaling: "linear", Llama3Scaling: "llama3", YarnScaling: "yarn"}


@dataclass(frozen=True)
class Source:
    layout: str
    files: dict[str, int]  # the weight files that are read, with their sizes
    commit: str | None
    adapter: str | None
    adapters: dict[str, str | None]  # those that requests may choose, by name


@dataclass(frozen=True)
class ExpertsSummary:
    count: int  # in one layer
    per_token: int
    width: int
    shared_width: int  # 0 if no expert is shared by all tokens
    layers: int  # that have experts
    active_parameters: int  # of the whole model, for one token


@dataclass(frozen=True)
class Architecture:
    name: str
    parameters: int  # of the text model's matrices
    layers: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    heads: int  # these three, and RoPE, are those of the first layer with keys
    kv_heads: int
    head_dim: int
    latent_dim: int  # so many of the one cached key's elements are also the value, if not 0
    recurrent_layers: int  # these have a state instead of keys and values
    context: int
    sliding_windows: list[int | None]  # one a layer
    rope_theta: float
    rope_scaling: str | None
    rope_factor: float | None
    tied_head: bool
    has_vision: bool


@dataclass(frozen=True)
class FormatSummary:
    name: str
    parts: dict[str, int]  # how many of each kind of matrix are stored this way
    parameters: int
    bytes: int


@dataclass(frozen=True)
class Quantization:
    summary: str
    formats: list[FormatSummary]
    on_load: str | None


@dataclass(frozen=True)
class TokenizerSummary:
    description: str
    tokens: int
    stop_tokens: list[str]
    chat_format: str | None
    sample_prompt: str | None  # what the model reads for a short chat


@dataclass(frozen=True)
class VisionSummary:
    layers: int
    hidden_size: int
    parameters: int  # of the tower's and the projector's matrices
    formats: list[str]
    bytes: int
    longest_side: int  # of a square image, in pixels; larger ones are scaled down
    most_tokens: int  # for one image


@dataclass(frozen=True)
class RankMemory:
    weight_bytes: int
    activation_bytes: int
    bytes_per_token: int


@dataclass(frozen=True)
class Memory:
    """The memory plan: of all ranks together on the CPU, and of the fullest on GPUs."""

    device: str
    precision: str
    free_bytes: int
    weight_bytes: int
    activation_bytes: int
    bytes_per_token: int
    cache_tokens: int  # over all requests
    context_bytes: int  # the cache that one request of the whole context needs
    context: int  # of one request; 0 if the weights do not fit
    vision_bytes: int  # 0 if no vision part is loaded
    ranks: list[RankMemory]


@dataclass
class Report:
    """All that `inspect` found. A part is None if a refusal came before it could be known."""

    model: str
    refusals: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    source: Source | None = None
    architecture: Architecture | None = None
    experts: ExpertsSummary | None = None  # None too for a dense model
    quantization: Quantization | None = None
    tokenizer: TokenizerSummary | None = None
    vision: VisionSummary | None = None  # None too if the model has no such part that can be read
    vision_problem: str | None = None  # why a model that is meant to see will take no images
    memory: Memory | None = None
    shard_counts: list[int] = field(default_factory=list)  # the tensor_parallel_sizes that work

    @property
    def loads(self) -> bool:
        return not self.refusals

    def as_json(self) -> dict[str, Any]:
        verdict = {"version": JSON_VERSION, "model": self.model, "loads": self.loads}
        return verdict | asdict(self)


def build_report(settings: Settings) -> Report:
    """Raises only for options that no model could be run with."""
    method, limits = settings.quantize, memory_limits(settings)
    report = Report(settings.model)
    with _recording(report):
        plan = plan_model(settings, download=False)
    if not report.loads:
        return report

    adapters = {each.name: each.plan.adapter for each in plan.adapters}
    report.source = Source(plan.layout.value, dict(plan.files), plan.commit, plan.adapter, adapters)
    report.architecture = _architecture(plan)
    report.experts = _experts(plan, plan.config.mixture) if plan.config.mixture else None
    on_load = applicable_method(plan, method)
    report.quantization = Quantization(plan.quantization, _formats(plan), on_load)
    with _recording(report):
        codec = open_codec(settings, plan)
        report.tokenizer = _tokenizer(codec)
        open_adapters(settings, plan, codec)
    with _recording(report):
        draft = open_draft(settings, plan, download=False) if report.loads else None
        settings = draft.settings if draft else settings
    report.vision = _vision(plan.vision) if plan.vision else None
    report.vision_problem = plan.vision_problem
    report.shard_counts = workable_counts(settings, plan) if report.loads else []
    plan, division = as_loaded(settings, plan), None
    with _recording(report), naming_workable_counts(settings, plan):
        division = divide(settings, plan)
    if division is None:
        return report

    memory = division.most
    with _recording(report), naming_workable_counts(settings, plan):
        memory = division.within_limits()
    report.memory = _memory(memory, division, settings.precision)
    report.vision_problem = plan.vision_problem or memory.vision_problem
    report.notes = list(dict.fromkeys(loading_notes(plan, memory, method, limits) + report.notes))
    return report


@contextmanager
def _recording(report: Report) -> Iterator[None]:
    """Puts in the report what loading would log as a warning, or stop at."""

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            report.notes.append(record.getMessage())

    ours, recorder = logging.getLogger("halfbyte"), Recorder(logging.WARNING)
    propagated, ours.propagate = ours.propagate, False
    ours.addHandler(recorder)
    try:
        yield
    except (HalfbyteError, OSError) as error:
        report.refusals.append(str(error))
    finally:
        ours.removeHandler(recorder)
        ours.propagate = propagated


def _architecture(plan: LoadPlan) -> Architecture:
    config, first = plan.config, min(plan.config.attention, key=lambda layer: layer.recurrent)
    rope = first.rope
    scaling, factor = None, None
    if isinstance(rope.scaling, LongRopeScaling):
        scaling, factor = "longrope", max(rope.scaling.long_factors)
    elif rope.scaling:
        scaling, factor = _SCALING_NAMES[type(rope.scaling)], rope.scaling.factor
    elif rope.divisors:
        scaling, factor = "rope_freqs", max(rope.divisors)
    return Architecture(
        name=config.architecture,
        parameters=sum(plan.formats().values()),
        layers=config.layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        vocab_size=config.vocab_size,
        heads=first.heads,
        kv_heads=first.kv_heads,
        head_dim=first.head_dim,
        latent_dim=first.latent,
        recurrent_layers=sum(layer.recurrent for layer in config.attention),
        context=config.context,
        sliding_windows=list(config.windows),
        rope_theta=rope.theta,
        rope_scaling=scaling,
        rope_factor=factor,
        tied_head=plan.tied,
        has_vision=plan.vision is not None or plan.vision_problem is not None,
    )


def _experts(plan: LoadPlan, mixture: MixtureConfig) -> ExpertsSummary:
    roles = ((layer, spec.role) for layer in plan.layers for spec in layer.specs if spec.experts)
    routed = sum(kind.parameters for layer, role in roles for kind in layer.matrices_of(role))
    idle = routed // mixture.experts * (mixture.experts - mixture.top)
    return ExpertsSummary(
        count=mixture.experts,
        per_token=mixture.top,
        width=mixture.width,
        shared_width=mixture.shared_width,
        layers=len(mixture.layers),
        active_parameters=sum(plan.formats().values()) - idle,
    )


def _formats(plan: LoadPlan) -> list[FormatSummary]:
    by_role: defaultdict[str, list[Matrix]] = defaultdict(list, {EMBEDDING.role: [plan.embedding]})
    for tensors in (*plan.layers, plan.outer):
        for role in tensors.by_role:
            by_role[role] += tensors.matrices_of(role)
    by_role[HEAD.role] = [] if plan.tied else [plan.head]

    def stored_as(name: str, parameters: int) -> FormatSummary:
        own = [(role, m) for role, group in by_role.items() for m in group if m.format == name]
        parts = dict(Counter(role for role, _ in own))
        return FormatSummary(name, parts, parameters, sum(matrix.nbytes for _, matrix in own))

    return [stored_as(*item) for item in plan.formats().items()]


def _tokenizer(codec: Codec) -> TokenizerSummary:
    tokenizer, chat = codec.tokenizer, codec.chat
    stops = [tokenizer.token_text(token) for token in sorted(codec.stop_ids)]
    chat_format = chat.description if chat.available else None
    sample = _sample_prompt(codec) if chat.available else None
    return TokenizerSummary(tokenizer.description, tokenizer.size, stops, chat_format, sample)


def _sample_prompt(codec: Codec) -> str | None:
    try:
        ids = codec.chat.encode(Conversation(_SAMPLE_CHAT)).token_ids
    except RequestError as error:
        logger.warning("A plain chat is refused: %s", error)
        return None
    return codec.tokenizer.decode(ids, skip_special_tokens=False)


def _vision(vision: VisionPlan) -> VisionSummary:
    matrices = list(vision.matrices())
    return VisionSummary(
        layers=len(vision.layers),
        hidden_size=vision.config.hidden_size,
        parameters=sum(matrix.shape[0] * matrix.shape[1] for matrix in matrices),
        formats=list(dict.fromkeys(matrix.format for matrix in matrices)),
        bytes=sum(matrix.nbytes for matrix in matrices),
        longest_side=vision.image.longest_side,
        most_tokens=vision.image.most_tokens,
    )


def _memory(memory: MemoryPlan, division: Division, precision: str) -> Memory:
    return Memory(
        device=division.device,
        precision=precision,
        free_bytes=memory.free_bytes,
        weight_bytes=memory.weight_bytes,
        activation_bytes=memory.activation_bytes,
        bytes_per_token=memory.token_bytes,
        cache_tokens=memory.cache_tokens,
        context=memory.max_model_len,
        context_bytes=memory.bytes_for(memory.max_model_len or 1),
        vision_bytes=memory.vision_bytes,
        ranks=[
            RankMemory(rank.weight_bytes, rank.activation_bytes, rank.token_bytes)
            for rank in division.ranks
        ],
    )
